"""What a user should know about their data. Each finding is a warning, and a count in the result."""

import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import xxhash

from multicourse.console import counted, warn
from multicourse.finetune.task.examples import Example
from multicourse.finetune.task.labels import labels_of, shown

_EXPECTED: ContextVar[str | None] = ContextVar("expected", default=None)


@contextmanager
def expecting(key: str) -> Iterator[None]:
    """This finding is no fault: it gets no warning, and its rows are kept."""
    before = _EXPECTED.set(key)
    try:
        yield
    finally:
        _EXPECTED.reset(before)


def is_expected(key: str) -> bool:
    return key == _EXPECTED.get()


class Findings(dict[str, int]):
    def add(self, key: str, count: int, message: str) -> None:
        if count:
            self[key] = self.get(key, 0) + count
            if not is_expected(key):
                warn(message)

    def about(self, key: str, examples: Sequence[Example], fault: str) -> None:
        """`fault` completes "3 rows ..."."""
        if examples:
            first = examples[0].place if len(examples) == 1 else f"the first is {examples[0].place}"
            self.add(key, len(examples), f"{counted(len(examples), 'row')} {fault} ({first}).")

    def unknown_labels(
        self, examples: Sequence[Example], known: Sequence[str], lacking: str, fate: str = "counted as wrong"
    ) -> None:
        if unknown := set(labels_of(examples)) - set(known):
            rows = [example for example in examples if not unknown.isdisjoint(labels_of([example]))]
            self.about("unseen_labels", rows, f"with a label that {lacking}, {fate}: {shown(sorted(unknown))}")

    def truncated(self, cut: int, total: int, rows: str, seq_len: int) -> None:
        message = f"{cut:,} of {total:,} {rows} ({cut / total:.1%}) were truncated to fit --seq-len {seq_len}."
        self.add("truncated", cut, message)


def text_key(example: Example) -> int:
    """Equal for texts that differ only in case, spacing or Unicode form. Models store it, so it must not change."""
    texts = (" ".join(unicodedata.normalize("NFC", text).casefold().split()) for text in example.texts)
    return xxhash.xxh3_64_intdigest("\0".join(texts).encode())
