"""A prepared corpus on disk: flat arrays of tokens, a tokenizer and a manifest. docs/corpus.md gives the format."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from multicourse.core.errors import first_line
from multicourse.core.files import DamagedFileError, read_versioned_json, write_json

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

FORMAT = 1
MANIFEST = "prepared.json"
TOKEN_COUNTS = "train.counts"
SIDES = ("train", "held_out")
INT64 = np.dtype("<i8")


@dataclass(frozen=True)
class Documents:
    tokens: np.ndarray  # [tokens] every document's ids, end to end, with no special tokens
    ends: np.ndarray  # [documents] the offset just past each document

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, index: int) -> np.ndarray:
        index = range(len(self))[index]
        return self.tokens[self.ends[index - 1] if index else 0 : self.ends[index]]


@dataclass(frozen=True)
class Source:
    name: str
    weight: float | None  # None in every source, which means by size, or in none
    train: Documents  # never empty
    held_out: Documents  # may be empty, but not in every source


@dataclass(frozen=True)
class Corpus:
    sources: list[Source]
    tokenizer: PreTrainedTokenizerBase
    fingerprint: str
    token_counts: np.ndarray  # [vocabulary] how often each token occurs in the training documents
    is_demo: bool


@dataclass
class SourceEntry:
    """What the manifest says about one source. `documents` and `tokens` have a count for each side."""

    name: str
    weight: float | None
    fingerprint: str
    documents: dict[str, int]
    tokens: dict[str, int]
    words: int
    unknown: int
    skipped: int


@dataclass
class Manifest:
    recipe: str  # a digest of the files and settings that the corpus was made from
    tokenizer: str  # its fingerprint
    vocab_size: int
    is_demo: bool
    sources: list[SourceEntry]

    @classmethod
    def read(cls, folder: Path) -> Self:
        content = read_versioned_json(folder / MANIFEST, FORMAT)
        del content["format"]
        try:
            return cls(**content | {"sources": [SourceEntry(**entry) for entry in content["sources"]]})
        except (KeyError, TypeError) as error:
            raise DamagedFileError(f"{folder / MANIFEST} is damaged ({first_line(error)}).") from error

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST, {"format": FORMAT, **asdict(self)})


def token_type(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


def open_sources(folder: Path, manifest: Manifest) -> list[Source]:
    train, held_out = (_open_side(folder, manifest, side) for side in SIDES)
    return [
        Source(entry.name, entry.weight, *sides)
        for entry, *sides in zip(manifest.sources, train, held_out, strict=True)
    ]


def open_token_counts(folder: Path, manifest: Manifest) -> np.ndarray:
    return np.array(_mapped(folder / TOKEN_COUNTS, INT64, manifest.vocab_size))


def _open_side(folder: Path, manifest: Manifest, side: str) -> list[Documents]:
    token_bounds = np.cumsum([0, *(entry.tokens[side] for entry in manifest.sources)])
    document_bounds = np.cumsum([0, *(entry.documents[side] for entry in manifest.sources)])
    tokens = _mapped(folder / f"{side}.tokens", token_type(manifest.vocab_size), token_bounds[-1])
    ends = _mapped(folder / f"{side}.ends", INT64, document_bounds[-1])
    return list(map(Documents, np.split(tokens, token_bounds[1:-1]), np.split(ends, document_bounds[1:-1])))


def _mapped(path: Path, dtype: np.dtype, length: int) -> np.ndarray:
    expected, found = length * dtype.itemsize, path.stat().st_size if path.is_file() else 0
    if found != expected:
        raise DamagedFileError(f"{path} has {found:,} bytes where {expected:,} were written. Prepare it again.")
    return np.memmap(path, dtype, mode="r")
