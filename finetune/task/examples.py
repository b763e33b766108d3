"""What every reader gives, and what every model gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

COPY_MARK = "#copy"  # in the id of an edited copy, after its original's

Spans = tuple[tuple[int, int], ...]  # the start and the end of each, in characters


class Answer(NamedTuple):
    text: str
    span: tuple[int, int] | None  # characters of the context, if the answer is found there


@dataclass(frozen=True, slots=True)
class Example:
    """`target` is None without a label. Otherwise, by the kind of task:

    a label; a number; whether the candidate is relevant; a tag for each word; or answers, of which there may be none.
    """

    texts: tuple[str, ...]  # for ranking the query and a candidate, and for qa the question and its context
    target: Any = None
    source: str = ""
    line: int = 0
    id: str | None = None
    words: Spans = ()  # for tagging: what each tag belongs to. Raw text is also cut where its entities start and end
    raw_words: Spans | None = None  # of a text that came without words: how it splits, whatever its entities are

    @property
    def is_copy(self) -> bool:
        return COPY_MARK in (self.id or "")

    @property
    def place(self) -> str:
        return f"{self.source}, " + (f"line {self.line}" if self.line else f"id {self.id}")


@dataclass(frozen=True, slots=True)
class Prediction:
    value: Any  # a label, a number, a score, tags or an answer
    details: Mapping[str, Any] = field(default_factory=dict)  # further columns, such as the confidence
    probabilities: Any = None  # of a classifier: one for each of its different labels
    words: Spans = ()  # of a tagger: what each tag belongs to
