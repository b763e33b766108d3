"""`multicourse similarity`: CCA and CKA layer by layer, between two models or across an inner loop."""

import copy
import random
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from tempfile import gettempdir
from typing import Any

import numpy as np
import torch

from multicourse.analysis.layers import Encoder, Layers
from multicourse.analysis.measures import SCORES, Activations, similarities
from multicourse.analysis.sentences import drawn_sentences
from multicourse.analysis.settings import SimilaritySettings
from multicourse.errors import InputError
from multicourse.finetune.meta import episodes as episodic
from multicourse.finetune.meta.adapter import Adapter, finite
from multicourse.finetune.meta.classes import Classes
from multicourse.finetune.meta.fewshot import SERIES, classes_to_score
from multicourse.finetune.meta.learner import inner_precision
from multicourse.finetune.meta.settings import FewshotSettings
from multicourse.train.hardware import choose_precision, emulated_matmul, explaining_memory_errors, local_device
from multicourse.train.launcher import world_size

FEWEST_PER_DIMENSION, USUAL_PER_DIMENSION = 5, 20  # sentences
CHARACTERS_PER_SENTENCE = 1000

Line = dict[str, Any]


def compare_layers(settings: SimilaritySettings) -> dict[str, Any]:
    """For each layer, from the embeddings up: `cca`, `cka`, and each with one side's sentences shuffled."""
    if world_size() > 1:
        raise InputError("Layers are compared by one process. Run it without the launcher.")
    choose_precision(settings.precision, local_device())
    encoders = [Encoder.open(location, settings) for location in settings.models]
    with explaining_memory_errors("Lower --sample."):
        result = _across_inner_loops(encoders[0], settings) if settings.data else _between(encoders, settings)
    return {"models": settings.models, "pooling": settings.pooling} | result


def _between(encoders: Sequence[Encoder], settings: SimilaritySettings) -> dict[str, Any]:
    texts = _sentences(encoders, settings)
    one, other = encoders
    with (
        one.layers(one.load_body(), one.features(texts)) as first,
        other.layers(other.load_body(), other.features(texts)) as second,
    ):
        return {"samples": len(texts), "layers": _compare_layers(first, second, settings.seed)}


def _across_inner_loops(encoder: Encoder, settings: SimilaritySettings) -> dict[str, Any]:
    """The model adapts as `fewshot --method maml` would."""
    shared = settings.model_dump(include=set(FewshotSettings.model_fields) - {"episodes"})
    fewshot, device = FewshotSettings(**shared, model=encoder.source.location, method="maml"), local_device()
    classes = Classes.read(settings.data, fewshot)
    unseen, precision = classes_to_score(fewshot, classes), inner_precision(settings.precision)
    texts = _sentences([encoder], settings, [" ".join(row.texts) for rows in classes.members.values() for row in rows])
    kind, features = episodic.episode_kind(classes, encoder.source, settings.seq_len), encoder.features(texts)
    episodes = episodic.Episodes(episodic.encoded(unseen, list(unseen.members), kind), fewshot, settings.seed, SERIES)
    adapter = Adapter(fewshot, encoder.source, kind, [settings.shots] * settings.ways, precision, device)

    @torch.no_grad()
    def logits(model: Any) -> Activations:
        vectors = episodic.embedded(model.base_model, kind.encoder, features)
        return Activations.from_vectors(model.heads[0].classifier(vectors).cpu().numpy())

    model, trials = copy.deepcopy(adapter.model), []
    with encoder.layers(model.base_model, features) as before:
        first_logits = logits(model)
        for number in range(settings.episodes):
            with emulated_matmul(precision, device):
                _, weights = adapter.fitted(episodes.units(episodes.at(number).support))
            model.load_state_dict({name: finite(weight) for name, weight in weights.items()}, strict=False)
            with encoder.layers(model.base_model, features) as after:
                lines = _compare_layers(before, after, settings.seed)
            trials.append([*lines, similarities(first_logits, logits(model), settings.seed)])
    *layers, head = (_mean(lines) for lines in zip(*trials, strict=True))
    facts = settings.model_dump(include={"ways", "shots", "episodes"}) | {"inner_steps": adapter.steps}
    return {"samples": len(texts), "layers": layers, "head": head} | facts


def _sentences(encoders: Sequence[Encoder], settings: SimilaritySettings, labelled: Sequence[str] = ()) -> list[str]:
    width = max(encoder.width for encoder in encoders)
    most = settings.sample or USUAL_PER_DIMENSION * width
    drawn = drawn_sentences(settings.text, settings, most * CHARACTERS_PER_SENTENCE) if settings.text else labelled
    texts = random.Random(settings.seed).sample(sorted(set(drawn)), min(most, len(set(drawn))))
    if len(texts) < (fewest := FEWEST_PER_DIMENSION * width):
        raise InputError(
            f"{len(texts):,} different sentences are too few for a width of {width:,}: even noise would look alike. "
            f"{'Raise --sample to' if len(texts) == most else 'Give a --text of'} {fewest:,} or more."
        )
    for encoder in encoders:
        encoder.require_disk_space(2 * len(texts), Path(gettempdir()))
    return texts


def _compare_layers(first: Layers, second: Layers, seed: int) -> list[Line]:
    """Each layer of the deeper model meets the other's at the same share of its depth."""
    count = max(len(first), len(second))
    numbers = (np.floor(np.linspace(0, len(side) - 1, count) + 0.5).astype(int).tolist() for side in (first, second))
    return [
        {"layer": one, "other_layer": other}
        | similarities(Activations.from_vectors(first.read(one)), Activations.from_vectors(second.read(other)), seed)
        for one, other in zip(*numbers, strict=True)
    ]


def _mean(lines: Sequence[Line]) -> Line:
    known = {name: [line[name] for line in lines if line[name] is not None] for name in SCORES}
    return lines[0] | {name: fmean(scores) if scores else None for name, scores in known.items()}
