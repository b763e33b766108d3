"""A bounded sample of a corpus to train a tokenizer on, spread evenly over it and the same every time."""

import heapq
from collections.abc import Iterable, Iterator, Sequence

import xxhash

from multicourse.console import progress_bar
from multicourse.pretrain.corpus.pieces import pieces
from multicourse.pretrain.corpus.readers import Reader
from multicourse.pretrain.corpus.report import no_text_error
from multicourse.pretrain.corpus.settings import CorpusSettings
from multicourse.pretrain.corpus.sources import DataSet, RawSource, size_of
from multicourse.pretrain.corpus.store import ReadingTally

CHARACTERS = {"wordpiece": 24_000_000, "bpe": 24_000_000, "unigram": 8_000_000}  # Unigram's trainer is the hungriest
PIECE_LENGTH = 1024
PIECE_OVERHEAD = 32  # charged for each piece, which bounds memory when documents are a word long


def sample_text(sources: Sequence[RawSource], settings: CorpusSettings) -> list[str]:
    budget = CHARACTERS[settings.tokenizer_kind]
    return lowest_hashes(_all_text(sources, settings, budget), budget)


def lowest_hashes(texts: Iterable[str], budget: int) -> list[str]:
    """The distinct texts that come first in the order of their hashes, which is a fair draw in one pass."""
    kept: dict[int, str] = {}
    highest_first: list[int] = []
    size, ceiling = 0, 1 << 64
    for text in texts:
        key = xxhash.xxh3_64_intdigest(text.encode())
        if key < ceiling and key not in kept:
            kept[key] = text
            heapq.heappush(highest_first, -key)
            size += len(text) + PIECE_OVERHEAD
            while size > budget:
                ceiling = -heapq.heappop(highest_first)
                size -= len(kept.pop(ceiling)) + PIECE_OVERHEAD
    return [kept[key] for key in sorted(kept)]


def _all_text(sources: Sequence[RawSource], settings: CorpusSettings, budget: int) -> Iterator[str]:
    total, done = sum(size_of(origin) for source in sources for origin in source.inputs), 0
    with progress_bar("Sampling text") as show:
        for source in sources:
            tally, characters = ReadingTally(), 0
            for origin in source.inputs:
                reader = Reader(origin, settings)
                for count, piece in enumerate(pieces(reader.parts(), PIECE_LENGTH)):
                    if count % 1024 == 0:
                        show((done + reader.share_read * size_of(origin)) / (total + 1), "")
                    characters += len(piece.text)
                    yield piece.text
                    if characters > budget and settings.streaming and isinstance(origin, DataSet):
                        break  # or the whole stream would be downloaded twice
                tally += reader.tally
                done += size_of(origin)
            if not characters:
                raise no_text_error(source.name, tally)
