"""Excel workbooks as records."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import chain, islice
from typing import Any

from multicourse.errors import InputError, did_you_mean, first_line
from multicourse.io.header import ROWS_ABOVE_HEADER, ROWS_SAMPLED, SampledRow, find_header, with_usual_names
from multicourse.io.records import Hints, Record, folded
from multicourse.io.text import InputFile
from multicourse.io.writers import FormattedCell, formatted_number

MAX_UNPACKED_BYTES = 4 << 30
ZERO_PADDED = re.compile(r"0{2,}")  # the number format of a postcode or an article number

SheetRow = tuple[int, list[Any]]


def is_workbook(file: InputFile) -> bool:
    with suppress(zipfile.BadZipFile):
        if file.head_bytes.startswith(b"PK\x03\x04"):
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
            sheet = _chosen_sheet(file, values, with_usual_names(columns, hints))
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
            heads[sheet.title] = [_as_texts(cells) for _, cells in islice(rows, ROWS_ABOVE_HEADER)]
    filled = [title for title, head in heads.items() if head]
    likely = [title for title in filled if any(map(hints.known, heads[title]))] or filled
    if len(likely) > 1:
        raise InputError(f"{file.path} has the sheets {', '.join(likely)}. Choose one with --sheet, or save it alone.")
    return (likely or titles)[0]


def _records(file: InputFile, rows: Iterator[SheetRow], columns: Sequence[str], hints: Hints) -> Iterator[Record]:
    head = list(islice(rows, ROWS_SAMPLED))
    if not head:
        return
    width = max(len(cells) for _, cells in head)

    def padded(cells: list[Any]) -> list[Any]:
        return cells + [None] * (width - len(cells))

    sample = [SampledRow(number, number, _as_texts(padded(cells))) for number, cells in head]
    header = find_header(sample, with_usual_names(columns, hints), file.path)
    positions = header.positions(columns, hints, file.path)
    for number, cells in chain(head, rows):
        cells = padded(cells)
        repeats_header = header.last_line and len(positions) > 1 and _as_texts(cells) == header.names
        if number > header.last_line and not repeats_header:
            yield Record(number, {name: cells[position] for name, position in positions.items()})


def _rows(values: Any, formulas: Any) -> Generator[SheetRow, None, None]:
    """The numbered rows that are not empty, each up to its last value."""
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # some programs state too small a size, which would hide rows
    for number, pair in enumerate(zip(values.iter_rows(), formulas.values, strict=True), 1):
        cells = [_value(cell, formula) for cell, formula in zip(*pair, strict=True)]
        if filled := [index for index, text in enumerate(_as_texts(cells)) if text]:
            yield number, cells[: filled[-1] + 1]


def _value(cell: Any, formula: Any) -> Any:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None and isinstance(formula, str) and cell.data_type != "str":  # "str": the formula gave ""
        value = formula
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return FormattedCell.showing(str(value).removesuffix(" 00:00:00"), value, cell.number_format)
    if isinstance(value, int) and ZERO_PADDED.fullmatch(cell.number_format):
        return FormattedCell.showing(str(value).zfill(len(cell.number_format)), value, cell.number_format)
    if type(value) in (int, float) and cell.number_format != "General":
        return formatted_number(value, cell.number_format)
    return unescape(value) if isinstance(value, str) else value


def _as_texts(cells: Iterable[Any]) -> list[str]:
    return ["" if cell is None else str(cell).strip() for cell in cells]
