"""Preparing a corpus, and opening one for training."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import xxhash

from multicourse.console import say
from multicourse.errors import InputError
from multicourse.io.atomic import locked, removed_if_empty, unused_run_path
from multicourse.models.tokenization import load_tokenizer, tokenizer_fingerprint
from multicourse.pretrain.corpus.build import build
from multicourse.pretrain.corpus.cache import cached
from multicourse.pretrain.corpus.report import figures, report
from multicourse.pretrain.corpus.settings import TRAIN, CorpusSettings, PrepareSettings
from multicourse.pretrain.corpus.sources import MANIFEST, WORK_FOLDER, RawSource, check_weights, find_sources
from multicourse.pretrain.corpus.store import Corpus, Manifest, Prepared, Source, open_prepared

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

LOCK = ".preparing.lock"


def prepare_corpus(settings: PrepareSettings) -> dict[str, Any]:
    """Turn raw sources into a prepared corpus in `settings.out`, going on from where an earlier run stopped."""
    found = find_sources(settings)
    sources = [source for source in found if isinstance(source, RawSource)]
    if len(sources) < len(found):
        prepared = next(source for source in found if isinstance(source, Path))
        raise InputError(f"--corpus {prepared} is already prepared. Pass it to `multicourse pretrain` as it is.")
    out = Path(settings.out).expanduser() if settings.out else unused_run_path("corpus")
    _check_out(out, settings.overwrite)
    tokenizer = _named_tokenizer(settings)

    def refuse_to_share() -> NoReturn:
        raise InputError(f"Another process is preparing {out}. Wait for it, or choose another --out.")

    with removed_if_empty(out), locked(out / LOCK, refuse_to_share):
        _check_out(out, settings.overwrite)
        build(sources, settings, tokenizer, out)
    manifest = Manifest.read(out)
    report(manifest)
    say(f"Train on it with: multicourse pretrain --corpus {out}")
    return figures(manifest) | {
        "vocab_size": manifest.vocab_size,
        "sources": [
            {"name": source.name, "weight": source.weight, **figures(manifest, source)} for source in manifest.sources
        ],
        "out": str(out),
    }


def open_corpus(settings: CorpusSettings, *, tokenizer: PreTrainedTokenizerBase | None = None) -> Corpus:
    """Open prepared folders, and prepare raw sources in the cache. `tokenizer` is the model's, if it has one.

    Every rank may call this at once, with no process group: one prepares, and the others wait as long as it takes.
    """
    found = find_sources(settings)
    raw = [source for source in found if isinstance(source, RawSource)]
    given = {folder: open_prepared(folder) for folder in found if isinstance(folder, Path)}
    check_weights(settings, sum(len(given[item].sources) if isinstance(item, Path) else 1 for item in found))
    tokenizer = _common_tokenizer(settings, tokenizer, list(given.values()))
    made = [open_prepared(cached(raw, settings.model_copy(update={"corpus_weights": []}), tokenizer))] if raw else []
    tokenizer = tokenizer or load_tokenizer(str(made[0].folder))

    # Each item of --corpus stands for all of a prepared folder's sources, or for the next of those just made.
    places: list[tuple[Prepared, int]] = []
    raw_index = count()
    for item in found:
        if isinstance(item, Path):
            places += [(given[item], index) for index in range(len(given[item].sources))]
        else:
            places.append((made[0], next(raw_index)))
    folders = [*(given[item] for item in found if isinstance(item, Path)), *made]
    for prepared in folders:
        report(prepared.manifest)
    digests = [prepared.manifest.sources[index].fingerprint for prepared, index in places]
    return Corpus(
        sources=_weighted([prepared.sources[index] for prepared, index in places], settings, len(folders)),
        tokenizer=tokenizer,
        fingerprint=xxhash.xxh3_128_hexdigest(" ".join([folders[0].manifest.tokenizer_fingerprint, *digests]).encode()),
        token_counts=np.sum([prepared.token_counts for prepared in folders], axis=0),
        is_demo=all(prepared.manifest.is_demo for prepared in folders),
    )


def known_tokenizer(
    settings: CorpusSettings, of_model: PreTrainedTokenizerBase | None
) -> PreTrainedTokenizerBase | None:
    """What `open_corpus` would use, without reading any text. None if one is to be trained."""
    folders = [open_prepared(item) for item in find_sources(settings) if isinstance(item, Path)]
    return _common_tokenizer(settings, of_model, folders)


def _named_tokenizer(settings: CorpusSettings) -> PreTrainedTokenizerBase | None:
    return load_tokenizer(settings.tokenizer) if settings.tokenizer and settings.tokenizer != TRAIN else None


def _common_tokenizer(
    settings: CorpusSettings, of_model: PreTrainedTokenizerBase | None, folders: Sequence[Prepared]
) -> PreTrainedTokenizerBase | None:
    """The tokenizer that the model, --tokenizer and the prepared folders agree on. None if one is to be trained."""
    if folders and settings.tokenizer == TRAIN and of_model is None:
        raise InputError(f"{folders[0].folder} is prepared with its own tokenizer. Leave out --tokenizer train.")
    claims = [("the model", of_model), (f"--tokenizer {settings.tokenizer}", _named_tokenizer(settings))]
    claims += [(f"the corpus {prepared.folder}", load_tokenizer(str(prepared.folder))) for prepared in folders]
    claims = [(owner, tokenizer) for owner, tokenizer in claims if tokenizer is not None]
    if not claims:
        return None
    (first_owner, first), *others = claims
    for owner, tokenizer in others:
        if tokenizer_fingerprint(tokenizer) != tokenizer_fingerprint(first):
            raise InputError(
                f"The tokenizers of {first_owner} and {owner} differ, so their ids mean different things. "
                "Pass the raw text as --corpus, with no other --tokenizer than the model's."
            )
    return first


def _weighted(sources: list[Source], settings: CorpusSettings, folders: int) -> list[Source]:
    if settings.corpus_weights:
        return [replace(source, weight=weight) for source, weight in zip(sources, settings.corpus_weights, strict=True)]
    if folders > 1 and any(source.weight for source in sources):
        raise InputError(
            "Weights stored in one prepared corpus do not say how it compares with the other sources. "
            f"Pass --corpus-weights for {', '.join(source.name for source in sources)}."
        )
    return sources


def _check_out(out: Path, overwrite: bool) -> None:
    if (out / MANIFEST).exists():
        if not overwrite:
            raise InputError(f"{out} already holds a prepared corpus. Pass --overwrite, or choose another --out.")
    elif out.is_file():
        raise InputError(f"--out {out} is a file. Name a folder.")
    elif out.is_dir() and not (out / WORK_FOLDER).is_dir() and any(path.name != LOCK for path in out.iterdir()):
        raise InputError(f"--out {out} holds other files, which are never overwritten. Choose a new or empty folder.")
