"""CSV and TSV as records, with the separator, header row and quoting worked out. Reached through core.tables."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from multicourse.io.records import (
    LINES_ABOVE_HEADER,
    TITLE_LINES,
    Hints,
    MissingColumnError,
    Record,
    column_positions,
    is_title,
    names_all,
    numbered,
)
from multicourse.io.text import MAX_RECORD_CHARACTERS, BadLineError, BadLineHandler, InputFile

SEPARATORS = "\t,;|"
NO_SEPARATOR = "\udcfe"  # for a table of one column: decoded text never holds it
MARKUP_SUFFIXES = (".md", ".rst", ".tex", ".html")
PROSE = re.compile(r"^(?:\S+ ){5}|[.!?]$")
COLUMN_NAME = re.compile(r"[^\W\d][\w.-]{0,30}|")
CELL = r'(?:"(?:[^"]|"")*+"|[^",;|\n]*+)'
QUOTED_ROW = re.compile(rf"{CELL}(?:[,;|]{CELL})*+")

Row = tuple[int, list[str] | str]  # its first line, and its cells or what is wrong with it


@dataclass(frozen=True)
class CsvLayout:
    header_line: int  # 0 if there is none
    header: list[str]
    separator: str
    padded: bool  # a space follows each separator
    quoted: bool = True
    ends_align: bool = False  # a row of another width still has the last column in its last cell

    @property
    def width(self) -> int:
        """The columns that have a name."""
        return sum(1 for name in self.header if name.strip())

    def rows(self, lines: Iterable[tuple[int, str]]) -> Iterator[Row]:
        """The rows below the header, but for empty ones and the header's repeats in files that were joined."""
        feed = _Feed(line for line in lines if line[0] > self.header_line)
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
        quote = '"' if self.quoted else None
        reader = csv.reader(feed, delimiter=self.separator, quotechar=quote, skipinitialspace=self.padded, strict=True)
        while True:
            feed.taken.clear()
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                yield feed.give_back_all_but_first(), f"a quoted cell is not closed properly ({error})"
                continue
            if self._swallows_rows(feed.taken):
                yield feed.give_back_all_but_first(), "a quotation mark seems to be left open, and takes in other rows"
            elif any(map(str.strip, cells)) and not self._is_header(cells):
                if self.ends_align and len(cells) != len(self.header):
                    cells = [*(cells[:-1] + [""] * len(self.header))[: len(self.header) - 1], cells[-1]]
                yield feed.taken[0][0], self._width_fault(cells) or cells

    def _is_header(self, cells: list[str]) -> bool:
        return len(cells) > 1 and cells == self.header and self.header_line > 0

    def _swallows_rows(self, lines: list[tuple[int, str]]) -> bool:
        """Prose has commas, but a cell whose every line has a row's worth of tabs is really several rows."""
        tabs = len(self.header) - 1
        return len(lines) > 1 and self.separator == "\t" and all(line.count("\t") == tabs for _, line in lines)

    def _width_fault(self, cells: list[str]) -> str | None:
        width = len(self.header)
        if any(map(str.strip, cells[width:])) or any(map(str.strip, self.header[len(cells) :])):
            hint = " (a cell that holds the separator needs quotes)" if len(cells) > width else ""
            return f"the header has {width} cells and this row {len(cells)}{hint}"
        return None


class _Feed:
    """Hands lines to the csv module and can take them back, so that one stray quote costs only its own line."""

    def __init__(self, lines: Iterator[tuple[int, str]]) -> None:
        self._lines = lines
        self._returned: deque[tuple[int, str]] = deque()
        self.taken: list[tuple[int, str]] = []

    def __iter__(self) -> "_Feed":
        return self

    def __next__(self) -> str:
        self.taken.append(self._returned.popleft() if self._returned else next(self._lines))
        return self.taken[-1][1]

    def give_back_all_but_first(self) -> int:
        self._returned.extendleft(reversed(self.taken[1:]))
        return self.taken[0][0]


def csv_records(file: InputFile, columns: Sequence[str], hints: Hints, on_bad_line: BadLineHandler) -> Iterator[Record]:
    if not file.head.strip():
        return
    if hints.has_header:
        layout = _familiar_layout(file, hints) or _find_layout(file, columns) or _find_layout(file, ())
    else:
        layout = _headless_layout(file)
    if layout is None:
        raise MissingColumnError(f"{file.path}: found no header row.")
    if hints.plain_tabs and layout.separator == "\t":
        layout = replace(layout, quoted=False)
    layout = replace(layout, ends_align=layout.header[-1] == hints.last_column)
    positions = column_positions(columns, layout.header, hints, file.path)
    for line, cells in layout.rows(file.lines(on_bad_line)):
        if isinstance(cells, str):
            on_bad_line(BadLineError(file.place(line), cells))
        else:
            yield Record(line, {name: cells[position] for name, position in positions.items()})


def looks_like_csv(file: InputFile, columns: Sequence[str]) -> bool:
    """Whether a file without a telling extension has a header, and rows of its width below."""
    layout = _find_layout(file, columns)
    if layout is None and file.suffix != ".txt":  # a table that lacks the columns is an error, and not prose
        layout = next(filter(_is_plainly_a_header, _candidates(file.head_lines[:1])), None)
    if layout is None or file.suffix in MARKUP_SUFFIXES or any(map(PROSE.search, layout.header)):
        return False
    if len(layout.header) == 1 and (file.suffix == ".txt" or layout.header_line > 1):
        return False
    return _is_regular(_with_quoting(layout, file), file)


