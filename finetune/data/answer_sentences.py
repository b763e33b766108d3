"""Questions as a ranking task: the candidates are the sentences of the question's own context."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise

from multicourse.finetune.task.examples import Example

BREAK = re.compile(
    r"""[.!?\u0589\u061f\u06d4\u0964\u1362]["'\u201d\u2019)\]]*\s+(?=\S)|[\u3002\uff01\uff1f](?=.)|\n\s*\n(?=.)"""
)
# An initial, a dotted abbreviation or a title.
NO_END = re.compile(r"(?:\b[^\W\d]|\b(?:Mrs?|Ms|Dr|Prof|St|Mt|Jr|Sr|No|Gen|Rev|vs))\.$")
LONGEST_ABBREVIATION = 8


def sentence_spans(text: str, *, is_cased: bool = True) -> list[tuple[int, int]]:
    """Spans that cover the text."""
    starts = [
        match.end()
        for match in BREAK.finditer(text)
        if not (is_cased and text[match.end()] != text[match.end()].title())
        and not NO_END.search(text, max(match.start() - LONGEST_ABBREVIATION, 0), match.start() + 1)
    ]
    return list(pairwise([0, *starts, len(text)]))


def as_candidates(questions: Iterable[Example]) -> Iterator[Example]:
    """A sentence is relevant if it holds part of an answer."""
    for example in questions:
        question, context = example.texts
        answers = [answer.span for answer in example.target or () if answer.span]
        for start, end in sentence_spans(context):
            if sentence := context[start:end].strip():
                relevant = any(first < end and start < last for first, last in answers)
                yield replace(example, texts=(question, sentence), target=relevant)
