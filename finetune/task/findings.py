"""What a user should know about their data. Each finding is a warning, and a count in the result."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from multicourse.console import counted, warn
from multicourse.finetune.task.examples import Example
from multicourse.finetune.task.labels import labels_of, shown

_EXPECTED: ContextVar[str | None] = ContextVar("expected", default=None)


@contextmanager
def expecting(key: str) -> Iterator[None]:
    """This finding is counted, with no warning."""
    before = _EXPECTED.set(key)
    try:
        yield
    finally:
        _EXPECTED.reset(before)


class Findings(dict[str, int]):
    def add(self, key: str, count: int, message: str) -> None:
        if count:
            self[key] = self.get(key, 0) + count
            if key != _EXPECTED.get():
                warn(message)

    def about(self, key: str, examples: Sequence[Example], fault: str) -> None:
        """`fault` completes "3 rows ..."."""
        if examples:
            rows = counted(len(examples), "row")
            self.add(
                key, len(examples), f"{rows} {fault} ({'the first is ' * (len(examples) > 1)}{examples[0].place})."
            )

    def unknown_labels(self, examples: Sequence[Example], known: Sequence[str], lacking: str) -> None:
        if unknown := set(labels_of(examples)) - set(known):
            rows = [example for example in examples if not unknown.isdisjoint(labels_of([example]))]
            self.about(
                "unseen_labels", rows, f"with a label that {lacking}, counted as wrong: {shown(sorted(unknown))}"
            )

    def truncated(self, cut: int, total: int, rows: str, seq_len: int) -> None:
        self.add(
            "truncated",
            cut,
            f"{cut:,} of {total:,} {rows} ({cut / total:.1%}) were truncated to fit --seq-len {seq_len}.",
        )

    def overlap(self, train: Sequence[Example], dev: Sequence[Example]) -> None:
        seen = set(map(text_key, train))
        shared = [example for example in dev if text_key(example) in seen]
        self.about("overlap", shared, "in dev with the same text as in train, which flatters the score")


def text_key(example: Example) -> int:
    """Equal, within one process, for texts that differ only in case and spacing."""
    return hash(tuple(" ".join(text.casefold().split()) for text in example.texts))
