"""The one way to read CSV, TSV, JSON, JSON Lines, Parquet, Arrow and xlsx: as a stream of numbered records."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from io import FileIO
from pathlib import Path
from typing import Any, Literal

from multicourse.errors import InputError, first_line
from multicourse.io.delimited import csv_records, looks_like_csv
from multicourse.io.json_rows import json_records, looks_like_json
from multicourse.io.records import NO_HINTS, Hints, Record, column_names, typed_records
from multicourse.io.text import BadLineError, BadLineHandler, InputFile, is_unicode, open_input, refuse
from multicourse.io.workbooks import is_workbook, workbook_records

TableKind = Literal["CSV", "JSON", "Parquet", "Arrow", "xlsx"]

MAGIC: dict[bytes, TableKind] = {b"PAR1\x15": "Parquet", b"ARROW1\x00": "Arrow", b"\xff\xff\xff\xff": "Arrow"}
BINARY_SUFFIXES: dict[str, TableKind] = {".parquet": "Parquet", ".arrow": "Arrow", ".feather": "Arrow"}
TEXT_SUFFIXES: dict[str, TableKind] = {
    ".csv": "CSV",
    ".tsv": "CSV",
    ".json": "JSON",
    ".jsonl": "JSON",
    ".ndjson": "JSON",
}
ROWS_AT_ONCE = 128


def read_table(
    path: Path,
    columns: Sequence[str] = (),
    *,
    encoding: str | None = None,
    hints: Hints = NO_HINTS,
    on_bad_line: BadLineHandler = refuse,
) -> Iterator[Record]:
    """Stream the wanted columns, or all of them. Names match whatever their letter case."""
    with open_input(path, encoding) as file:
        yield from records(file, table_kind(file, columns) or "CSV", columns, on_bad_line, hints)


def table_kind(file: InputFile, columns: Sequence[str] = ()) -> TableKind | None:
    """What kind of table the file is, or None for other text."""
    for magic, kind in MAGIC.items():
        if file.head_bytes.startswith(magic):
            return kind
    if file.suffix in BINARY_SUFFIXES:
        return BINARY_SUFFIXES[file.suffix]
    if is_workbook(file):
        return "xlsx"
    if looks_like_json(file):
        return "JSON"
    return TEXT_SUFFIXES.get(file.suffix) or ("CSV" if looks_like_csv(file, columns) else None)


def records(
    file: InputFile,
    kind: TableKind,
    columns: Sequence[str] = (),
    on_bad_line: BadLineHandler = refuse,
    hints: Hints = NO_HINTS,
) -> Iterator[Record]:
    if kind in ("Parquet", "Arrow"):
        yield from _columnar_records(file, kind, columns)
        return
    if kind == "xlsx":
        yield from workbook_records(file, columns, hints)
        return
    found = (
        csv_records(file, columns, hints, on_bad_line) if kind == "CSV" else json_records(file, columns, on_bad_line)
    )
    for record in found:
        if all(map(_is_decoded, record.values.values())):
            yield record
        else:
            on_bad_line(BadLineError(file.place(record.line), file.encoding_fault()))


def _is_decoded(value: Any) -> bool:
    if isinstance(value, str):
        return is_unicode(value)
    return not isinstance(value, list) or all(is_unicode(item) for item in value if isinstance(item, str))


def _columnar_records(file: InputFile, kind: TableKind, columns: Sequence[str]) -> Iterator[Record]:
    import pyarrow

    row = 0
    try:
        with ExitStack() as stack:
            schema, batches = _open_columnar(file, kind, columns, stack)
            names = list(dict.fromkeys(column_names(columns, schema.names, file.path).values()))
            stored = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))  # if `datasets` wrote the file
            features = stored.get("info", {}).get("features") or {}
            for record in typed_records(_dicts(batches, names), columns, features, file.path):
                row = record.line
                yield record
    except (pyarrow.ArrowException, UnicodeDecodeError, json.JSONDecodeError) as error:
        raise InputError(f"Cannot read {file.path} as {kind}, after row {row}: {first_line(error)}") from error


def _open_columnar(file: InputFile, kind: TableKind, columns: Sequence[str], stack: ExitStack) -> tuple[Any, Any]:
    """The schema, and the batches of rows."""
    from pyarrow import ipc, parquet

    stream = file.stream()
    if file.head_bytes.startswith(b"\xff"):
        reader = ipc.open_stream(stream)
        return reader.schema, reader
    if not isinstance(getattr(stream, "raw", None), FileIO):  # it is compressed, and these are read from their end
        compressed, stream = stream, stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(compressed, stream)
    if kind == "Arrow":
        reader = ipc.open_file(stream)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    reader = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    names = column_names(columns, reader.schema_arrow.names, file.path)
    return reader.schema_arrow, reader.iter_batches(ROWS_AT_ONCE, columns=list(names.values()), use_threads=False)


def _dicts(batches: Iterable[Any], names: list[str]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        for start in range(0, batch.num_rows, ROWS_AT_ONCE):
            yield from batch.select(names).slice(start, ROWS_AT_ONCE).to_pylist()
