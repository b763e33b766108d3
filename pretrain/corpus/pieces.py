"""Cutting documents into pieces of bounded size, at places where the cut changes no token."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from tokenizers import Tokenizer

from multicourse.pretrain.corpus.plaintext import END

SLACK = 8  # how many times its usual length a piece may grow while it waits for a space
CONTEXT = 128  # characters on each side of a cut that are tokenised to try it
TRIES = 16
# In order of preference: before a lone space, before any blank, after punctuation, anywhere.
PLACES = [re.compile(pattern, re.DOTALL) for pattern in (r"(?<=\S) (?=\S)", r"(?<=\S)\s", r"(?<=\W)\w", r".")]

CutTest = Callable[[str, str], bool]


class Piece(NamedTuple):
    text: str
    ends_document: bool


def keeps_tokens(encoder: Tokenizer) -> CutTest:
    """Asking the tokenizer itself works for every kind, whatever it does with spaces."""

    def ids(text: str) -> list[int]:
        return encoder.encode(text, add_special_tokens=False).ids

    return lambda left, right: ids(left) + ids(right) == ids(left + right)


def pieces(parts: Iterable[str | None], length: int, is_safe: CutTest = lambda left, right: True) -> Iterator[Piece]:
    """Each document, stripped, in pieces of about `length` characters. Blank documents give none."""
    lookahead = SLACK * length + CONTEXT
    held: list[str] = []
    size, started = 0, False
    for part in parts:
        if part is not END:
            part = part if started else part.lstrip()
            started = started or bool(part)
            held.append(part)
            size += len(part)
            if size < 2 * lookahead:
                continue
        text, start = "".join(held), 0
        if part is END:
            text = text.rstrip()
        while len(text) - start > (lookahead if part is not END else 2 * length):
            cut = _cut(text, start + length, start + SLACK * length, is_safe)
            yield Piece(text[start:cut], False)
            start = cut
        if part is not END:
            held, size = [text[start:]], len(text) - start
        else:
            if started:
                yield Piece(text[start:], True)
            held, size, started = [], 0, False


def _cut(text: str, earliest: int, latest: int, is_safe: CutTest) -> int:
    """The first safe place. Where there is none, as in one endless word, the latest."""
    for match in chain.from_iterable(islice(place.finditer(text, earliest, latest), TRIES) for place in PLACES):
        cut = match.start()
        if is_safe(text[max(cut - CONTEXT, 0) : cut], text[cut : cut + CONTEXT]):
            return cut
    return min(latest, len(text))
