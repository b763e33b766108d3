"""Finding the columns that hold the text and the label."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from multicourse.errors import InputError
from multicourse.finetune.data import names
from multicourse.finetune.data.names import cell, named
from multicourse.finetune.data.settings import ReadingSettings
from multicourse.finetune.data.table import SAMPLE_ROWS, Table
from multicourse.finetune.kinds.multilabel import is_flag
from multicourse.finetune.task.kind import KindSpec, LabelColumn, kind_specs
from multicourse.finetune.task.task import Task
from multicourse.io.cells import as_label, as_list, is_number
from multicourse.io.records import folded, listing

ID_NAME = re.compile(
    r"(?:.*_)?(?:id|idx|index|no|nr|number|key|uuid|url|date|time|timestamp)|annotator|agreement|#|unnamed.*|.*_at"
)
# A date with its month as a word, in any language: a year or a time, and at most three short words among numbers.
WORDED_DATE = r"(?=.*(?:(?:19|20)\d\d|\d:\d\d))(?=(?:\D*\d){5})(?:[\d\W]*+[^\W\d]{1,10}+(?![^\W\d])){1,3}[\d\W]*"
DATE_OR_CODE = re.compile(rf"[\d\W_TZ]*(?:[AP]M)?|[!-~]*[\d@/][!-~]*|{WORDED_DATE}")


@dataclass(frozen=True)
class Columns:
    text: list[str]
    label: str | None
    id: str | None = None
    flags: Sequence[str] = ()  # in place of `label`: a column for each label, which says whether it applies

    def label_cell(self, values: Mapping[str, Any]) -> Any:
        return {name: cell(values, name) for name in self.flags} if self.flags else cell(values, self.label)


def find_columns(
    table: Table, options: ReadingSettings, task: Task | None, spec: KindSpec | None, *, labelled: bool = True
) -> Columns:
    """The user's options come first, then the task's names, and then what the names and the cells suggest."""
    columns = table.columns
    text = [_asked_column(table, "--text-field", name) for name in _split_text_field(options.text_field, columns)]
    asked = [_asked_column(table, "--label-field", name) for name in _split_label_field(options.label_field, columns)]
    label = asked[0] if len(asked) == 1 else None
    flags = asked if len(asked) > 1 else _flag_columns(table, text, task, spec) if labelled and not label else []
    if flags and spec and "a column a label" not in spec.layouts:
        raise _ask(table, f"{spec.name} takes one column of labels, and not {_quoted(flags)}", "--label-field")
    if task:
        expected = [_of_task(table, choices) for choices in task.text]
        text = text or (list(filter(None, expected)) if all(expected) else [])
        label = None if flags else label or _of_task(table, task.label)
    if not (spec or flags):
        spec = next((spec for spec in kind_specs() if has_columns_of(table, spec, text, label)), None)
    if spec and spec.text_columns:
        if not (text := text or _named_texts(table, spec)):
            wanted = spec.text_names
            raise _ask(table, f"found no {' and '.join(wanted)}", f"--text-field {' '.join(wanted).upper()}")
        label = label or named(columns, *spec.label_columns)
    elif not (label or flags):
        label = _named_label(table, text, strict=labelled)
    text = text or _text_columns(table, [label, *flags], task, needs_pair=bool(spec and spec.text_count == 2))
    if labelled and not (label or flags):
        if spec and spec.label_columns:
            raise _ask(table, "found no labels", "--label-field")
        label, flags = _unnamed_labels(table, text, may_be_several=not spec)

    count = (spec and spec.text_count) or (len(task.text) if task else 0)
    if count and len(text) != count:
        needs = "a pair of texts" if count == 2 else "one text"
        raise _ask(table, f"the task takes {needs}, and found {_quoted(text)}", "--text-field")
    if label in text:
        raise _ask(table, f'"{label}" cannot be both the text and the label', "--text-field and --label-field")
    return Columns(text, label, named(columns, *names.IDS), flags)


def has_columns_of(table: Table, spec: KindSpec, text: Sequence[str] = (), label: str | None = None) -> bool:
    """Whether a kind whose columns go by name finds them, and recognises their cells."""
    text, label = text or _named_texts(table, spec), label or named(table.columns, *spec.label_columns)
    if not (spec.text_columns and text and label):
        return False
    texts = [[row.get(name) for name in text] for row in table.sample]
    return spec.recognises(LabelColumn(table.name, label, [row.get(label) for row in table.sample], text, texts))


def _split_text_field(asked: list[str], columns: list[str]) -> list[str]:
    """a,b means two columns, unless one has that name."""
    return asked[0].split(",", 1) if len(asked) == 1 and not named(columns, asked[0]) else asked


def _split_label_field(asked: str | None, columns: list[str]) -> list[str]:
    return [] if not asked else [asked] if named(columns, asked) else [name.strip() for name in asked.split(",")]


def _flag_columns(table: Table, text: list[str], task: Task | None, spec: KindSpec | None) -> list[str]:
    """For a task with several labels a row, its columns of yes and no. Empty if one column lists the labels."""
    if not (spec and "a column a label" in spec.layouts) or (task and _of_task(table, task.label)):
        return []
    if task and task.labels and all(of_task := [named(table.columns, label) for label in task.labels]):
        return list(filter(None, of_task))
    found = _flags(table, text)
    return found if len(found) > 1 and not _named_label(table, [*text, *found], strict=False) else []


def _flags(table: Table, text: list[str]) -> list[str]:
    """The columns of yes and no. An empty one counts as a rare label's if the others use blanks for no."""
    free = [column for column in table.columns if column not in text and not ID_NAME.fullmatch(folded(column))]
    found = [column for column in free if all(map(is_flag, table.cells(column)))]
    has_blanks = any(0 < len(table.cells(column)) < len(table.sample) for column in found)
    return [column for column in found if has_blanks or table.cells(column)]


