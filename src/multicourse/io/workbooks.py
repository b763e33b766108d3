"""Excel workbooks as records. Reached through core.tables."""

import datetime
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import chain, islice
from typing import Any

from multicourse.errors import InputError, did_you_mean, first_line
from multicourse.io.records import (
    LINES_ABOVE_HEADER,
    TITLE_LINES,
    Hints,
    Record,
    column_positions,
    folded,
    is_title,
    names_all,
    numbered,
)
from multicourse.io.text import InputFile

MAX_UNPACKED_BYTES = 4 << 30

Row = tuple[int, list[Any]]


def is_workbook(file: InputFile) -> bool:
    with suppress(zipfile.BadZipFile):
        if file.head_bytes.startswith(b"PK\x03\x04") and not file.is_compressed:
            with zipfile.ZipFile(file.path) as archive:
                return "xl/workbook.xml" in archive.namelist()
    return False


def workbook_records(file: InputFile, columns: Sequence[str], hints: Hints) -> Iterator[Record]:
    import openpyxl

    with zipfile.ZipFile(file.path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise InputError(f"{file.path} unpacks to more than 4 GB. Save it as CSV.")
    try:
        with ExitStack() as stack:
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions
                # Text that starts with = is often stored as a formula that has no value, so both views are read.
                values, formulas = (
                    openpyxl.load_workbook(stack.enter_context(file.path.open("rb")), read_only=True, data_only=only)
                    for only in (True, False)
                )
            sheet = _chosen_sheet(file, values, hints)
            yield from _records(file, _rows(values[sheet], formulas[sheet]), columns, hints)
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on the errors of zipfile and the XML parser, among others
        raise InputError(f"Cannot read {file.path} as a workbook: {first_line(error)}") from error


def _chosen_sheet(file: InputFile, book: Any, hints: Hints) -> str:
    titles = [sheet.title for sheet in book.worksheets]
    if hints.sheet:
        if named := [title for title in titles if folded(title) == folded(hints.sheet)]:
            return named[0]
        raise InputError(f"{file.path} has no --sheet {hints.sheet}.{did_you_mean(hints.sheet, titles)}")
    heads = {}
    for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
        with closing(_rows(sheet, sheet)) as rows:
            heads[sheet.title] = [_as_names(cells) for _, cells in islice(rows, LINES_ABOVE_HEADER)]
    filled = [title for title, head in heads.items() if head]
    likely = [title for title in filled if any(map(hints.known, heads[title]))] or filled
    if len(likely) > 1:
        raise InputError(f"{file.path} has the sheets {', '.join(likely)}. Choose one with --sheet, or save it alone.")
    return (likely or titles)[0]


def _rows(values: Any, formulas: Any) -> Any:
    """The numbered rows that are not empty."""
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # some programs state too small a size, which would hide rows
    for number, pair in enumerate(zip(values.iter_rows(), formulas.values, strict=True), 1):
        cells = [_value(cell, formula) for cell, formula in zip(*pair, strict=True)]
        if any(_as_names(cells)):
            yield number, cells


def _value(cell: Any, formula: Any) -> Any:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None and isinstance(formula, str) and cell.data_type != "str":  # "str": the formula gave ""
        value = formula
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return str(value).removesuffix(" 00:00:00")
    return unescape(value) if isinstance(value, str) else value


def _as_names(cells: list[Any]) -> list[str]:
    return ["" if cell is None else str(cell).strip() for cell in cells]


def _records(file: InputFile, rows: Iterator[Row], columns: Sequence[str], hints: Hints) -> Iterator[Record]:
    head = list(islice(rows, LINES_ABOVE_HEADER + 1))
    if not head:
        return
    if hints.has_header:
        index = _header_index([_as_names(cells) for _, cells in head], columns, hints)
        header, head = _as_names(head[index][1]), head[index + 1 :]
    else:
        header = numbered(max(len(cells) for _, cells in head))
    positions = column_positions(columns, header, hints, file.path)
    for number, cells in chain(head, rows):
        if len(header) == 1 or _as_names(cells) != header:
            yield Record(number, {name: cells[at] if at < len(cells) else None for name, at in positions.items()})


def _header_index(head: list[list[str]], columns: Sequence[str], hints: Hints) -> int:
    """The first row that names what is wanted, or has the usual names, or is wider than a title."""
    widths = [sum(map(bool, row)) for row in head]
    tests: tuple[Callable[[int], bool], ...] = (
        lambda at: bool(columns) and names_all(head[at], columns) and widths[at] >= min(max(widths), 2),
        lambda at: hints.known(head[at]) > 1,
        lambda at: widths[at] > 1 and not any(is_title(head[at], below) for below in head[at + 1 : at + 2]),
        lambda at: hints.known(head[at]) > 0 and at <= TITLE_LINES,
    )
    return next((at for test in tests for at in range(len(head)) if test(at)), 0)
