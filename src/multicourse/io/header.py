"""Finding the header among the first rows of a CSV file or a sheet, and telling it from a title and from data."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from multicourse.io.records import TITLE_LINES, Hints, UnclearHeaderError, column_names, folded, numbered

ROWS_ABOVE_HEADER = 30
ROWS_SAMPLED = 500
FEW_LABELS = 30
DATED = re.compile(r"\b(?:19|20)\d\d\b|\d[./-]\d+[./-]\d")
PLAIN_NAME = re.compile(r"[^\W\d][^\s.!]*(?: [^\s.!]+){0,3}|")
PROSE = re.compile(r"\S+ \S+ \S|[.!?\u3002]$|.{30}")
CODE = re.compile(r"(?=.*\d)(?:[!-~]{1,40}|[\d\s./:,%-]{1,30}(?:[AP]M)?)")  # a number, a date or an id
NUMBER = re.compile(r"[+-]?[\d.,]*\d(?:e[+-]?\d+)?")


class SampledRow(NamedTuple):
    """A row that is not empty, with its cells as stripped text."""

    line: int  # the first, where a cell spans several
    last_line: int
    cells: list[str]

    @property
    def width(self) -> int:
        return sum(map(bool, self.cells))


class Header(NamedTuple):
    last_line: int  # the data start after it. 0 if there is no header
    names: list[str]

    def positions(self, wanted: Sequence[str], hints: Hints, origin: object) -> dict[str, int]:
        """Where each wanted column is, or every column. Given usual names, unnamed and repeated columns get a name."""
        names = list(self.names)
        if hints.usual_names and not wanted:
            last = max((index for index, name in enumerate(names) if name), default=0)
            for index, name in enumerate(self.names[: last + 1]):
                if not name or (name in self.names[:index] and not hints.known([name])):
                    names[index] = f"{name or 'unnamed'} ({index + 1})"
        found = column_names(wanted, [name for name in names if name], origin)
        return {name: names.index(spelling) for name, spelling in found.items()}


def with_usual_names(columns: Sequence[str], hints: Hints) -> Hints:
    """The hints, with the wanted columns among the usual names."""
    return replace(hints, usual_names=hints.usual_names | set(map(folded, columns)))


def find_header(rows: Sequence[SampledRow], hints: Hints, origin: object) -> Header:
    """Raises UnclearHeaderError if the hints leave it to the rows whether there is one, and they do not settle it."""
    index = likeliest_header(rows, hints)
    has_header = hints.has_header
    if has_header is None:
        has_header = _is_header(rows[index:], hints)
        if has_header is False and index and rows[index - 1].width > 1:  # what seemed a title stands right above data
            index -= 1
            has_header = _is_header(rows[index:], hints)
    names = rows[index].cells
    if has_header is None:
        longest = max(names, key=len)
        raise UnclearHeaderError(
            f"{origin}: line {rows[index].line} could be a header or the first row. If it is a header, name the text's "
            f'column as it does: --text-field "{longest}". If it is a row, give the column\'s number: '
            f"--text-field {names.index(longest) + 1}."
        )
    if has_header:
        return Header(rows[index + _survey_rows(names, rows[index + 1 :])].last_line, names)
    return Header(0, numbered(len(rows[0].cells)))


def likeliest_header(rows: Sequence[SampledRow], hints: Hints) -> int:
    """The index of the row with the most usual names, or else of the first that is not a title."""
    top = range(min(len(rows), ROWS_ABOVE_HEADER + 1))
    named = max(top, key=lambda index: (usual_names_in(rows, index, hints), rows[index].width > 1))
    if usual_names_in(rows, named, hints) and _has_only_titles_above(rows, named, hints):
        return named
    wide = [index for index in top if rows[index].width > 1]
    if len(wide) < min(2, len(rows) / 2):
        return 0
    return next((index for index in wide if not _is_title(rows, index)), 0)


def usual_names_in(rows: Sequence[SampledRow], index: int, hints: Hints) -> int:
    """How many a row has. A lone "Text" above a blank line and several columns is a title, and has none."""
    row, below = rows[index], rows[index + 1 : index + 2]
    is_set_apart = row.width == 1 and below and below[0].line > row.last_line + 1
    return 0 if is_set_apart and re.search(r"[\t;,|]\S", "\t".join(below[0].cells)) else hints.known(row.cells)


def _has_only_titles_above(rows: Sequence[SampledRow], index: int, hints: Hints) -> bool:
    """Whether the rows above are titles. If they are data, this row's usual name is only a label's value."""
    row = rows[index]
    alike = [above for above in range(index) if rows[above].width >= row.width and not _is_title(rows, above)]
    if not alike:
        return True
    evidence = [len(alike) <= TITLE_LINES, hints.known(row.cells) > 1, row.line > rows[index - 1].last_line + 1]
    return sum(evidence) > 1


def _is_title(rows: Sequence[SampledRow], index: int) -> bool:
    """Whether a row such as "Exported, 1 March 2024" stands above what looks like a header."""
    if index + 1 == len(rows):
        return False
    row, below = rows[index : index + 2]
    if not all(PLAIN_NAME.fullmatch(cell) and not DATED.search(cell) for cell in below.cells) or below.width < 2:
        return False
    is_set_apart = below.line > row.last_line + 1 and not all(map(PLAIN_NAME.fullmatch, row.cells))
    is_narrower = row.width < below.width and bool(row.cells[0])  # pandas leaves its index's name blank
    return is_narrower or any(map(DATED.search, row.cells)) or (is_set_apart and len(row.cells) != len(below.cells))


def _survey_rows(names: Sequence[str], below: Sequence[SampledRow]) -> int:
    """How many more rows the header has. Qualtrics adds one with the questions, and often one of import ids."""
    for count, row in enumerate(below[:2], 1):
        if row.cells[0].startswith('{"ImportId"'):
            return count
    first = below[0].cells if below else []
    spelled_out = (  # "Start Date" below "StartDate"
        " " in cell and cell.replace(" ", "").lower() == name.lower() for name, cell in zip(names, first, strict=False)
    )
    return int(any(spelled_out))


def _is_header(rows: Sequence[SampledRow], hints: Hints) -> bool | None:
    """Whether the first row names the columns below it, or is data like them. None if there is no telling."""
    names = rows[0].cells
    below = rows[1 + _survey_rows(names, rows[1:]) :]
    known = hints.known(names)
    if known > 1 or (len(names) > 1 and names == [str(number) for number in range(len(names))]):  # pandas' default
        return True
    if hints.by_number and not known:
        return False
    # Files that were joined repeat their header.
    data = [row.cells for row in below if len(names) == 1 or row.cells != names]
    columns = [
        (name, cells)
        for index, name in enumerate(names)
        if name and (cells := [row[index] for row in data if index < len(row) and row[index]])
    ]
    if any(_must_be_name(name, cells, hints) for name, cells in columns):
        return True
    if any(_must_be_value(name, cells) for name, cells in columns):
        return False
    if known:
        return True
    like_header = not names[0] or any(_looks_like_name(name, cells, len(names)) for name, cells in columns)
    like_data = any(map(_is_statement, names))
    return None if like_header == like_data else like_header


def _must_be_name(name: str, cells: Sequence[str], hints: Hints) -> bool:
    """A word above numbers or dates, or a usual name above prose."""
    if all(map(CODE.fullmatch, cells)):
        return not re.search(r"\d", name)
    return bool(hints.known([name])) and any(map(PROSE.search, cells)) and 2 * len(set(cells)) > len(cells)


def _must_be_value(name: str, cells: Sequence[str]) -> bool:
    """A number, a code like those below it, or a label that recurs."""
    labels = {cell.casefold() for cell in cells}
    # Among words or short texts, a column's name may turn up by chance.
    if NUMBER.fullmatch(name) or (name.casefold() in labels and len(labels) <= max(FEW_LABELS, len(cells) / 3)):
        return True
    return all(map(CODE.fullmatch, cells)) and _shape(name) in map(_shape, cells)


def _looks_like_name(name: str, cells: Sequence[str], columns: int) -> bool:
    """Whether it is written in a way that none of the cells below it is."""

    def alone(pattern: str) -> bool:
        return bool(re.search(pattern, name)) and not any(re.search(pattern, cell) for cell in cells)

    if alone(r"^\w+(?:_|[a-z][A-Z])\w+$"):  # an identifier
        return True
    if columns == 1:  # a short first text looks just like a name
        return False
    if name[0].isupper() and " " not in name and not any(cell[0].isupper() for cell in cells):
        return True
    return alone(r"[?:]$") or (len(name.split()) == 1 and all(len(cell) > len(name) + 3 for cell in cells))


def _is_statement(cell: str) -> bool:
    """A survey's header has sentences too, but they ask something."""
    return (len(cell) > 5 and cell.endswith((".", "!", "\u3002"))) or (len(cell.split()) > 4 and cell[-1] not in "?:)")


def _shape(code: str) -> str:
    return re.sub(r"[a-zA-Z]+", "a", re.sub(r"\d+", "9", code))
