"""Tokenising sources on all cores into one log of tokens, which a later run can pick up after a kill."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np

from multicourse.console import duration, progress_bar, say
from multicourse.io.atomic import DamagedFileError, read_versioned_json, write_json
from multicourse.models.tokenization import text_encoder
from multicourse.pretrain.corpus.plaintext import Piece, keeps_tokens, pieces
from multicourse.pretrain.corpus.readers import Reader, no_text_error
from multicourse.pretrain.corpus.settings import CorpusSettings
from multicourse.pretrain.corpus.sources import RawSource, size_of
from multicourse.pretrain.corpus.store import FORMAT, INT64, ReadingTally, token_type

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

LOG_TOKENS, LOG_ENDS, PROGRESS = "all.tokens", "all.ends", "progress.json"
PIECE_LENGTH = 1 << 15
BATCH_CHARACTERS = 1 << 18
MOST_WORKERS = 16  # each holds a few batches, and the tokenizer spreads every batch over all cores anyway
SECONDS_BETWEEN_SAVES = 2.0
# Scripts without spaces: two Chinese or Japanese characters count as a word, as do four of Thai and its neighbours.
WORDS_PER_CHARACTER = {
    (0x0E00, 0x0EFF): 1 / 4,
    (0x1000, 0x109F): 1 / 4,
    (0x1780, 0x17FF): 1 / 4,
    (0x3040, 0x30FF): 1 / 2,
    (0x3400, 0x9FFF): 1 / 2,
}


@dataclass
class Progress:
    """How much of one source is in the log."""

    inputs: int = 0  # that are finished; `tally` covers just those
    pieces: int = 0  # of the next input
    tally: ReadingTally = field(default_factory=ReadingTally)
    documents: int = 0
    tokens: int = 0
    last_end: int = 0
    words: int = 0
    unknown: int = 0


class Batch(NamedTuple):
    source: int
    pieces: list[Piece]
    position: tuple[int, int, ReadingTally]  # the inputs, pieces and tally of Progress once this batch is written
    share_done: float


class Encoded(NamedTuple):
    ids: np.ndarray  # [tokens]
    ends: np.ndarray  # [documents that end in the batch] offsets into `ids`
    words: int
    unknown: int


class CorpusTokenizer:
    def __init__(
        self, sources: Sequence[RawSource], settings: CorpusSettings, tokenizer: PreTrainedTokenizerBase, work: Path
    ) -> None:
        self._sources, self._settings, self._work = sources, settings, work
        self._encoder, self._dtype = text_encoder(tokenizer), token_type(len(tokenizer))
        self._unknown_id = tokenizer.unk_token_id
        self._progress = self._saved_progress() or [Progress() for _ in sources]

    def run(self) -> list[Progress]:
        """Write whatever the log still lacks."""
        if resumed := self._tokens_written():
            say(f"Resuming after {resumed:,} tokens.")
        started = saved = time.monotonic()
        with (
            (self._work / LOG_TOKENS).open("ab") as tokens,
            (self._work / LOG_ENDS).open("ab") as ends,
            progress_bar("Tokenising") as show,
        ):
            for file, size in zip((tokens, ends), self._log_sizes(self._progress), strict=True):
                file.truncate(size)
            written = resumed
            for batch, encoded in self._encoded(self._batches()):
                self._append(batch, encoded, tokens, ends)
                written += len(encoded.ids)
                now = time.monotonic()
                if now - saved >= SECONDS_BETWEEN_SAVES:
                    self._save(tokens, ends)
                    saved = now
                rate = (written - resumed) / max(now - started, 1e-3)
                left = (
                    f", {duration(written * (1 / batch.share_done - 1) / rate)} left" if batch.share_done * rate else ""
                )
                show(min(batch.share_done, 0.99), f"{written:,} tokens{left}")
            self._save(tokens, ends)
            show(1, f"{written:,} tokens")
        return self._progress

    def _batches(self) -> Iterator[Batch]:
        total = max(sum(size_of(origin) for source in self._sources for origin in source.inputs), 1)
        done, is_safe = 0, keeps_tokens(self._encoder)
        for index, (source, progress) in enumerate(zip(self._sources, self._progress, strict=True)):
            first, skip, tally = progress.inputs, progress.pieces, progress.tally
            done += sum(map(size_of, source.inputs[:first]))
            batch, size = [], 0
            for finished, origin in enumerate(source.inputs[first:], first):
                reader = Reader(origin, self._settings)
                for count, piece in islice(enumerate(pieces(reader.parts(), PIECE_LENGTH, is_safe), 1), skip, None):
                    batch.append(piece)
                    size += len(piece.text)
                    if size >= BATCH_CHARACTERS:
                        share_done = (done + reader.share_read * size_of(origin)) / total
                        yield Batch(index, batch, (finished, count, tally), share_done)
                        batch, size = [], 0
                skip, tally, done = 0, tally + reader.tally, done + size_of(origin)
            yield Batch(index, batch, (len(source.inputs), 0, tally), done / total)

    def _encoded(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, Encoded]]:
        """Threads suffice, as the tokenizer lets go of the GIL. They also need no `if __name__` in users' scripts."""
        workers = min(os.cpu_count() or 1, MOST_WORKERS)
        pending: deque[tuple[Batch, Future[Encoded]]] = deque()
        with ThreadPoolExecutor(workers) as pool:
            for batch in batches:
                pending.append((batch, pool.submit(self._encode, batch.pieces)))
                if len(pending) > 2 * workers:
                    oldest, future = pending.popleft()
                    yield oldest, future.result()
            yield from ((batch, future.result()) for batch, future in pending)

    def _encode(self, batch: list[Piece]) -> Encoded:
        texts = [piece.text for piece in batch]
        lists = [encoding.ids for encoding in self._encoder.encode_batch_fast(texts, add_special_tokens=False)]
        ids = np.fromiter(chain.from_iterable(lists), self._dtype)
        ends = np.cumsum(list(map(len, lists)), dtype=INT64)[[piece.ends_document for piece in batch]]
        return Encoded(ids, ends, count_words(" ".join(texts)), int(np.count_nonzero(ids == self._unknown_id)))

    def _append(self, batch: Batch, encoded: Encoded, tokens: BinaryIO, ends: BinaryIO) -> None:
        progress = self._progress[batch.source]
        offsets = progress.tokens + encoded.ends
        offsets = offsets[np.diff(offsets, prepend=progress.last_end) > 0]  # some text has no tokens
        tokens.write(encoded.ids.data)
        ends.write(offsets.data)
        progress.inputs, progress.pieces, progress.tally = batch.position
        progress.documents += len(offsets)
        progress.tokens += len(encoded.ids)
        progress.last_end = int(offsets.max(initial=progress.last_end))
        progress.words += encoded.words
        progress.unknown += encoded.unknown
        source = self._sources[batch.source]
        if progress.inputs == len(source.inputs) and not progress.tokens:
            raise no_text_error(source.name, progress.tally)

    def _save(self, *logs: BinaryIO) -> None:
        for log in logs:
            log.flush()
            os.fsync(log.fileno())
        write_json(self._work / PROGRESS, {"format": FORMAT, "sources": list(map(asdict, self._progress))})

    def _saved_progress(self) -> list[Progress] | None:
        try:
            entries = read_versioned_json(self._work / PROGRESS, FORMAT)["sources"]
            progress = [Progress(**entry | {"tally": ReadingTally(**entry["tally"])}) for entry in entries]
            sizes = [(self._work / name).stat().st_size for name in (LOG_TOKENS, LOG_ENDS)]
        except (DamagedFileError, FileNotFoundError):
            return None
        return progress if all(np.greater_equal(sizes, self._log_sizes(progress))) else None

    def _log_sizes(self, progress: list[Progress]) -> tuple[int, int]:
        tokens, documents = sum(entry.tokens for entry in progress), sum(entry.documents for entry in progress)
        return tokens * self._dtype.itemsize, documents * INT64.itemsize

    def _tokens_written(self) -> int:
        return sum(entry.tokens for entry in self._progress)


def count_words(text: str) -> int:
    codes = np.frombuffer(f" {text}".encode("utf-32-le"), "<u4")
    is_gap = codes <= ord(" ")
    wide = np.flatnonzero(codes > 0x7F)
    is_gap[wide[codes[wide] == ord("\N{NO-BREAK SPACE}")]] = True
    unspaced = 0.0
    for (first, last), words in WORDS_PER_CHARACTER.items():
        in_script = wide[(first <= codes[wide]) & (codes[wide] <= last)]
        is_gap[in_script] = True
        unspaced += words * len(in_script)
    return int(np.count_nonzero(is_gap[:-1] & ~is_gap[1:])) + round(unspaced)
