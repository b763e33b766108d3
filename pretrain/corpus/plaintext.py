"""Finding the documents in plain text, and cutting them into pieces of bounded size for the tokenizer.

The layouts are lines, paragraphs, books, wikiextractor shards and WikiText. Each reader yields a document's text in
parts, and then END, so that no document is ever held whole.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise
from typing import NamedTuple

from tokenizers import Tokenizer

from multicourse.io.text import BadLineError, BadLineHandler, InputFile
from multicourse.pretrain.corpus.settings import DocumentUnit

END = None
Parts = Iterator[str | None]

ARTICLE_START = re.compile(r'<doc (?:id|url|title)="[^\n]*>\s*$', re.IGNORECASE)
WIKITEXT_HEADING = re.compile(r"\s*((?:= )+)(.*?\S)(?: =)+\s*$")
WIKITEXT_JOINT = re.compile(r" @([-,.])@ ")
SENTENCE_END = re.compile(r"""[.!?。！？।؟…]["'”’»)\]]*$""")  # noqa: RUF001
WRAP_WIDTHS = range(40, 133)
LONGEST_HEADING = 500
LINES_PER_STRAY_BLANK = 200

MOST_GROWTH = 8  # how many times its usual length a piece may grow while it waits for a space
CONTEXT = 128  # characters on each side of a cut that are tokenized to try it
TRIES = 16
# In order of preference: before a lone space, before any blank, after punctuation, anywhere.
CUT_POINTS = [re.compile(pattern, re.DOTALL) for pattern in (r"(?<=\S) (?=\S)", r"(?<=\S)\s", r"(?<=\W)\w", r".")]

CutTest = Callable[[str, str], bool]


def text_parts(file: InputFile, unit: DocumentUnit, on_bad_line: BadLineHandler) -> tuple[str, Parts]:
    """How the file is read, in words, and its documents."""
    fragments = file.checked_fragments(on_bad_line)
    if any(ARTICLE_START.match(line.lstrip()) for line in file.head_lines):
        return "wikiextractor articles", _articles(file, fragments, on_bad_line)
    texts = (text for _, text in fragments)
    if unit == "auto" and is_wikitext(file.head_lines):
        return "WikiText articles", wikitext_parts(texts)
    lines = [line.rstrip() for line in file.head_lines]
    wrapped = _is_hard_wrapped(lines)
    if unit == "auto":
        unit = "file" if wrapped else "paragraph" if _has_paragraphs(lines) else "line"
    return f"{'hard-wrapped' if wrapped else 'plain'} text by {unit}", _plain(texts, unit, " " if wrapped else "\n")


def is_wikitext(lines: Sequence[str]) -> bool:
    first = next((line for line in lines if line.strip()), "")
    return _heading(first)[0] == 1


def wikitext_parts(lines: Iterable[str]) -> Parts:
    """An article starts at ` = Title = ` after a blank line. The marks that WikiText added to the text are undone."""
    after_blank = True
    for line in lines:
        level, title = _heading(line)
        if level == 1 and after_blank:
            yield END
        after_blank = not line.strip()
        if not after_blank:
            text = WIKITEXT_JOINT.sub(r"\1", title if level else line)
            yield text.strip() + "\n" if line.endswith("\n") else text
    yield END


def _heading(line: str) -> tuple[int, str]:
    match = WIKITEXT_HEADING.match(line) if len(line) < LONGEST_HEADING else None
    return (match[1].count("="), match[2]) if match else (0, "")


def _articles(file: InputFile, fragments: Iterable[tuple[int, str]], on_bad_line: BadLineHandler) -> Parts:
    opened_at = 0
    for number, text in fragments:
        tag = text.strip() if "<" in text else ""
        if ARTICLE_START.match(tag):
            if opened_at:
                on_bad_line(BadLineError(file.place(opened_at), "this <doc> is never closed"))
                yield END
            opened_at = number
        elif tag.lower() == "</doc>":
            opened_at = 0
            yield END
        elif opened_at:
            yield text
        elif text.strip():
            on_bad_line(BadLineError(file.place(number), "text outside any <doc>"))
    if opened_at:
        on_bad_line(BadLineError(file.place(opened_at), "this <doc> is never closed, so the file may be cut short"))
        yield END


def _plain(fragments: Iterable[str], unit: DocumentUnit, line_break: str) -> Parts:
    gap, at_start = "", True
    for fragment in fragments:
        text = fragment.lstrip() if at_start else fragment
        if not fragment.endswith("\n"):
            if text:
                yield gap + text
                gap, at_start = "", False
            continue
        is_blank = at_start and not text
        if not is_blank:
            yield gap + text.rstrip()
        if unit == "line" or (is_blank and unit == "paragraph"):
            yield END
        gap, at_start = "\n\n" if is_blank else line_break, True
    yield END


def _is_hard_wrapped(lines: Sequence[str]) -> bool:
    """Wrapped lines stop where the next word would pass a margin, mostly in the middle of a sentence."""
    breaks = [(line, following.split()[0]) for line, following in pairwise(lines) if line and following]
    if len(breaks) < 2:
        return False
    margin = sorted(len(line) for line, _ in breaks)[len(breaks) * 9 // 10]
    full = sum(1 for line, word in breaks if len(line) + len(word) >= 0.9 * margin and not SENTENCE_END.search(line))
    # Records of one length, a line each, look the same but for where their sentences end.
    flows = any(SENTENCE_END.search(word) for line, _ in breaks for word in line.split()[:-1])
    closes = any(SENTENCE_END.search(line) for line, following in pairwise([*lines, ""]) if not following)
    return margin in WRAP_WIDTHS and full > len(breaks) / 2 and (closes or (flows and _has_paragraphs(lines)))


def _has_paragraphs(lines: Sequence[str]) -> bool:
    blocks = sum(1 for previous, line in pairwise(["", *lines]) if line and not previous)
    return blocks > 1 and blocks * LINES_PER_STRAY_BLANK > len(lines)


class Piece(NamedTuple):
    text: str
    ends_document: bool


def keeps_tokens(backend: Tokenizer) -> CutTest:
    """A test of whether a cut changes no token. Asking the tokenizer itself works for every kind of tokenizer."""

    def ids(text: str) -> list[int]:
        return backend.encode(text, add_special_tokens=False).ids

    return lambda left, right: ids(left) + ids(right) == ids(left + right)


def pieces(parts: Iterable[str | None], length: int, is_safe: CutTest = lambda left, right: True) -> Iterator[Piece]:
    """Each document, stripped, in pieces of about `length` characters. Blank documents give none."""
    lookahead = MOST_GROWTH * length + CONTEXT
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
            cut = _cut(text, start + length, start + MOST_GROWTH * length, is_safe)
            yield Piece(text[start:cut], False)
            start = cut
        if part is not END:
            held, size = [text[start:]], len(text) - start
        else:
            if started:
                yield Piece(text[start:], True)
            held, size, started = [], 0, False


def _cut(text: str, earliest: int, latest: int, is_safe: CutTest) -> int:
    """The first position where a cut changes no token, or the last if there is none, as in one endless word."""
    for match in chain.from_iterable(islice(place.finditer(text, earliest, latest), TRIES) for place in CUT_POINTS):
        cut = match.start()
        if is_safe(text[max(cut - CONTEXT, 0) : cut], text[cut : cut + CONTEXT]):
            return cut
    return min(latest, len(text))
