"""From a table's cells, as people and spreadsheets write them, to texts, labels, numbers and lists."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from multicourse.io.json_rows import is_too_deep
from multicourse.io.writers import unguarded

NUMBER = re.compile(r"[+-]?(?:\d[\d.,]*|[.,]\d+)(?:e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
WHOLE_WITH_ZEROS = re.compile(r"([+-]?\d+)[.,]0{1,2}")
THOUSANDS = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(?:\{mark}\d{{3}})+") for mark in ".,"}
GROUPING_SPACE = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
UNIT = re.compile(r"^[$\u20ac\u00a3\u00a5]\s?|\s?[%$\u20ac\u00a3\u00a5]$")
SPREADSHEET_ERRORS = {"#N/A", "#NV", "#NULL!", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#ERROR!"}
ARRAY_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++\.?\d*+|\.\.\.""")
NUMPY_ARRAY = re.compile(rf"\[\s*+(?:(?:{ARRAY_ITEM.pattern})(?:\s++|(?=\])))++\]")
NESTED_ARRAY = re.compile(r"array\((\[.*?\])(?:,\s*dtype=[\w'<]+)?\)", re.DOTALL)
INVISIBLE = dict.fromkeys(map(ord, "\u200b\ufeff\u2060"))


class CellError(ValueError):
    """What is wrong with a cell. The reader adds where it is."""


class AmbiguousCellError(CellError):
    """The cell is sound, and the user has to say what it means. Skipping its row would be no remedy."""


def is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def as_text(cell: Any) -> str:
    """Nothing is stripped, which would shift an answer's offset."""
    if isinstance(cell, list | dict | bytes):
        raise CellError(f"{repr(cell)[:40]} is not text")
    return cell if isinstance(cell, str) else "" if is_blank(cell) else str(cell)


def is_missing(cell: Any) -> bool:
    """Blank, or a spreadsheet's error in place of a value. "NA" and "None" may be labels."""
    return is_blank(cell) or (isinstance(cell, str) and cell.strip() in SPREADSHEET_ERRORS)


def exact_label(cell: Any) -> str | None:
    """As it is spelled, but for stray spaces."""
    if isinstance(cell, list | dict | bytes):
        raise CellError(f"{repr(cell)[:40]} is not one label")
    if is_missing(cell):
        return None
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return _tidied(str(cell))


@lru_cache(1024)  # a column has few labels, and is read several times
def _tidied(label: str) -> str | None:
    return " ".join(unicodedata.normalize("NFC", unguarded(label)).translate(INVISIBLE).split()) or None


def as_label(cell: Any) -> str | None:
    label = exact_label(cell)
    return label and without_zeros(label)


def without_zeros(label: str) -> str:
    """pandas writes 1 as 1.0 once a column has a gap."""
    whole = WHOLE_WITH_ZEROS.fullmatch(label)
    return whole[1] if whole else label


def label_key(label: str) -> str:
    """Equal for what may be spellings of one label, such as "Not entailment." and not_entailment."""
    plain = re.sub(r"(?<=[^\W\d]{2})\.$", "", unicodedata.normalize("NFKC", without_zeros(label)).casefold())
    return re.sub(r"(?<=[^\W\d])[ _-]+(?=[^\W\d])", "_", plain)


def as_list(cell: Any) -> list[Any] | None:
    """A list, also one that was written into a cell as JSON, by Python or by numpy. None for anything else."""
    if isinstance(cell, str) and cell.strip().startswith("[") and cell.strip().endswith("]"):
        cell = parsed(cell)
    return cell if isinstance(cell, list) else None


def parsed(text: str) -> Any:
    """The list or object that a cell spells, or else the text."""
    for parse in () if is_too_deep(text) else (json.loads, _literal):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text.strip())
    return text


def _literal(text: str) -> Any:
    """`Dataset.to_csv` prints numpy's arrays, which have no commas. Python would join their strings into one."""
    if NUMPY_ARRAY.fullmatch(text):
        items = [ast.literal_eval(item) for item in ARRAY_ITEM.findall(text)]
        if ... in items:
            raise ValueError("numpy left out the middle of a long array")
        return items
    return ast.literal_eval(NESTED_ARRAY.sub(r"\1", text) if "array(" in text else text)


def is_number(cell: Any) -> bool:
    if isinstance(cell, str):
        return any(_number(cell, mark) is not None for mark in ".,")
    return isinstance(cell, int | float) and not isinstance(cell, bool)


def are_quantities(labels: Collection[str]) -> bool:
    """All are numbers, and some have decimals."""
    return all(map(is_number, labels)) and not all(label.lstrip("+-").isdecimal() for label in labels)


def decimal_mark(cells: Iterable[Any], asked: str) -> str | None:
    """The one mark of a whole column, or None if only numbers like 1,234 could tell."""
    if asked != "auto":
        return "," if asked == "comma" else "."
    texts = {cell for cell in cells if isinstance(cell, str)}
    fits = {mark: sum(_number(text, mark) is not None for text in texts) for mark in ".,"}
    if fits["."] != fits[","]:
        return max(fits, key=fits.__getitem__)
    return None if any(map(_is_grouped, texts)) else "."


def as_number(cell: Any, mark: str | None) -> float | None:
    if is_missing(cell):
        return None
    if isinstance(cell, str) and mark is None and _is_grouped(cell):
        raise AmbiguousCellError(
            f"{cell} may have a decimal mark or a thousands mark. Pass --decimal point or --decimal comma"
        )
    number = _number(str(cell), (mark or ".") if isinstance(cell, str) else ".")
    if number is None:
        other = " with the decimal mark of the rest of its column" if is_number(cell) else ""
        raise CellError(f"{repr(cell)[:40]} is not a number{other}")
    return number


def _is_grouped(text: str) -> bool:
    return any(pattern.fullmatch(_bare(text)) for pattern in THOUSANDS.values())


def _bare(text: str) -> str:
    return GROUPING_SPACE.sub("", UNIT.sub("", text.strip().removeprefix("'"))).replace("\u2212", "-")


def _number(text: str, mark: str) -> float | None:
    text = _bare(text)
    if not NUMBER.fullmatch(text):
        return None
    grouping = "," if mark == "." else "."
    whole, _, rest = text.partition(mark)
    if grouping in rest or (grouping in whole and not THOUSANDS[grouping].fullmatch(whole)):
        return None
    with suppress(ValueError):
        number = float(text.replace(grouping, "").replace(mark, "."))
        return number if math.isfinite(number) else None
    return None
