"""What every kind of table is read into, and how a wanted column is found in it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from multicourse.errors import InputError
from multicourse.io.text import BadLineError

NAMES_SHOWN = 12
LINES_ABOVE_HEADER = 30
TITLE_LINES = 3  # more lines than this, of the table's own shape, are rows
DATED = re.compile(r"\b(?:19|20)\d\d\b|\d[./-]\d+[./-]\d")
PLAIN_NAME = re.compile(r"[^\W\d][^\s.!]*(?: [^\s.!]+){0,3}|")


class Record(NamedTuple):
    line: int  # where the record starts in a text file, or its row in Parquet and Arrow, from 1
    values: dict[str, Any]  # under the names that were asked for


@dataclass(frozen=True)
class Hints:
    """What the caller knows of a table, which then need not be guessed."""

    usual_names: frozenset[str] = frozenset()  # folded. They tell the header from a title above it
    has_header: bool = True  # without one, the columns are named 1, 2, ...
    plain_tabs: bool = False  # in a tab-separated file, a quotation mark is always text
    last_column: str | None = None  # if the header ends with this, so does every row, however many cells it has
    sheet: str | None = None

    def known(self, cells: Iterable[str]) -> int:
        return len({folded(cell) for cell in cells} & self.usual_names)


NO_HINTS = Hints()


class MissingColumnError(InputError):
    """The table lacks a wanted column. Callers add the option that chooses another."""


class MissingKeyError(BadLineError, MissingColumnError):
    """One JSON record lacks a wanted key."""


def folded(name: str) -> str:
    """A column's name without the differences of case and spacing that people do not mean."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def numbered(width: int) -> list[str]:
    return [str(number) for number in range(1, width + 1)]


def is_title(cells: Sequence[str], below: Sequence[str]) -> bool:
    """Whether a line such as "Exported, 1 March 2024" stands above the real header."""
    if not all(PLAIN_NAME.fullmatch(cell.strip()) and not DATED.search(cell) for cell in below):
        return False
    width, width_below = (sum(1 for cell in row if cell.strip()) for row in (cells, below))
    return width_below > 1 and (width < width_below or any(map(DATED.search, cells)))


def column_positions(wanted: Sequence[str], header: Sequence[str], hints: Hints, origin: object) -> dict[str, int]:
    """Where each wanted column is, or every column. Given hints, those without a name of their own get one."""
    names = list(header)
    if hints.usual_names and not wanted:
        last = max((at for at, name in enumerate(header) if name.strip()), default=0)
        for at, name in enumerate(header[: last + 1]):
            if not name.strip() or (name in header[:at] and not hints.known([name])):
                names[at] = f"{name.strip() or 'unnamed'} ({at + 1})"
    found = column_names(wanted, [name for name in names if name.strip()], origin)
    return {name: names.index(own) for name, own in found.items()}


def names_all(header: Iterable[str], columns: Iterable[str]) -> bool:
    return {folded(name) for name in columns} <= {folded(name) for name in header}


def find_columns(wanted: Sequence[str], present: Sequence[str]) -> list[int]:
    """Where each wanted name is. An exact match beats a loose one. Raises LookupError with a phrase for users."""
    positions = []
    for name in wanted:
        matches = [index for index, other in enumerate(present) if other == name]
        matches = matches or [index for index, other in enumerate(present) if folded(other) == folded(name)]
        if not matches:
            raise LookupError(f'no "{name}" among {listing(present)}')
        if len(matches) > 1:
            raise LookupError(f'"{name}" appears {len(matches)} times among {listing(present)}')
        positions.append(matches[0])
    return positions


def column_names(wanted: Sequence[str], present: Sequence[str], origin: object) -> dict[str, str]:
    """Map each wanted name, or every name if none is wanted, to the table's own spelling of it."""
    wanted = wanted or present
    try:
        return {name: present[index] for name, index in zip(wanted, find_columns(wanted, present), strict=True)}
    except LookupError as error:
        raise MissingColumnError(f"{origin}: {error}.") from None


def listing(names: Iterable[str]) -> str:
    quoted = [f'"{name[:40]}"' for name in names]
    return f"the fields {', '.join(quoted[:NAMES_SHOWN]) or '(none)'}{', ...' if len(quoted) > NAMES_SHOWN else ''}"