def _asked_column(table: Table, option: str, name: str) -> str:
    if found := named(table.columns, name):
        return found
    raise InputError(f'{option} {name}: {table.name} has no "{name}" among {listing(table.columns)}.')


def _of_task(table: Table, choices: list[str]) -> str | None:
    return named(table.columns, *(name for name in choices if name.isdecimal() != table.has_header))


def _named_texts(table: Table, spec: KindSpec) -> list[str]:
    found = [name for choices in spec.text_columns if (name := named(table.columns, *choices))]
    return found if len(found) == len(spec.text_columns) else []


def _named_label(table: Table, text: list[str], *, strict: bool) -> str | None:
    for tier in names.LABELS:
        found = [column for column in table.columns if folded(column) in tier and column not in text]
        if len(found) > 1 and strict:
            raise _ask(table, f"the label could be {_quoted(found, 'or')}", "--label-field")
        if found:
            return found[0]
    return None


def _text_columns(table: Table, labels: Sequence[str | None], task: Task | None, *, needs_pair: bool) -> list[str]:
    may_be_pair = needs_pair or not task or len(task.text) != 1
    free = [column for column in table.columns if column not in labels]
    for first, second in names.PAIRS:
        if len(pair := list(filter(None, (named(free, first), named(free, second))))) == 2:
            return pair
    worded = [column for column in free if _holds_words(table, column)]
    prose = [column for column in worded if _holds_prose(table, column)]
    if needs_pair:  # a query is repeated for each of its candidates
        prose = [column for column in worded if column in prose or _mean_words(table, column) >= 2]
    else:
        for tier in names.TEXTS:
            found = [column for column in free if folded(column) in tier and (column in worded or not worded)]
            # Beside other prose, only the plainest names settle it.
            if len(found) == 1 and (tier is names.TEXTS[0] or set(prose) <= set(found) or _holds_lists(table, *found)):
                return found
    candidates = prose or [column for column in worded if not ID_NAME.fullmatch(folded(column))]
    if all(_mean_words(table, column) < 5 for column in candidates):  # these may be names, and the text mostly blank
        candidates = [column for column in worded if column in candidates or _mean_words(table, column) >= 5]
    if len(candidates) == 1 and not (task and task.text and _has_rival(candidates[0], worded)):
        return candidates
    if len(candidates) == 1:
        candidates = worded
    elif len(prose) == len(candidates) == 2 and may_be_pair:
        if not (task and any(task.text) and table.has_header):
            return candidates
        order = " and then ".join(f'"{choices[0]}"' for choices in task.text if choices)
        raise _ask(
            table, f"the task reads {order}, which {_quoted(candidates)} could be in either order", "--text-field"
        )
    fault = f"the text could be {_quoted(candidates, 'or')}" if candidates else "found no column of text"
    raise _ask(table, fault, "--text-field")


