"""From a table's rows to examples. A row is read, or else it is named in an error or a warning."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any

from multicourse.errors import InputError
from multicourse.finetune.data.columns import Columns
from multicourse.finetune.data.names import named
from multicourse.finetune.data.squad import as_answers
from multicourse.finetune.data.table import Table
from multicourse.finetune.task.examples import Example
from multicourse.io.cells import CellError, as_label, as_list, as_number, as_text, decimal_mark, is_blank
from multicourse.io.records import Record
from multicourse.io.text import BadLineError, BadLineHandler, is_unicode, refuse

RELEVANCE = dict.fromkeys(("true", "yes", "relevant"), True) | dict.fromkeys(("false", "no", "irrelevant"), False)
WORD = re.compile(r"[\u3400-\u9fff]|[^\s\u3400-\u9fff]+")  # each Chinese character stands alone


class ExampleReader:
    """Reads the rows of one table, for one kind of task."""

    def __init__(self, table: Table, columns: Columns, kind: str, mark: str | None = ".") -> None:
        self._source, self._columns, self._kind, self._mark = table.name, columns, kind, mark

    def unlabelled(self, record: Record) -> Example:
        with self._naming(record):
            return Example(**self._inputs(record))

    def labelled(self, record: Record) -> Example:
        with self._naming(record):
            inputs = self._inputs(record)
            return Example(**inputs, target=self._target(record.values, inputs))

    @contextmanager
    def _naming(self, record: Record) -> Iterator[None]:
        try:
            yield
        except CellError as error:
            place = Example((), None, self._source, record.line, str(cell(record.values, self._columns.id))).place
            raise BadLineError(place, str(error)) from None

    def _inputs(self, record: Record) -> dict[str, Any]:
        values = record.values
        if absent := [name for name in self._columns.text if name not in values and not named(list(values), name)]:
            raise CellError(f'has no "{absent[0]}"')
        cells = [cell(values, name) for name in self._columns.text]
        words: tuple[tuple[int, int], ...] = ()
        if self._kind == "tagging":
            text, words = _words(cells[0], is_raw=self._columns.label is None)
            cells = [text]
        texts = tuple(map(as_text, cells))
        if not all(map(is_unicode, texts)):
            raise CellError("holds text that is not valid Unicode")
        identifier = cell(values, self._columns.id)
        identifier = None if is_blank(identifier) else str(identifier).strip()
        return {"texts": texts, "source": self._source, "line": record.line, "id": identifier, "words": words}

    def _target(self, values: Mapping[str, Any], inputs: Mapping[str, Any]) -> Any:
        given = cell(values, self._columns.label)
        if self._kind == "qa":
            return as_answers(given, cell(values, self._columns.answer_start), inputs["texts"][1])
        if is_blank(given):
            return None
        if self._kind == "tagging":
            return as_tags(given, len(inputs["words"]))
        if self._kind == "regression":
            return as_number(given, self._mark)
        if self._kind == "ranking":
            word = (as_label(given) or "").lower()
            return RELEVANCE[word] if word in RELEVANCE else (as_number(given, self._mark) or 0) > 0
        return as_label(given)


def cell(values: Mapping[str, Any], column: str | None) -> Any:
    """JSON records need not all spell a key alike."""
    if column is None or column in values:
        return values[column] if column else None
    return values.get(named(list(values), column) or column)


def wanted_cells(table: Table, columns: Columns, on_bad_line: BadLineHandler) -> list[Record]:
    """The whole table, without the columns that are not used."""
    kept = {name.casefold() for name in (*columns.text, columns.label, columns.id, columns.answer_start) if name}
    return [
        Record(line, {name: value for name, value in values.items() if name.casefold() in kept})
        for line, values in table.read(on_bad_line)
    ]


def labelled_examples(
    table: Table,
    columns: Columns,
    records: Sequence[Record],
    kind: str,
    decimal: str,
    on_bad_line: BadLineHandler = refuse,
) -> list[Example]:
    numeric = kind in ("regression", "ranking")
    mark = decimal_mark((cell(record.values, columns.label) for record in records), decimal) if numeric else None
    reader, examples = ExampleReader(table, columns, kind, mark), []
    for record in records:
        try:
            examples.append(reader.labelled(record))
        except BadLineError as error:
            on_bad_line(error)
    return examples


def as_tags(given: Any, words: int) -> tuple[str, ...]:
    listed = as_list(given)
    tags = [as_label(tag) for tag in (as_text(given).split() if listed is None else listed)]
    if len(tags) != words or None in tags:
        raise CellError(f"has {words} words and {sum(tag is not None for tag in tags)} tags")
    return tuple(map(str, tags))


def _words(given: Any, *, is_raw: bool) -> tuple[str, tuple[tuple[int, int], ...]]:
    """The text and its words' spans. Text that comes without tags has its punctuation split off."""
    if (listed := as_list(given)) is not None:
        words = list(map(as_text, listed))
        starts = accumulate((len(word) + 1 for word in words), initial=0)
        return " ".join(words), tuple((start, start + len(word)) for start, word in zip(starts, words, strict=False))
    text = as_text(given)
    if not is_raw:
        return text, tuple(match.span() for match in re.finditer(r"\S+", text))
    spans: list[tuple[int, int]] = []
    for match in WORD.finditer(text):
        inner = [at for at in range(*match.span()) if not unicodedata.category(text[at]).startswith("P")]
        first, last = (inner[0], inner[-1] + 1) if inner else match.span()
        edges = [*range(match.start(), first + 1), *range(last, match.end() + 1)]
        spans += pairwise(edges)
    return text, tuple(spans)


@contextmanager
def offering_to_skip() -> Iterator[None]:
    try:
        yield
    except BadLineError as error:
        raise InputError(f"{error} Mend it, or pass --skip-bad-lines.") from None
