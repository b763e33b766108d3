"""What every kind of table is read into, and how a wanted column is found in it."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from multicourse.errors import InputError
from multicourse.io.text import BadLineError

NAMES_SHOWN = 12
TITLE_LINES = 3  # more lines than this, of the table's own shape, are rows


class Record(NamedTuple):
    line: int  # its line in a text file or a sheet, or its row in Parquet and Arrow, from 1
    values: dict[str, Any]  # under the names that were asked for


@dataclass(frozen=True)
class Hints:
    """What the caller knows of a table, which then need not be guessed."""

    usual_names: frozenset[str] = frozenset()  # folded. They tell the header from a title and from a row
    has_header: bool | None = True  # None lets the file decide. Without a header, the columns are named 1, 2, ...
    by_number: bool = False  # the user chose columns by number, so a first line without a usual name is a row
    plain_tabs: bool = False  # in a tab-separated file, a quotation mark is always text
    last_column: str | None = None  # if the header ends with this, so does every row, however many cells it has
    sheet: str | None = None

    def known(self, cells: Iterable[str]) -> int:
        """How many of the usual names are among the cells."""
        return len({folded(cell) for cell in cells} & self.usual_names)


NO_HINTS = Hints()


class UnclearHeaderError(InputError):
    """A table's first line could be its header or its first row."""


class MissingColumnError(InputError):
    """The table lacks a wanted column. Callers add the option that chooses another."""


class MissingKeyError(BadLineError, MissingColumnError):
    """One JSON record lacks a wanted key."""


def folded(name: str) -> str:
    """A column's name without the differences of case and spacing that people do not mean."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def numbered(width: int) -> list[str]:
    return [str(number) for number in range(1, width + 1)]


def match_columns(wanted: Sequence[str], present: Sequence[str]) -> dict[str, str]:
    """Map each wanted name, or every name if none is wanted, to the table's spelling of it.

    An exact match beats a loose one. Raises LookupError with a phrase for users.
    """
    spellings = {}
    for name in wanted or present:
        matches = [other for other in present if other == name]
        matches = matches or [other for other in present if folded(other) == folded(name)]
        if not matches:
            raise LookupError(f'no "{name}" among {listing(present)}')
        if len(matches) > 1:
            raise LookupError(f'"{name}" appears {len(matches)} times among {listing(present)}')
        spellings[name] = matches[0]
    return spellings


def column_names(wanted: Sequence[str], present: Sequence[str], origin: object) -> dict[str, str]:
    try:
        return match_columns(wanted, present)
    except LookupError as error:
        raise MissingColumnError(f"{origin}: {error}.") from None


def listing(names: Iterable[str]) -> str:
    quoted = [f'"{name[:40]}"' for name in names]
    return f"the fields {', '.join(quoted[:NAMES_SHOWN]) or '(none)'}{', ...' if len(quoted) > NAMES_SHOWN else ''}"


def typed_records(
    rows: Iterable[dict[str, Any]], columns: Sequence[str], features: Mapping[str, Any], origin: object, first: int = 1
) -> Iterator[Record]:
    """Rows of a data set, Parquet or Arrow, with class numbers spelled out. `features` are as `datasets` saves them."""
    classes = {column: feature for column, feature in features.items() if "'ClassLabel'" in repr(feature)}
    names: dict[str, str] = {}
    for number, row in enumerate(rows, first):
        names = names or column_names(columns, list(row), origin)
        row |= {column: _class_names(row[column], classes[column]) for column in classes if column in row}
        yield Record(number, {name: row[spelling] for name, spelling in names.items()})


def _class_names(value: Any, feature: Any) -> Any:
    """A negative number, which hides a test label, becomes None."""
    if isinstance(value, list):
        item_feature = feature[0] if isinstance(feature, list) else feature.get("feature", {})
        return [_class_names(item, item_feature) for item in value]
    names = feature.get("names") if isinstance(feature, Mapping) and feature.get("_type") == "ClassLabel" else None
    if names and isinstance(value, int) and value < len(names):
        return names[value] if value >= 0 else None
    return value
