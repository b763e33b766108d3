"""Writing rows as they come, in the format that the file's name asks for. Users' text stays text."""

import csv
import datetime
import json
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any, Self
from zipfile import ZIP_DEFLATED, ZipFile

from multicourse.errors import InputError
from multicourse.io.atomic import naming_write_errors, new_file, require_free

Rows = Sequence[Mapping[str, Any]]
Write = Callable[[Rows], None]
Columns = Mapping[str, set[type]]  # for each, the types of its values

CSV_ENCODING = "utf-8-sig"  # without a byte-order mark, Excel garbles accents
# Apostrophes that were there already get one more, so that reading can always take one away.
FORMULA_START = re.compile(r"'*(?:\s*[=+\-@]|[\t\r])")
PLAIN_NUMBER = re.compile(r"[+-]?\d+(?:[.,]\d+)*(?:[eE][+-]?\d+)?")
NOT_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
SHEET_ROWS, CELL_CHARACTERS = 1_048_575, 32_767


class FormattedCell(str):
    """A workbook's date or zero-padded number. It reads as text, and goes back into a workbook as it was."""

    value: Any
    number_format: str

    @classmethod
    def showing(cls, text: str, value: Any, number_format: str) -> Self:
        cell = cls(text)
        cell.value, cell.number_format = value, number_format
        return cell


class Vector(list[float]):
    """Parquet holds it as numbers, and other formats as a JSON list."""


class FormattedFloat(float):
    """A workbook's percentage, price or the like. It reads as the number, and goes back with its format."""

    number_format: str


class FormattedInt(int):
    number_format: str


def formatted_number(value: float, number_format: str) -> FormattedInt | FormattedFloat:
    number = FormattedInt(value) if isinstance(value, int) else FormattedFloat(value)
    number.number_format = number_format
    return number


def plain_type(value: Any) -> type:
    return int if isinstance(value, FormattedInt) else float if isinstance(value, FormattedFloat) else type(value)


def require_writable(path: Path, rows: int = 0, longest_cell: int = 0) -> None:
    suffix = path.suffix.lower()
    if suffix not in WRITERS:
        raise InputError(f"--out {path} should end in one of {', '.join(WRITERS)}.")
    if suffix == ".xlsx" and (rows > SHEET_ROWS or longest_cell > CELL_CHARACTERS):
        raise InputError(
            f"A sheet holds {SHEET_ROWS:,} rows and {CELL_CHARACTERS:,} characters a cell, which is too little for "
            f"--out {path}. Choose .csv or .jsonl."
        )


def require_new_table(path: Path, overwrite: bool, inputs: Iterable[str | Path]) -> None:
    """Check an --out table before any long work."""
    require_writable(path)
    require_free(path, overwrite, inputs)


@contextmanager
def table_writer(path: Path, columns: Columns) -> Iterator[Write]:
    """Yield `write(rows)`. The file appears when the block ends without an error."""
    with naming_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with new_file(path) as partial_file, WRITERS[path.suffix.lower()](partial_file, columns) as write:
            yield write


def guarded(text: str) -> str:
    """A spreadsheet would run a CSV cell that looks like a formula. A leading apostrophe keeps it text."""
    return f"'{text}" if FORMULA_START.match(text) and not PLAIN_NUMBER.fullmatch(text) else text


def unguarded(text: str) -> str:
    """The inverse of `guarded`."""
    return text[1:] if text.startswith("'") and guarded(text[1:]) == text else text


def cell_text(value: Any) -> str:
    return "" if value is None else _as_json(value) if isinstance(value, list | tuple | dict) else str(value)


def _as_json(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    if "NaN" in text or "Infinity" in text:  # Parquet has them, and JSON does not
        text = json.dumps(json.loads(text, parse_constant=lambda _: None), ensure_ascii=False)
    return text


@contextmanager
def _delimited(path: Path, columns: Columns, separator: str) -> Iterator[Write]:
    with path.open("w", encoding=CSV_ENCODING, errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(map(guarded, columns))
        yield lambda rows: writer.writerows([guarded(cell_text(row.get(name))) for name in columns] for row in rows)


@contextmanager
def _json_lines(path: Path, _: Columns) -> Iterator[Write]:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        yield lambda rows: file.writelines(_as_json(row) + "\n" for row in rows)


@contextmanager
def _json_array(path: Path, _: Columns) -> Iterator[Write]:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.write("[")
        separators = chain([""], repeat(","))
        yield lambda rows: file.writelines(f"{next(separators)}\n{_as_json(row)}" for row in rows)
        file.write("\n]\n")


@contextmanager
def _parquet(path: Path, columns: Columns) -> Iterator[Write]:
    import pyarrow
    from pyarrow import parquet

    plain: list[tuple[set[type], Any]] = [
        ({bool}, pyarrow.bool_()),
        ({int}, pyarrow.int64()),
        ({int, float}, pyarrow.float64()),
        ({datetime.date}, pyarrow.date32()),
        ({Vector}, pyarrow.list_(pyarrow.float32())),
    ]
    kept = {
        name: next((arrow for kinds, arrow in plain if types and types <= kinds), None)
        for name, types in columns.items()
    }
    schema = pyarrow.schema({name: arrow or pyarrow.string() for name, arrow in kept.items()})

    def cell(name: str, value: Any) -> Any:
        return value if value is None or kept[name] else cell_text(value)

    with parquet.ParquetWriter(path, schema) as writer:
        yield lambda rows: writer.write_table(
            pyarrow.table({name: [cell(name, row.get(name)) for row in rows] for name in columns}, schema)
        )


@contextmanager
def _workbook(path: Path, columns: Columns) -> Iterator[Write]:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.writer.excel import ExcelWriter

    book = Workbook(write_only=True)
    sheet = book.create_sheet("predictions")

    def cell(value: Any) -> Any:
        if isinstance(value, FormattedCell | FormattedInt | FormattedFloat):
            formatted = WriteOnlyCell(sheet, value.value if isinstance(value, str) else plain_type(value)(value))
            formatted.number_format = value.number_format
            return formatted
        if value is None or (isinstance(value, int | float) and abs(value) < 1e15):  # Excel rounds longer numbers
            return value
        if isinstance(value, datetime.date) and not getattr(value, "tzinfo", None):
            return value
        text = WriteOnlyCell(sheet, NOT_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", cell_text(value)))
        text.data_type = "s"
        return text

    def write(rows: Rows) -> None:
        for row in rows:
            sheet.append([cell(row.get(name)) for name in columns])

    # The first row makes a temporary file for all rows. In our scratch folder, a killed job's is removed later.
    usual_place, tempfile.tempdir = tempfile.tempdir, str(path.parent)
    try:
        write([{name: name for name in columns}])
    finally:
        tempfile.tempdir = usual_place
    try:
        yield write
        sheet.close()
        with ZipFile(path, "w", ZIP_DEFLATED) as archive:
            ExcelWriter(book, archive).write_data()
    except BaseException:
        with suppress(Exception):  # or it would fail again as it is collected, with a traceback
            sheet.close()
        raise


WRITERS: dict[str, Callable[[Path, Columns], AbstractContextManager[Write]]] = {
    ".csv": partial(_delimited, separator=","),
    ".tsv": partial(_delimited, separator="\t"),
    ".jsonl": _json_lines,
    ".json": _json_array,
    ".parquet": _parquet,
    ".xlsx": _workbook,
}
