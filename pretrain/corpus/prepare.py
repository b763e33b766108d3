"""Preparing a corpus, and opening one for training."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from filelock import FileLock

from multicourse.core.files import new_folder
from multicourse.core.tokenization import load_tokenizer, text_encoder, tokenizer_fingerprint
from multicourse.pretrain.corpus import store
from multicourse.pretrain.corpus.demo import demo_documents
from multicourse.pretrain.corpus.settings import TRAIN, CorpusSettings, PrepareSettings
from multicourse.pretrain.corpus.vocabulary import train_tokenizer


def prepare_corpus(settings: PrepareSettings) -> dict[str, Any]:
    out = Path(settings.out or "runs/corpus")
    _build(settings, None, out)
    entries = store.Manifest.read(out).sources
    return {key: sum(sum(getattr(entry, key).values()) for entry in entries) for key in ("documents", "tokens")}


def open_corpus(settings: CorpusSettings, *, tokenizer: Any = None) -> store.Corpus:
    if settings.corpus and (Path(settings.corpus[0]) / store.MANIFEST).is_file():
        folder = Path(settings.corpus[0])
    else:
        key = [getattr(settings, name) for name in CorpusSettings.model_fields]
        key.append(tokenizer and tokenizer_fingerprint(tokenizer))
        cache = Path(os.environ.get("MULTICOURSE_CACHE", Path.home() / ".cache/multicourse"))
        folder = cache / xxhash.xxh3_64_hexdigest(repr(key).encode())
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                _build(settings, tokenizer, folder)
    manifest = store.Manifest.read(folder)
    return store.Corpus(
        store.open_sources(folder, manifest),
        tokenizer or load_tokenizer(str(folder)),
        "".join(entry.fingerprint for entry in manifest.sources),
        store.open_token_counts(folder, manifest),
        manifest.is_demo,
    )


def _read(source: str) -> list[str]:
    texts = [path.read_text() for path in (Path(source), *sorted(Path(source).rglob("*"))) if path.is_file()]
    return [part.strip() for text in texts for part in re.split(r"(?m)^</?doc.*>$", text) if part.strip()]


def _build(settings: CorpusSettings, tokenizer: Any, out: Path) -> None:
    texts = [text for source in settings.corpus for text in _read(source)] or list(demo_documents())
    if tokenizer is None and settings.tokenizer in (None, TRAIN):
        tokenizer = train_tokenizer(texts[:: 1 + sum(map(len, texts)) // 20_000_000], settings)
    tokenizer = tokenizer or load_tokenizer(str(settings.tokenizer))
    encoder, dtype = text_encoder(tokenizer), store.token_type(len(tokenizer))
    documents = [
        np.array(encoding.ids, dtype)
        for start in range(0, len(texts), 16)
        for encoding in encoder.encode_batch_fast(texts[start : start + 16], add_special_tokens=False)
    ]
    every = 100 if settings.corpus else 14
    sides = {"train": [ids for index, ids in enumerate(documents) if index % every], "held_out": documents[::every]}
    with new_folder(out) as folder:
        for side, kept in sides.items():
            np.concatenate(kept).tofile(folder / f"{side}.tokens")
            np.cumsum([len(ids) for ids in kept]).tofile(folder / f"{side}.ends")
        train = np.concatenate(sides["train"])
        np.bincount(train, minlength=len(tokenizer)).tofile(folder / store.TOKEN_COUNTS)
        counts = {side: len(kept) for side, kept in sides.items()}
        tokens = {side: sum(map(len, kept)) for side, kept in sides.items()}
        entry = store.SourceEntry("corpus", None, xxhash.xxh3_128_hexdigest(train), counts, tokens, 1, 0, 0)
        tokenizer.save_pretrained(folder)
        store.Manifest("", tokenizer_fingerprint(tokenizer), len(tokenizer), not settings.corpus, [entry]).write(folder)
