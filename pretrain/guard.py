"""The end of a run with --init-from: the encoder is compared with its start, and blended with it if it is worse."""

from collections.abc import Mapping
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import normalize

from multicourse.console import warn
from multicourse.courses.curriculum import Curriculum
from multicourse.courses.spans import Spans
from multicourse.errors import InputError
from multicourse.io.atomic import DamagedFileError, naming_write_errors, new_file
from multicourse.pretrain.check import Check
from multicourse.pretrain.corpus.packing import sample_texts
from multicourse.pretrain.corpus.store import Corpus
from multicourse.pretrain.model.blueprint import Blueprint
from multicourse.pretrain.model.networks import Networks
from multicourse.pretrain.model.vectors import TOKENS_AT_ONCE, ServedVectors, all_vectors
from multicourse.pretrain.monitors import FEWEST_SEQUENCES, reciprocal_ranks
from multicourse.pretrain.settings import PretrainSettings
from multicourse.pretrain.stage import Pretraining
from multicourse.pretrain.step import course_losses
from multicourse.pretrain.wording import CHECK, KEPT, MASKED_LOSS, MATCHING
from multicourse.train.engine import load_weights
from multicourse.train.hardware import local_device
from multicourse.train.stage import finite_or_none, moved

START = "start.safetensors"
SHARES = (1, 0.75, 0.5, 0.25)  # of the change that training made. The first that is no worse is exported
STUDENTS_SHARES = (0.5, 0.25)  # halfway, a student keeps what it gained, and more of what the cut knew of each token
HELD_OUT_TOKENS = 16_384
SHORTEST_HALVED = 4  # tokens
STANDARD_ERRORS = 2  # by which matching must fall: it is noisy, and no objective aims at it
NEIGHBOURS, FEWEST_KEPT = 5, 0.8

Weights = Mapping[str, Tensor]
Figures = dict[str, np.ndarray]  # each is one number, or one for each text


def save_start(weights: Weights, run: Path) -> None:
    with naming_write_errors(run / START), new_file(run / START) as partial:
        save_file(dict(weights), partial)


def load_start(run: Path) -> Weights:
    try:
        return load_file(run / START)
    except (OSError, SafetensorError) as error:
        raise DamagedFileError(f"{run / START} is missing or damaged. Restore it, or pass --overwrite.") from error


@torch.no_grad()
def load_blend(networks: Networks, start: Weights, trained: Weights, share: float) -> None:
    """New heads and a new generator stay as they were trained, since their start was random."""
    load_weights(networks, trained)
    parts = (module for name, module in networks.named_modules() if name in networks.blueprint.inherited)
    inherited = set(chain.from_iterable(part.parameters() for part in parts))
    for name, weight in networks.named_parameters():
        if weight in inherited:
            weight.copy_(start[name].lerp(trained[name], share))


class Guard:
    """It measures only what is fair to the starting model: a loss counts only if the model came with its head."""

    def __init__(self, blueprint: Blueprint, corpus: Corpus, settings: PretrainSettings, check: Check | None) -> None:
        self._networks, self._corpus, self._settings = Networks(blueprint).eval(), corpus, settings
        self._check = check
        curriculum = Curriculum.from_settings(settings)
        self._has_own_head = curriculum.is_masked_only and "generator" in blueprint.inherited
        self._shares = STUDENTS_SHARES if Spans in curriculum.courses else SHARES  # it exports no head to mismatch
        self._first_neighbours: np.ndarray | None = None

    def compare(self, start: Weights, trained: Weights) -> dict[str, Any]:
        """The figures `before`, as `trained` (at the first share), and `after`: at the `share` to be exported."""

        def measure(share: float) -> Figures:
            load_blend(self._networks, start, trained, share)
            return self._figures()

        tried = {0.0: measure(0)}
        for share in self._shares:
            tried[share] = measure(share)
            if not _worse(tried[share], tried[0]):
                break
        else:
            share = 0
        figures = {"before": tried[0], "trained": tried[self._shares[0]], "after": tried[share]}
        means = {
            when: finite_or_none({name: float(each[name].mean()) for name in each}) for when, each in figures.items()
        }
        return means | {"worse": _worse(figures["trained"], tried[0]), "share": share}

    @torch.no_grad()
    def _figures(self) -> Figures:
        networks, figures = self._networks, {}
        if self._check:
            figures[CHECK] = np.array(self._check.score(all_vectors(networks, self._check.items)))
        if self._has_own_head:
            batches = [moved(batch, local_device()) for batch in self._masked_batches]
            networks.to(local_device())
            total = sum(float(course_losses(networks, batch).losses["mlm"]) for batch in batches)
            figures[MASKED_LOSS] = np.array(total / max(sum(batch.counts["mlm"] for batch in batches), 1))
        elif len(halved := [text for text in self._texts if len(text) >= SHORTEST_HALVED]) >= FEWEST_SEQUENCES:
            halves = [half for text in halved for half in (text[: len(text) // 2], text[len(text) // 2 :])]
            figures[MATCHING] = reciprocal_ranks(self._vectors(halves).reshape(len(halved), 2, -1))
        if networks.blueprint.pooling and len(self._texts) > NEIGHBOURS:
            figures[KEPT] = self._kept(self._vectors(self._texts))
        return figures

    def _kept(self, vectors: np.ndarray) -> np.ndarray:
        """For each text, the share of its nearest neighbours at the start that still are."""
        units = normalize(torch.from_numpy(vectors))
        nearest = (units @ units.T).fill_diagonal_(-2).topk(NEIGHBOURS).indices.numpy()
        if self._first_neighbours is None:
            self._first_neighbours = nearest
        return (nearest[:, :, None] == self._first_neighbours[:, None]).any(2).mean(1)

    def _vectors(self, texts: list[list[int]]) -> np.ndarray:
        return all_vectors(self._networks, self._served.items(texts, self._settings.seq_len), self._served.pooler)

    @cached_property
    def _served(self) -> ServedVectors:
        blueprint = self._networks.blueprint
        try:
            return ServedVectors.of(blueprint.tokenizer, blueprint.pooling)
        except InputError as error:  # the training is done, and deserves a comparison all the same
            warn(f"{error} The comparison uses the mean of the states.")
            return ServedVectors.of(blueprint.tokenizer, None)

    @cached_property
    def _texts(self) -> list[list[int]]:
        """Each once, and short enough for there to be many."""
        longest = self._served.room(min(self._settings.seq_len, 128))
        texts = sample_texts(self._corpus.sources, longest, HELD_OUT_TOKENS, held_out=True)
        return list(map(list, dict.fromkeys(map(tuple, texts))))

    @cached_property
    def _masked_batches(self) -> list[Any]:
        length = self._settings.seq_len
        settings = self._settings.replace(eval_sequences=max(HELD_OUT_TOKENS // length, 1))
        stage = Pretraining(self._networks, self._corpus.sources, settings)
        return list(stage.held_out_batches(max(TOKENS_AT_ONCE // length, 1), 0, 1))


def _worse(after: Figures, before: Figures) -> list[str]:
    """The figures that say so. Changed neighbours may be better or worse, so labels overrule them."""
    holds = {}
    for name in after:
        gains = after[name] - before[name]
        if name == MATCHING:
            holds[name] = gains.mean() >= -STANDARD_ERRORS * gains.std() / len(gains) ** 0.5
        elif name == KEPT:
            holds[name] = CHECK in after or after[name].mean() >= FEWEST_KEPT
        else:
            holds[name] = gains <= 0 if name == MASKED_LOSS else gains >= 0
    return [name for name in holds if not holds[name]]
