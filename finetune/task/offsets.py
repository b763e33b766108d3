"""Reading lists of character spans, whose offsets mean what the labelling tool meant by them."""

import re
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple
from unicodedata import normalize

from multicourse.finetune.task.entities import Entity
from multicourse.io.cells import AmbiguousCellError, CellError, as_label, as_list

ASTRAL = re.compile("[\U00010000-\U0010ffff]")  # one character, and two units of UTF-16
COUNTS = ("characters", "utf-16")
IMPOSSIBLE = 10  # a span that is not in its text weighs as much as this many edges inside a word


class Mark(NamedTuple):
    """A span as its file has it."""

    start: int
    end: int
    label: Any
    text: Any = None  # what was marked, if the tool says so


def read_marks(cell: Any) -> list[Mark] | None:
    """If the cell lists spans as doccano, Prodigy, Label Studio or our `predict` do."""
    if (listed := as_list(cell)) is None:
        return None
    marks = []
    for item in listed:
        match item:
            case (
                [start, end, name]
                | {"start": start, "end": end, "label": name}
                | {"start": start, "end": end, "labels": [name]}
                | {"start": start, "end": end, "type": name}
                | {"start_offset": start, "end_offset": end, "label": name}
            ) if _is_offset(start) and _is_offset(end):
                text = item.get("text") if isinstance(item, dict) else None
                marks.append(Mark(int(float(start)), int(float(end)), name, text))
            case _:
                return None
    return marks


def likeliest_count(rows: Iterable[tuple[str, list[Mark]]]) -> str | None:
    """Which of `COUNTS` a file's offsets are, or None if it does not show.

    Only spans after an emoji or a rare letter tell. Under the right count, they far less often start or end in a word.
    """
    faults = dict.fromkeys(COUNTS, 0)
    for text, marks in rows:
        readings = {count: _places(text, marks, count) for count in COUNTS} if ASTRAL.search(text) else {}
        for mark, *places in zip(marks, *readings.values(), strict=True):
            if len(set(places)) > 1:
                for count, place in zip(COUNTS, places, strict=True):
                    faults[count] += _faults(text, place, mark)
    best, other = sorted(COUNTS, key=faults.__getitem__)
    return best if 2 * faults[best] < faults[other] else None


def marked_entities(text: str, marks: list[Mark], count: str | None) -> list[Entity]:
    """In order, counted in characters, and without spaces at their edges. Raises CellError."""
    entities = set()
    readings = (_places(text, marks, choice) for choice in ([count] if count else COUNTS))
    for mark, *places in zip(marks, *readings, strict=True):
        place = _place(text, mark, places)
        marked = text[slice(*place)] if place else ""
        if not (place and marked.strip() and (name := as_label(mark.label))):
            raise CellError(f"has a span from {mark.start} to {mark.end} that has no label, or is not in its text")
        if not text.isascii() and any(_splits_a_letter(text, at) for at in place):
            raise CellError(
                f"has a span from {mark.start} to {mark.end} that cuts a letter in two. "
                "If the text was changed to Unicode's form NFD after it was labelled, change it back to NFC"
            )
        start = place[0] + len(marked) - len(marked.lstrip())
        entities.add(Entity(name, start, start + len(marked.strip())))
    ordered = sorted(entities, key=lambda entity: entity.start)
    if overlap := next((second for first, second in pairwise(ordered) if second.start < first.end), None):
        raise CellError(f"has spans that overlap at character {overlap.start}, and a character takes one tag")
    return ordered


def locate_text(text: str, start: Any, context: str) -> tuple[int, int] | None:
    """Where the file says, or else the nearest place that has the text: offsets shift when a file is edited."""
    stated = int(number) if (number := as_label(start) or "").isdecimal() else None
    if stated is not None and context.startswith(text, stated):
        return stated, stated + len(text)
    words = r"\s+".join(map(re.escape, text.split()))
    whole = rf"(?<!\w){words}(?!\w)"
    for pattern in (whole, f"(?i){whole}", f"(?i){words}"):
        if spans := [match.span() for match in re.finditer(pattern, context)]:
            return min(spans, key=lambda span: abs(span[0] - (stated or 0)))
    return None


def _is_offset(value: Any) -> bool:
    """pandas and spreadsheets turn 20 into 20.0 or "20"."""
    return bool(re.fullmatch(r"-?\d{1,12}(?:\.0)?", str(value)))


def _splits_a_letter(text: str, at: int) -> bool:
    pair = text[max(at - 2, 0) : at], text[at : at + 1]
    return "".join(normalize("NFC", part) for part in pair) != normalize("NFC", "".join(pair))


def _place(text: str, mark: Mark, places: list[tuple[int, int] | None]) -> tuple[int, int] | None:
    """A span's own text settles where it is. Label Studio writes a line break in it as \\n."""
    if isinstance(mark.text, str) and mark.text.strip():
        if agreeing := next((place for place in places if place and _agrees(text, place, mark)), None):
            return agreeing
        return locate_text(mark.text.replace("\\n", "\n").strip(), mark.start, text)
    if len(set(places)) > 1:
        one, other = (f'"{text[slice(*place)][:40]}"' if place else "nothing" for place in places)
        raise AmbiguousCellError(
            f"the span from {mark.start} to {mark.end} is {one} if an emoji counts as one, as in Python, and {other} "
            "if it counts as two, as in a browser. Pass --offsets characters or --offsets utf-16"
        )
    return places[0]


def _places(text: str, marks: list[Mark], count: str) -> list[tuple[int, int] | None]:
    """Each span in characters, or None if it has no such place."""
    characters: Any = range(len(text) + 1)
    if count == "utf-16" and ASTRAL.search(text):
        units = accumulate((1 + (character > "\uffff") for character in text), initial=0)
        characters = dict(zip(units, characters, strict=True))
    return [
        (characters[start], characters[end]) if start in characters and end in characters else None
        for start, end, *_ in marks
    ]


def _agrees(text: str, place: tuple[int, int], mark: Mark) -> bool:
    return text[slice(*place)].replace("\\n", "\n").split() == mark.text.replace("\\n", "\n").split()


def _faults(text: str, place: tuple[int, int] | None, mark: Mark) -> int:
    if not place or place[0] >= place[1]:
        return IMPOSSIBLE
    if isinstance(mark.text, str):
        return IMPOSSIBLE * (not _agrees(text, place, mark))
    in_words = sum(0 < at < len(text) and text[at - 1 : at + 1].isalnum() for at in place)
    return in_words + text[place[0]].isspace() + text[place[1] - 1].isspace()
