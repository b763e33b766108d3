"""Tokenizing sources on all cores into one log of tokens, which a later run can pick up after a kill."""

import math
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from pydantic import TypeAdapter

from multicourse.console import duration, progress_bar, say
from multicourse.io.atomic import DamagedFileError, read_versioned_json, write_json
from multicourse.models.tokenization import HfTokenizer, text_encoder
from multicourse.pretrain.corpus.plaintext import Piece, keeps_tokens, pieces
from multicourse.pretrain.corpus.readers import Reader, StreamPosition, no_text_error
from multicourse.pretrain.corpus.settings import CorpusSettings
from multicourse.pretrain.corpus.sources import RawSource, size_of
from multicourse.pretrain.corpus.store import FORMAT, INT64, ReadingTally, token_type

LOG_TOKENS, LOG_ENDS, PROGRESS = "all.tokens", "all.ends", "progress.json"
PIECE_LENGTH = 1 << 15
BATCH_CHARACTERS = 1 << 18
MOST_WORKERS = 16  # each holds a few batches, and the tokenizer spreads every batch over all cores anyway
SECONDS_BETWEEN_SAVES = 2.0
FEW_LOST = 0.005
# Scripts without spaces: two Chinese or Japanese characters count as a word, as do four of Thai and its neighbours.
WORDS_PER_CHARACTER = {
    (0x0E00, 0x0EFF): 1 / 4,
    (0x1000, 0x109F): 1 / 4,
    (0x1780, 0x17FF): 1 / 4,
    (0x3040, 0x30FF): 1 / 2,
    (0x3400, 0x9FFF): 1 / 2,
}


@dataclass
class ReadPosition:
    """How far one source has been read."""

    inputs: int = 0  # that are finished
    tally: ReadingTally = field(default_factory=ReadingTally)  # of those
    stream: StreamPosition | None = None  # in the next input, if that is a stream
    pieces: int = 0  # of the next input, counted from `stream` or else from its start


@dataclass
class Progress:
    """How much of one source is in the log."""

    position: ReadPosition = field(default_factory=ReadPosition)
    documents: int = 0
    tokens: int = 0
    last_end: int = 0
    words: int = 0
    unknown: int = 0
    characters: int = 0
    lost_characters: int = 0


class TextBatch(NamedTuple):
    source: int
    pieces: list[Piece]
    position: ReadPosition  # once this batch is written
    tally: ReadingTally  # with what was read of the unfinished input
    share_done: float


class TokenizedBatch(NamedTuple):
    ids: np.ndarray  # [tokens]
    ends: np.ndarray  # [documents that end in the batch] offsets into `ids`
    words: int
    characters: int
    lost_characters: int

    def first(self, tokens: int) -> "TokenizedBatch":
        """The first tokens, with the last document cut short and the counts scaled to match."""
        ends = np.append(self.ends[self.ends < tokens], tokens)
        return TokenizedBatch(self.ids[:tokens], ends, *(round(count * tokens / len(self.ids)) for count in self[2:]))