def _has_rival(column: str, others: Sequence[str]) -> bool:
    """Whether a column was chosen by its cells alone, and another has a name that texts usually have."""
    usual = {name for tier in names.TEXTS for name in tier}
    return folded(column) not in usual and any(folded(other) in usual for other in others)


def _unnamed_labels(table: Table, text: list[str], *, may_be_several: bool) -> tuple[str | None, list[str]]:
    """Find the label by its cells: the one column that could be it, or else three or more columns of yes and no."""

    def could_be(column: str) -> bool:
        cells = table.cells(column)
        if column in text or not cells or ID_NAME.fullmatch(folded(column)):
            return False
        if any(other.startswith(f"{column}.") for other in table.columns) and isinstance(cells[0], dict):
            return False  # its label has a column of its own
        distinct = len(set(map(str, cells)))
        if sum(map(is_number, cells)) >= 0.7 * len(cells):
            return not _counts_up(cells)
        return distinct < len(cells) or len(cells) < 10 or as_list(cells[0]) is not None

    found = list(filter(could_be, table.columns))
    if len(table.sample) < SAMPLE_ROWS:  # a longer file may be sorted by its label
        found = [column for column in found if len(set(map(str, table.cells(column)))) > 1] or found
    if len(found) == 1:
        return found[0], []
    flags = _flags(table, text) if may_be_several else []
    if len(flags) > 2 and found and set(found) <= set(flags):
        return None, flags
    fault = f"the label could be {_quoted(found, 'or')}" if found else "found no labels"
    several = ", or pass --kind multilabel for a column for each label" if len(flags) > 1 else ""
    raise _ask(table, fault, f"--label-field{several}")


def _counts_up(cells: list[Any]) -> bool:
    labels = [as_label(cell) or "" for cell in cells]
    return len(cells) > 3 and all(map(str.isdecimal, labels)) and sorted(set(map(int, labels))) == [*map(int, labels)]


def _holds_words(table: Table, column: str) -> bool:
    cells = table.cells(column)
    words = [cell for cell in cells if isinstance(cell, list) or not DATE_OR_CODE.fullmatch(str(cell).strip()[:200])]
    return 2 * sum(isinstance(cell, str | list) for cell in words) > len(cells)


def _holds_lists(table: Table, column: str) -> bool:
    return all(isinstance(cell, list) for cell in table.cells(column))


def _holds_prose(table: Table, column: str) -> bool:
    cells = table.cells(column)
    is_filled, varies = 2 * len(cells) > len(table.sample), len(set(map(str, cells))) > 0.3 * len(cells)
    words = _mean_words(table, column)
    return is_filled and (words >= 5 or (varies and words >= 2.5))


def _mean_words(table: Table, column: str) -> float:
    """Scripts that are written without spaces count a word for two characters."""
    texts = [str(cell)[:1000] for cell in table.cells(column)]
    return fmean(len(text.split()) + len(re.findall("[\u0e00-\u0eff\u3040-\u9fff]", text)) / 2 for text in texts)


def _quoted(columns: Sequence[str], joint: str = "and") -> str:
    return f" {joint} ".join(f'"{column[:40]}"' for column in columns[:6])


def _ask(table: Table, fault: str, option: str) -> InputError:
    return InputError(f"{table.name}: {fault}, among {listing(table.columns)}. Choose with {option}.")