def _is_plainly_a_header(layout: CsvLayout) -> bool:
    return len(layout.header) > 1 and not layout.padded and all(map(COLUMN_NAME.fullmatch, layout.header))


def _find_layout(file: InputFile, columns: Sequence[str]) -> CsvLayout | None:
    """The first line that names the wanted columns, or with none wanted the one that most rows agree with."""
    candidates = list(_candidates(file.head_lines))
    if columns:
        candidates = [layout for layout in candidates if names_all(layout.header, columns)]
        # Above a wider header, a lone "Text" is a title.
        wide = [layout for layout in candidates if len(layout.header) > 1 and _is_regular(layout, file)]
        chosen = next(iter(wide + candidates), None)
    else:
        named = [layout for layout in candidates if layout.width > 1 and _could_be_header(layout, candidates)]
        chosen = next((layout for layout in named if _is_regular(layout, file)), next(iter(named + candidates), None))
    return chosen and _with_quoting(chosen, file)


def _could_be_header(layout: CsvLayout, candidates: Sequence[CsvLayout]) -> bool:
    above = {other.header_line for other in candidates if other.header_line < layout.header_line}
    below = [other for other in candidates if other.header_line > layout.header_line]
    if any(other.header_line == below[0].header_line and is_title(layout.header, other.header) for other in below):
        return False
    return len(above) <= TITLE_LINES or layout.header_line - 1 not in above


def _familiar_layout(file: InputFile, hints: Hints) -> CsvLayout | None:
    """The line with the most of the usual names, unless it stands below what may be rows: they may be labels."""
    candidates = list(_candidates(file.head_lines))
    best = max(candidates, key=lambda layout: hints.known(layout.header), default=None)
    if best is None or not hints.known(best.header):
        return None
    above = [layout for layout in candidates if layout.header_line < best.header_line]
    alike = [own for own in above if best.width == 1 or (own.separator == best.separator and own.width >= best.width)]
    follows_a_gap = bool(above) and above[-1].header_line < best.header_line - 1
    is_sure = hints.known(best.header) > 1
    if alike and not (is_sure and follows_a_gap) and (len(alike) > TITLE_LINES or not (is_sure or follows_a_gap)):
        return None
    return _with_quoting(best, file)


def _headless_layout(file: InputFile) -> CsvLayout | None:
    """From the first line alone, since nothing would tell a title from a row that is passed over."""
    found = list(_candidates(file.head_lines))
    first = [layout for layout in found if layout.header_line == found[0].header_line]
    layouts = [_with_quoting(CsvLayout(0, numbered(len(at.header)), at.separator, False), file) for at in first]
    if not layouts:
        return None
    # In a single column of prose, the commas come and go.
    whole = next((layout for layout in layouts if not _trial(layout, file)[1]), None)
    mostly = next((layout for layout in layouts if layout.separator == "\t" and _is_regular(layout, file)), None)
    return whole or mostly or _with_quoting(CsvLayout(0, numbered(1), NO_SEPARATOR, False), file)


def _candidates(lines: Sequence[str]) -> Iterator[CsvLayout]:
    number = 0
    while number < min(len(lines), LINES_ABOVE_HEADER + 1):
        row = _whole_row(lines[number : number + LINES_ABOVE_HEADER])
        number += len(row)
        if (text := "".join(row)).strip() and len(text) < 1 << 16:
            for separator in [separator for separator in SEPARATORS if separator in text] or [NO_SEPARATOR]:
                cells = csv.reader([*row[:-1], row[-1].rstrip("\n")], delimiter=separator, skipinitialspace=True)
                yield CsvLayout(number, next(cells), separator, padded=f"{separator} " in text)


def _whole_row(lines: Sequence[str]) -> Sequence[str]:
    """The first line, with those that a quoted cell runs on into."""
    if lines[0].count('"') % 2 and "\t" not in lines[0]:
        for count in range(2, len(lines) + 1):
            if QUOTED_ROW.fullmatch("".join(lines[:count]).removesuffix("\n")):
                return lines[:count]
    return lines[:1]


def _is_regular(layout: CsvLayout, file: InputFile) -> bool:
    good, bad = _trial(layout, file)
    return good > bad or not (bad or file.fits_in_head)


def _with_quoting(layout: CsvLayout, file: InputFile) -> CsvLayout:
    """Spreadsheets quote the cells of a TSV file. Most scripts do not, and then a quotation mark is text."""
    if layout.separator != "\t" and not (layout.separator == NO_SEPARATOR and file.suffix == ".tsv"):
        return layout
    literal = replace(layout, quoted=False)
    (quoted_good, quoted_bad), (literal_good, literal_bad) = _trial(layout, file), _trial(literal, file)
    if (quoted_good, quoted_bad) != (literal_good, literal_bad):
        return literal if literal_bad < quoted_bad else layout
    cells = (cell.strip() for line in file.head_lines for cell in line.split("\t"))
    return literal if any('"' in cell and not cell.startswith('"') for cell in cells) else layout


def _trial(layout: CsvLayout, file: InputFile) -> tuple[int, int]:
    """How many rows at the start of the file the layout reads, and how many it cannot."""
    faults = []
    for _, cells in layout.rows(enumerate(file.head_lines, 1)):
        if isinstance(cells, str) and "end of data" in cells and not file.fits_in_head:
            break  # the head ends inside a cell
        faults.append(isinstance(cells, str))
    return faults.count(False), faults.count(True)
