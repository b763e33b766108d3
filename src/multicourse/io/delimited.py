"""CSV and TSV as records, with the separator and the quoting worked out, and a bad row named by its line."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from multicourse.io.header import (
    ROWS_ABOVE_HEADER,
    ROWS_SAMPLED,
    SampledRow,
    find_header,
    likeliest_header,
    usual_names_in,
    with_usual_names,
)
from multicourse.io.records import Hints, Record
from multicourse.io.text import MAX_RECORD_CHARACTERS, BadLineError, BadLineHandler, InputFile, is_unicode
from multicourse.io.writers import CSV_ENCODING, unguarded

SEPARATORS = "\t;,|"  # of two that fit equally well, the first is the rarer in text
NO_SEPARATOR = "\ud800"  # for a table of one column: decoded text never holds it
UNFINISHED_CELL = "a quoted cell is not closed before the end of the file"
STRAY_QUOTE = "a quoted cell is not closed properly"
MARKUP_SUFFIXES = (".md", ".rst", ".tex", ".html")
CELL_BOUNDARY = re.compile(r'[\t;,|"]')
SENTENCE = re.compile(r"^(?:\S+ ){5}|[.!?]$")
IDENTIFIER = re.compile(r"[^\W\d][\w.-]{0,30}|")


class Dialect(NamedTuple):
    separator: str
    quoted: bool = True
    padded: bool = False  # a space follows each separator


class Sample(NamedTuple):
    """The start of a file, as one dialect reads it."""

    dialect: Dialect
    rows: list[SampledRow]
    header: SampledRow  # the likeliest, or the first row if there is none
    known: int  # the usual names in it
    good: int  # the rows below it that are as wide
    bad: int


def csv_records(file: InputFile, columns: Sequence[str], hints: Hints, on_bad_line: BadLineHandler) -> Iterator[Record]:
    if not file.head.strip():
        return
    expected = with_usual_names(columns, hints)
    sample = _best_sample(file, expected)
    if not is_unicode("".join(sample.header.cells)):
        raise BadLineError(file.place(sample.header.line), file.encoding_fault())
    header = find_header(sample.rows, expected, file.path)
    may_be_ours = file.encoding == CSV_ENCODING and sample.dialect.quoted
    names = header.names
    if may_be_ours:
        header = header._replace(names=list(map(unguarded, names)))
    positions = header.positions(columns, hints, file.path)
    lines = (line for line in file.lines(on_bad_line) if line[0] > header.last_line)
    for line, _, cells in _parse(lines, sample.dialect):
        if isinstance(cells, str):
            on_bad_line(BadLineError(file.place(line), cells))
            continue
        if len(names) > 1 and header.last_line and cells[0].strip() == names[0] and _stripped(cells) == names:
            continue  # files that were joined repeat their header
        if names[-1] == hints.last_column and len(cells) != len(names):
            padded = cells[:-1] + [""] * len(names)
            cells = [*padded[: len(names) - 1], cells[-1]]
        if not _fits(cells, names):
            first = "the header" if header.last_line else "the first row"
            hint = " (a cell that holds the separator needs quotes)" if len(cells) > len(names) else ""
            fault = f"{first} has {len(names)} cells and this row {len(cells)}{hint}"
            on_bad_line(BadLineError(file.place(line), fault))
            continue
        values = {name: cells[position] for name, position in positions.items()}
        yield Record(line, {name: unguarded(cell) for name, cell in values.items()} if may_be_ours else values)


def looks_like_csv(file: InputFile, columns: Sequence[str]) -> bool:
    """Whether a file without a telling extension has a header, and rows of its width below."""
    hints = with_usual_names(columns, Hints())
    top = [CELL_BOUNDARY.split(line.strip()) for line in file.head_lines[: ROWS_ABOVE_HEADER + 1]]
    starts_with_names = bool(top) and len(top[0]) > 1 and all(map(IDENTIFIER.fullmatch, top[0]))
    if file.suffix in MARKUP_SUFFIXES or not (starts_with_names or any(map(hints.known, top))):
        return False
    dialect, _, header, known, good, bad = _best_sample(file, hints)
    if any(map(SENTENCE.search, header.cells)) or not (good > bad or not (bad or file.fits_in_head)):
        return False
    is_named = known == len(hints.usual_names)
    if len(header.cells) == 1:
        return is_named and file.suffix != ".txt" and header.line == 1
    # A table that lacks the wanted columns is an error, and not prose.
    is_plain = header.line == 1 and not dialect.padded and all(map(IDENTIFIER.fullmatch, header.cells))
    return is_named or (is_plain and file.suffix != ".txt")


def _best_sample(file: InputFile, hints: Hints) -> Sample:
    """Try each separator. The right one shows the usual names, or else gives rows of one width."""
    lines = list(enumerate(file.head_lines or [file.head], 1))
    if "\ufffd" in file.head:  # keep undecodable bytes as such, to report them
        lines = list(islice(file.fragments(), len(lines)))

    def fit(sample: Sample) -> tuple[int, bool, bool, float]:
        is_split = len(sample.header.cells) > 1
        # In a single column of prose the commas come and go, but tabs are always meant.
        tolerated = sample.good if sample.dialect.separator == "\t" or _is_names(sample.header) else 0
        is_table = is_split and sample.bad <= max(tolerated, sample.good / 10)
        return sample.known, is_table, is_table or sample.dialect.separator == NO_SEPARATOR, sample.good - sample.bad

    def read_with(separator: str) -> Sample:
        quoted = _sample(lines, Dialect(separator), hints)
        if separator != "\t" and not (separator == NO_SEPARATOR and file.suffix == ".tsv"):
            return quoted
        literal = _sample(lines, Dialect(separator, quoted=False), hints)
        return literal if hints.plain_tabs or _quotes_are_text(quoted, literal) else quoted

    best = max(map(read_with, [*(mark for mark in SEPARATORS if mark in file.head), NO_SEPARATOR]), key=fit)
    separator = best.dialect.separator
    if separator != "\t" and f"{separator} " in lines[best.header.line - 1][1] and _is_names(best.header):
        return _sample(lines, Dialect(separator, padded=True), hints)
    return best


def _sample(lines: Sequence[tuple[int, str]], dialect: Dialect, hints: Hints) -> Sample:
    # Whether a TSV file is quoted shows only in its few rows with quotation marks, so all of the head is read.
    parsed = list(islice(_parse(lines, dialect), None if dialect.separator == "\t" else ROWS_SAMPLED))
    rows = [SampledRow(first, last, _stripped(cells)) for first, last, cells in parsed if isinstance(cells, list)]
    rows = rows or [SampledRow(1, 1, [""])]
    index = 0 if hints.has_header is False else likeliest_header(rows, hints)
    header, known = rows[index], 0 if hints.has_header is False else usual_names_in(rows, index, hints)
    below = [cells for first, _, cells in parsed if first > header.line]
    # The sample may stop inside a quoted cell, whose lines would then be taken for rows.
    if UNFINISHED_CELL in below and sum(len(line) for _, line in lines) > 1 << 15:
        below = below[: below.index(UNFINISHED_CELL)]
    good = sum(isinstance(cells, list) and _fits(cells, header.cells) for cells in below)
    return Sample(dialect, rows, header, known, good, len(below) - good)


def _quotes_are_text(quoted: Sample, literal: Sample) -> bool:
    """Spreadsheets quote the cells of a TSV file. Most scripts do not."""
    if (quoted.good, quoted.bad) != (literal.good, literal.bad):
        return literal.bad < quoted.bad
    return any('"' in cell and not cell.startswith('"') for row in literal.rows for cell in row.cells)


def _parse(lines: Iterable[tuple[int, str]], dialect: Dialect) -> Iterator[tuple[int, int, list[str] | str]]:
    """Each row that is not empty: its first and last line, and its cells or what is wrong with it.

    The lines that a stray quotation mark took in are parsed again, so that it costs only its own row.
    """
    source = iter(lines)
    taken: list[tuple[int, str]] = []
    again: deque[tuple[int, str]] = deque()

    def next_line() -> str | None:
        if line := again.popleft() if again else next(source, None):
            taken.append(line)
        return line[1] if line else None

    def new_reader() -> Iterator[list[str]]:
        quote = '"' if dialect.quoted else None
        options = {"delimiter": dialect.separator, "quotechar": quote, "skipinitialspace": dialect.padded}
        return csv.reader(iter(next_line, None), strict=True, **options)  # type: ignore[arg-type]

    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    reader = new_reader()
    while True:
        taken.clear()
        try:
            if (cells := next(reader, None)) is None:
                return
            # Prose has commas, but a cell whose every line has a row's worth of tabs is really several rows.
            if len(taken) > 1 and dialect.separator == "\t" and _are_rows(taken, len(cells)):
                raise csv.Error("it takes in other rows")
        except csv.Error as error:
            again.extendleft(reversed(taken[1:]))
            reader = new_reader()
            yield taken[0][0], taken[0][0], UNFINISHED_CELL if "end of data" in str(error) else STRAY_QUOTE
        else:
            if any(map(str.strip, cells)):
                yield taken[0][0], taken[-1][0], cells


def _are_rows(lines: Sequence[tuple[int, str]], width: int) -> bool:
    return width > 1 and all(line.count("\t") == width - 1 for _, line in lines)


def _fits(cells: Sequence[str], names: Sequence[str]) -> bool:
    """Whether a row is as wide as the header, but for empty cells at the end of either."""
    return not any(map(str.strip, cells[len(names) :])) and not any(names[len(cells) :])


def _is_names(row: SampledRow) -> bool:
    return all(len(cell.split()) <= 3 and not SENTENCE.search(cell) for cell in row.cells)


def _stripped(cells: Iterable[str]) -> list[str]:
    return [cell.strip() for cell in cells]
