"""JSON Lines, and JSON arrays of any size, as records."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import ijson

from multicourse.errors import InputError, first_line
from multicourse.io.records import MissingKeyError, Record, folded, match_columns
from multicourse.io.text import MAX_RECORD_CHARACTERS, BadLineError, BadLineHandler, InputFile

STRING = r'"(?:[^"\\\n]|\\.)*+"'
JSON_START = re.compile(rf"\s*(?:\[\s*)?\{{\s*{STRING}\s*:|\s*\[\s*{STRING}\s*(?:,\s*\"|\]\s*$)")
ARRAY_START = re.compile(r'\s*\[\s*(?:[][{"\d-]|$)')
OBJECT_LINE = re.compile(rf"\{{\s*{STRING}\s*:.*\}}\s*$")
NAN_VALUE = re.compile(r'(?<=\w"):\s*NaN\b')  # Python writes it for a missing cell, but it is not JSON
ESCAPE, BRACKET = re.compile(r"\\.", re.DOTALL), re.compile(r"[][{}]")
MAX_DEPTH = 100
TOO_DEEP = f"nested too deeply, over {MAX_DEPTH} levels"


class Nesting:
    """Follows the depth of JSON text, ahead of the parser: ijson's memory grows with the square of the depth."""

    def __init__(self) -> None:
        self._depth, self._in_string, self._pending = 0, 0, ""

    def is_too_deep(self, fragment: str) -> bool:
        text = ESCAPE.sub("", self._pending + fragment) if self._pending or "\\" in fragment else fragment
        self._pending = "\\" * text.endswith("\\")
        parts = text.split('"')
        for bracket in BRACKET.findall("".join(parts[self._in_string :: 2])):
            self._depth += 1 if bracket in "[{" else -1
            if self._depth > MAX_DEPTH:
                return True
        self._in_string ^= (len(parts) - 1) % 2
        return False


def is_too_deep(text: str) -> bool:
    return text.count("[") + text.count("{") > MAX_DEPTH and Nesting().is_too_deep(text)


def looks_like_json(file: InputFile) -> bool:
    lines = [line for line in file.head_lines if line.strip()]
    return bool(JSON_START.match(file.head)) or 2 * sum(1 for line in lines if OBJECT_LINE.match(line)) > len(lines)


def json_records(file: InputFile, columns: Sequence[str], on_bad_line: BadLineHandler) -> Iterator[Record]:
    for line, value in _line_values(file, on_bad_line) if _has_a_value_per_line(file) else _streamed_values(file):
        for item in _unwrap(value, columns):
            try:
                record = Record(line, _pick_columns(item, columns))
            except LookupError as error:
                on_bad_line(MissingKeyError(file.place(line), str(error)))
            except TypeError as error:
                on_bad_line(BadLineError(file.place(line), str(error)))
            else:
                yield record


def _pick_columns(item: Any, columns: Sequence[str]) -> dict[str, Any]:
    if isinstance(item, str) and len(columns) == 1:
        return {columns[0]: item}
    if not isinstance(item, dict):
        raise TypeError(f"expected a JSON object, found {json.dumps(item)[:40]}")
    if all(name in item for name in columns):
        return {name: item[name] for name in columns} if columns else item
    return {name: item[key] for name, key in match_columns(columns, list(item)).items()}


def _unwrap(value: Any, columns: Sequence[str]) -> list[Any]:
    """The records of {"data": [...]}, or else the value alone."""

    def has_columns(item: Any) -> bool:
        return isinstance(item, dict) and set(map(folded, columns)) <= set(map(folded, item))

    if not (columns and isinstance(value, dict)):
        return [value]
    tables = [rows for rows in value.values() if isinstance(rows, list) and rows and has_columns(rows[0])]
    return tables[0] if len(tables) == 1 and not has_columns(value) else [value]


def _has_a_value_per_line(file: InputFile) -> bool:
    lines = [line.rstrip() for line in file.head_lines if line.strip()]
    if ARRAY_START.match(file.head) or (lines and lines[0].endswith("[")):
        return False
    return not lines or lines[0].endswith(("}", '"')) or all(line[0] == "{" for line in lines[1:3])


def _line_values(file: InputFile, on_bad_line: BadLineHandler) -> Iterator[tuple[int, Any]]:
    decoder = json.JSONDecoder(strict=False)
    for number, line in file.lines(on_bad_line):
        if line.isspace():
            continue
        try:
            if is_too_deep(line):
                raise ValueError(TOO_DEEP)
            value = decoder.decode(line)
        except ValueError as error:
            reason = getattr(error, "msg", str(error)).removesuffix(" starting at")
            on_bad_line(BadLineError(file.place(number), f"not valid JSON ({reason})"))
        else:
            yield number, value


def _streamed_values(file: InputFile) -> Iterator[tuple[int, Any]]:
    """The items of an array, or else the file's values, each with the line that it ends on."""
    values = ijson.sendable_list()
    prefix = "item" if file.head.lstrip().startswith("[") else ""
    parser = ijson.items_coro(values, prefix, use_float=True, multiple_values=True)
    line, pending, nesting = 1, 0, Nesting()
    try:
        for line, fragment in file.fragments():
            if nesting.is_too_deep(fragment):
                raise InputError(f"{file.place(line)}: not valid JSON ({TOO_DEEP}).")
            parser.send((NAN_VALUE.sub(": null", fragment) if "NaN" in fragment else fragment).encode())
            pending = 0 if values else pending + len(fragment)
            if pending > MAX_RECORD_CHARACTERS:
                raise InputError(
                    f"{file.place(line)}: one JSON value is longer than {MAX_RECORD_CHARACTERS:,} characters."
                )
            yield from ((line, value) for value in values)
            values.clear()
        parser.close()
    except UnicodeError:
        raise InputError(f"{file.place(line)}: {file.encoding_fault()}.") from None
    except ijson.JSONError as error:
        fault = f"not valid JSON ({first_line(error).rstrip('.')})"
        raise InputError(f"{file.place(line)}: {fault}. Mend it, or save the file as JSON Lines.") from None