class CorpusTokenizer:
    def __init__(
        self, sources: Sequence[RawSource], settings: CorpusSettings, tokenizer: HfTokenizer, work: Path
    ) -> None:
        self._sources, self._settings, self._work = sources, settings, work
        self._backend, self._dtype = text_encoder(tokenizer), token_type(len(tokenizer))
        self._unknown_id = tokenizer.unk_token_id
        self._token_lengths = np.zeros(len(tokenizer), np.int32)  # in characters
        for token, index in tokenizer.get_vocab().items():
            self._token_lengths[index] = len(token.removeprefix("##").lstrip("▁")) * (index != self._unknown_id)
        self._max_tokens = settings.max_tokens or math.inf
        self._progress = self._read_progress() or [Progress() for _ in sources]

    def run(self) -> list[Progress]:
        """Write whatever the log still lacks."""
        if resumed := self._tokens_written():
            say(f"Resuming after {resumed:,} tokens.")
        started = saved = time.monotonic()
        with (
            (self._work / LOG_TOKENS).open("ab") as tokens,
            (self._work / LOG_ENDS).open("ab") as ends,
            progress_bar("Tokenizing") as show,
        ):
            for file, size in zip((tokens, ends), self._log_sizes(self._progress), strict=True):
                file.truncate(size)
            for batch, encoded in self._encode_on_all_cores(self._batches()):
                self._append(batch, encoded, tokens, ends)
                now, written = time.monotonic(), self._tokens_written()
                if now - saved >= SECONDS_BETWEEN_SAVES:
                    self._save(tokens, ends)
                    saved = now
                share = max(batch.share_done, written / (self._max_tokens * len(self._sources)))
                speed = (written - resumed) / max(now - started, 1e-3)
                left = f", {duration(written * (1 / share - 1) / speed)} left" if share and speed else ""
                show(min(share, 0.99), f"{written:,} tokens{left}")
            self._save(tokens, ends)
            show(1, f"{self._tokens_written():,} tokens")
        return self._progress

    def _batches(self) -> Iterator[TextBatch]:
        sizes = [sum(map(size_of, source.inputs)) for source in self._sources]
        for index, progress in enumerate(self._progress):
            for batch in self._source_batches(index, progress.position):
                if progress.tokens >= self._max_tokens:
                    break
                share = (sum(sizes[:index]) + batch.share_done * sizes[index]) / max(sum(sizes), 1)
                yield batch._replace(share_done=share)

    def _source_batches(self, index: int, start: ReadPosition) -> Iterator[TextBatch]:
        """What follows `start` in one source, with the share of that source that is done."""
        inputs, is_safe = self._sources[index].inputs, keeps_tokens(self._backend)
        done, total = sum(map(size_of, inputs[: start.inputs])), max(sum(map(size_of, inputs)), 1)
        tally, stream, skip = start.tally, start.stream, start.pieces
        batch, size = [], 0
        for finished, origin in enumerate(inputs[start.inputs :], start.inputs):
            reader, count = Reader(origin, self._settings, stream), skip
            for piece in islice(pieces(reader.parts(), PIECE_LENGTH, is_safe), skip, None):
                stream, count = reader.position, count + 1 if reader.position is stream else 1
                batch.append(piece)
                size += len(piece.text)
                if size >= BATCH_CHARACTERS:
                    share = (done + reader.share_read * size_of(origin)) / total
                    yield TextBatch(
                        index, batch, ReadPosition(finished, tally, stream, count), tally + reader.tally, share
                    )
                    batch, size = [], 0
            tally, stream, skip, done = tally + reader.tally, None, 0, done + size_of(origin)
        yield TextBatch(index, batch, ReadPosition(len(inputs), tally), tally, 1.0)

    def _encode_on_all_cores(self, batches: Iterable[TextBatch]) -> Iterator[tuple[TextBatch, TokenizedBatch]]:
        """Threads suffice, as the tokenizer lets go of the GIL. They also need no `if __name__` in users' scripts."""
        workers = min(os.cpu_count() or 1, MOST_WORKERS)
        pending: deque[tuple[TextBatch, Future[TokenizedBatch]]] = deque()
        with ThreadPoolExecutor(workers) as pool:
            for batch in batches:
                pending.append((batch, pool.submit(self._encode, batch.pieces)))
                if len(pending) > 2 * workers:
                    oldest, future = pending.popleft()
                    yield oldest, future.result()
            yield from ((batch, future.result()) for batch, future in pending)

    def _encode(self, batch: list[Piece]) -> TokenizedBatch:
        texts = [piece.text for piece in batch]
        lists = [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        ids = np.fromiter(chain.from_iterable(lists), self._dtype)
        ends = np.cumsum(list(map(len, lists)), dtype=INT64)[[piece.ends_document for piece in batch]]
        words, characters = count_text(" ".join(texts))
        return TokenizedBatch(ids, ends, words, characters, self._lost_characters(texts, ids, characters))

    def _lost_characters(self, texts: list[str], ids: np.ndarray, characters: int) -> int:
        """Count the characters in unknown tokens. Offsets are slow, so they are read only where some may be lost."""
        if not (unknown := int(np.count_nonzero(ids == self._unknown_id))):
            return 0
        missing = characters - int(self._token_lengths[ids].sum())
        if unknown <= missing <= FEW_LOST * characters:
            return missing
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        tokens = chain.from_iterable(zip(encoding.ids, encoding.offsets, strict=True) for encoding in encodings)
        return sum(end - start for index, (start, end) in tokens if index == self._unknown_id)

    def _append(self, batch: TextBatch, encoded: TokenizedBatch, tokens: BinaryIO, ends: BinaryIO) -> None:
        source, progress, position = self._sources[batch.source], self._progress[batch.source], batch.position
        if progress.tokens >= self._max_tokens:  # this batch was read ahead
            return
        if progress.tokens + len(encoded.ids) >= self._max_tokens:
            encoded = encoded.first(int(self._max_tokens) - progress.tokens)
            position = ReadPosition(len(source.inputs), batch.tally)
        offsets = progress.tokens + encoded.ends
        offsets = offsets[np.diff(offsets, prepend=progress.last_end) > 0]  # some text has no tokens
        tokens.write(encoded.ids.data)
        ends.write(offsets.data)
        progress.position = position
        progress.documents += len(offsets)
        progress.tokens += len(encoded.ids)
        progress.last_end = int(offsets.max(initial=progress.last_end))
        progress.words += encoded.words
        progress.characters += encoded.characters
        progress.lost_characters += encoded.lost_characters
        progress.unknown += int(np.count_nonzero(encoded.ids == self._unknown_id))
        if position.inputs == len(source.inputs) and not progress.tokens:
            raise no_text_error(source.name, position.tally)

    def _save(self, *logs: BinaryIO) -> None:
        for log in logs:
            log.flush()
            os.fsync(log.fileno())
        write_json(self._work / PROGRESS, {"format": FORMAT, "sources": list(map(asdict, self._progress))})

    def _read_progress(self) -> list[Progress] | None:
        try:
            entries = read_versioned_json(self._work / PROGRESS, FORMAT)["sources"]
            progress = TypeAdapter(list[Progress]).validate_python(entries)
            sizes = [(self._work / name).stat().st_size for name in (LOG_TOKENS, LOG_ENDS)]
        except (DamagedFileError, FileNotFoundError):
            return None
        return progress if all(np.greater_equal(sizes, self._log_sizes(progress))) else None

    def _log_sizes(self, progress: list[Progress]) -> tuple[int, int]:
        tokens, documents = sum(entry.tokens for entry in progress), sum(entry.documents for entry in progress)
        return tokens * self._dtype.itemsize, documents * INT64.itemsize

    def _tokens_written(self) -> int:
        return sum(entry.tokens for entry in self._progress)


def count_text(text: str) -> tuple[int, int]:
    """Its words, and its characters other than spaces."""
    codes = np.frombuffer(f" {text}".encode("utf-32-le"), "<u4")
    is_gap = codes <= ord(" ")
    wide = np.flatnonzero(codes > 0x7F)
    is_gap[wide[codes[wide] == ord("\N{NO-BREAK SPACE}")]] = True
    unspaced, characters = 0.0, len(codes) - int(np.count_nonzero(is_gap))
    for (first, last), words in WORDS_PER_CHARACTER.items():
        in_script = wide[(first <= codes[wide]) & (codes[wide] <= last)]
        is_gap[in_script] = True
        unspaced += words * len(in_script)
    return int(np.count_nonzero(is_gap[:-1] & ~is_gap[1:])) + round(unspaced), characters
