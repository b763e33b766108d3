"""The cache of corpora that training prepared for itself."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from multicourse.console import say, warn
from multicourse.errors import InputError
from multicourse.io.atomic import DamagedFileError, locked, removed_if_empty
from multicourse.models.tokenization import tokenizer_fingerprint
from multicourse.pretrain.corpus.build import build, text_key, tokenizer_key
from multicourse.pretrain.corpus.settings import CorpusSettings
from multicourse.pretrain.corpus.sources import MANIFEST, RawSource
from multicourse.pretrain.corpus.store import Manifest, open_prepared

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "multicourse"
    return Path(os.environ.get("MULTICOURSE_CACHE") or usual).expanduser()


def cached(sources: Sequence[RawSource], settings: CorpusSettings, tokenizer: PreTrainedTokenizerBase | None) -> Path:
    """The folder that holds these sources prepared. The first process to ask makes it, and the others wait."""
    root, prefix = cache_folder(), f"corpus-{text_key(sources, settings)}"
    folder = root / f"{prefix}-{tokenizer_key(settings, tokenizer)}"
    if tokenizer is not None:  # a resumed run brings the tokenizer that its first start trained
        fingerprint = tokenizer_fingerprint(tokenizer)
        for other in sorted(root.glob(f"{prefix}-*")):
            if (manifest := _whole_manifest(other)) and manifest.tokenizer_fingerprint == fingerprint:
                return other
    if _whole_manifest(folder):
        return folder
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make {root}: {error.strerror}. Set MULTICOURSE_CACHE to another folder.") from error
    with locked(root / f".{folder.name}.lock", lambda: say("Waiting for another process to prepare the corpus.")):
        if not _whole_manifest(folder):
            if (folder / MANIFEST).exists():
                warn(f"The cached corpus in {folder} is damaged.")
            say(f"Preparing the corpus in {folder}.")
            with removed_if_empty(folder):
                build(sources, settings, tokenizer, folder)
    return folder


def _whole_manifest(folder: Path) -> Manifest | None:
    try:
        return open_prepared(folder).manifest
    except DamagedFileError:
        return None
