"""The rows of a data set on the hub, or of a local folder in the hub's layout or from `save_to_disk`."""

from collections.abc import Iterator, Sequence
from typing import Any

from multicourse.errors import InputError, MulticourseError, first_line
from multicourse.io.hub import load_splits
from multicourse.io.records import Record, column_names
from multicourse.pretrain.corpus.sources import DataSet

ROWS_AT_ONCE = 128


def open_data_set(
    data_set: DataSet, columns: Sequence[str], *, streaming: bool
) -> tuple[str, int | None, Iterator[Record]]:
    """The split that was chosen, its number of rows if that is known, and the rows."""
    try:
        split, rows = _load(data_set, streaming)
    except InputError:
        raise
    except Exception as error:  # datasets raises many kinds, its own and those of its HTTP and Arrow libraries
        reason = first_line(error.__cause__ or error)
        if data_set.files:
            raise InputError(f"Cannot load the data set in {data_set.name}: {reason}") from error
        raise InputError(
            f"--corpus {data_set.name}: no such file or folder, and loading it from the hub failed: {reason}"
        ) from error
    return split, len(rows) if hasattr(rows, "__len__") else None, _records(data_set, rows, columns)


def _load(data_set: DataSet, streaming: bool) -> tuple[str, Any]:
    splits = load_splits(data_set.name, data_set.config, "--corpus", streaming=streaming, lone=data_set.split or "only")
    split = data_set.split or ("train" if len(splits) > 1 else str(next(iter(splits))))
    if split not in splits:
        raise InputError(
            f"{data_set.name} has no {split} split, only {', '.join(map(str, splits))}. "
            f"Choose one with --corpus {data_set.name}:{data_set.config or ''}:SPLIT."
        )
    return split, splits[split]


def _records(data_set: DataSet, rows: Any, columns: Sequence[str]) -> Iterator[Record]:
    if rows.column_names:  # a stream may not know them until its first row
        rows = rows.select_columns(list(column_names(columns, rows.column_names, data_set.name).values()))
    row = 0
    try:
        for batch in rows.iter(ROWS_AT_ONCE):
            names = column_names(columns, list(batch), data_set.name)
            for values in zip(*(batch[own] for own in names.values()), strict=True):
                row += 1
                yield Record(row, dict(zip(names, values, strict=True)))
    except InputError:
        raise
    except Exception as error:
        message = f"Cannot read {data_set.name} after row {row}: {first_line(error)}"
        # A broken connection is not bad input, and so the work done is kept.
        raise (InputError(message) if data_set.files else MulticourseError(f"{message} Run again.")) from error
