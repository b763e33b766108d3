"""JSON Lines, and JSON arrays of any size, as records. Reached through core.tables."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from multicourse.errors import InputError
from multicourse.io import text as textfiles
from multicourse.io.records import MissingKeyError, Record, find_columns
from multicourse.io.text import BadLineError, BadLineHandler, InputFile

STRING = r'"(?:[^"\\\n]|\\.)*+"'
JSON_START = re.compile(rf"\s*(?:\[\s*)?\{{\s*{STRING}\s*:|\s*\[\s*{STRING}\s*(?:,\s*\"|\]\s*$)")
ARRAY_START = re.compile(r'\s*\[\s*[][{"]')
OBJECT_LINE = re.compile(rf"\{{\s*{STRING}\s*:.*\}}\s*$")
NOT_BLANK = re.compile(r"\S")
LONGEST_LITERAL = 16  # an error this near the end of what was read may only be `false` or an escape cut in two


def looks_like_json(file: InputFile) -> bool:
    lines = [line for line in file.head_lines if line.strip()]
    return bool(JSON_START.match(file.head)) or 2 * sum(1 for line in lines if OBJECT_LINE.match(line)) > len(lines)


def json_records(file: InputFile, columns: Sequence[str], on_bad_line: BadLineHandler) -> Iterator[Record]:
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=_object)
    values = _line_values(file, decoder, on_bad_line) if _has_a_value_per_line(file) else _Scanner(file, decoder)
    for line, value in values:
        for item in _unwrapped(value, columns):
            try:
                record = Record(line, _picked(item, columns))
            except LookupError as error:
                on_bad_line(MissingKeyError(file.place(line), str(error)))
            except TypeError as error:
                on_bad_line(BadLineError(file.place(line), str(error)))
            else:
                yield record


class _ObjectWithRepeats(dict[str, Any]):
    """An object that names a key twice, where a plain dict would silently keep the last value."""

    names: list[str]


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        members = _ObjectWithRepeats(pairs)
        members.names = [name for name, _ in pairs]
    return members


def _picked(item: Any, columns: Sequence[str]) -> dict[str, Any]:
    if isinstance(item, str) and len(columns) == 1:
        return {columns[0]: item}
    if not isinstance(item, dict):
        raise TypeError(f"expected a JSON object, found {json.dumps(item)[:40]}")
    if type(item) is dict and all(name in item for name in columns):
        return {name: item[name] for name in columns} if columns else item
    names = getattr(item, "names", list(item))
    wanted = columns or names
    return {name: item[names[index]] for name, index in zip(wanted, find_columns(wanted, names), strict=True)}


def _unwrapped(value: Any, columns: Sequence[str]) -> list[Any]:
    """The records of {"data": [...]}, or else the value alone."""
    if isinstance(value, dict):
        lists = [member for member in value.values() if isinstance(member, list) and member]
        tables = [rows for rows in lists if isinstance(rows[0], dict) and _has(rows[0], columns)]
        if len(tables) == 1 and columns and not _has(value, columns):
            return tables[0]
    return [value]


def _has(item: dict[str, Any], columns: Sequence[str]) -> bool:
    try:
        find_columns(columns, list(item))
    except LookupError:
        return False
    return True


def _has_a_value_per_line(file: InputFile) -> bool:
    lines = [line.rstrip() for line in file.head_lines if line.strip()]
    if ARRAY_START.match(file.head) or (lines and lines[0].endswith("[")):
        return False
    return not lines or lines[0].endswith(("}", '"')) or all(line[0] == "{" for line in lines[1:3])


def _line_values(file: InputFile, decoder: json.JSONDecoder, on_bad_line: BadLineHandler) -> Iterator[tuple[int, Any]]:
    for number, line in file.lines(on_bad_line):
        if not line.isspace():
            try:
                value = decoder.decode(line)
            except (ValueError, RecursionError) as error:
                on_bad_line(BadLineError(file.place(number), _syntax_fault(error)))
            else:
                yield number, value


def _syntax_fault(error: Exception) -> str:
    reason = "nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", str(error)[:80])
    return f"not valid JSON ({reason.removesuffix(' starting at')})"


class _Scanner:
    """Yields the items of a file's arrays, and its other values, holding little more than one in memory."""

    def __init__(self, file: InputFile, decoder: json.JSONDecoder) -> None:
        self._file, self._decoder, self._fragments = file, decoder, file.fragments()
        self._text, self._position, self._line = "", 0, 1

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        while self._peek():
            if not self._take("["):
                yield self._value()
                continue
            while not self._take("]"):
                yield self._value()
                if not self._take(",") and self._peek() != "]":
                    raise self._error("not valid JSON (expected , or ])", self._position)

    def _peek(self) -> str:
        """Move to the next character that is not blank, and return it, or nothing at the end of the file."""
        while not (found := NOT_BLANK.search(self._text, self._position)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self._position += found
        return found

    def _value(self) -> tuple[int, Any]:
        self._peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(self._text) - LONGEST_LITERAL
                if not (unfinished and self._read_more()):
                    raise self._error(_syntax_fault(error), error.pos) from None
            except (ValueError, RecursionError) as error:
                raise self._error(_syntax_fault(error), self._position) from None
            else:
                line = self._line
                self._move_to(end)
                return line, value

    def _read_more(self) -> bool:
        """Double what is held, so that parsing a long value again and again stays linear."""
        parts, limit = [self._text[self._position :]], textfiles.MAX_RECORD_CHARACTERS
        held = size = len(parts[0])
        if held > limit:
            raise self._error(f"one JSON value is longer than {limit:,} characters", self._position)
        for _, fragment in self._fragments:
            parts.append(fragment)
            size += len(fragment)
            if size > min(2 * held + (1 << 16), limit):
                break
        if size > held:
            self._text, self._position = "".join(parts), 0
        return size > held

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _error(self, fault: str, position: int) -> InputError:
        line = self._line + self._text.count("\n", self._position, position)
        return InputError(f"{self._file.place(line)}: {fault}. Mend it, or save the file as JSON Lines.")
