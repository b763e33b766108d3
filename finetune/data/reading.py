"""From a table's rows to examples. A row is read, or else it is named in an error or a warning."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from multicourse.finetune.data.columns import Columns
from multicourse.finetune.data.names import named
from multicourse.finetune.task.examples import Example
from multicourse.finetune.task.kind import KindSpec, TargetParser
from multicourse.finetune.task.task import Task
from multicourse.io.cells import CellError, is_blank
from multicourse.io.records import Record
from multicourse.io.text import BadLineError, is_unicode


@dataclass(frozen=True)
class ExampleReader:
    """Reads the rows of one table, for one kind of task."""

    source: str
    columns: Columns
    spec: KindSpec
    task: Task | None = None

    def example(self, record: Record, parse_target: TargetParser | None = None) -> Example:
        line, values = record
        identifier = cell(values, self.columns.id)
        example = Example((), None, self.source, line, None if is_blank(identifier) else str(identifier).strip())
        try:
            if absent := [name for name in self.columns.text if name not in values and not named(list(values), name)]:
                raise CellError(f'has no "{absent[0]}"')
            label = cell(values, self.columns.label)
            texts, words = self.spec.inputs([cell(values, name) for name in self.columns.text], label, self.task)
            if not all(map(is_unicode, texts)):
                raise CellError("holds text that is not valid Unicode")
            example = replace(example, texts=texts, words=words)
            return replace(example, target=parse_target(label, example, values)) if parse_target else example
        except CellError as error:
            raise BadLineError(example.place, str(error)) from None


def cell(values: Mapping[str, Any], column: str | None) -> Any:
    """JSON records need not all spell a key alike."""
    if column is None or column in values:
        return values[column] if column else None
    return values.get(named(list(values), column) or column)
