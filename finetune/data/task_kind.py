"""Finding the kind of task that a table's texts and labels make."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from multicourse.errors import InputError
from multicourse.finetune.data import names
from multicourse.finetune.data.names import named
from multicourse.finetune.data.table import Table
from multicourse.finetune.task.task import KindName
from multicourse.io.cells import as_label, as_list, is_blank, is_number
from multicourse.io.records import folded

MOST_NUMBERED_CLASSES = 20  # beyond this, whole numbers may as well be a quantity


def is_qa(table: Table, text: Sequence[str], label: str | None) -> bool:
    """Whether there are questions, and answers that are cut out of contexts."""
    label = label or named(table.columns, *names.ANSWERS)
    context = text[1] if len(text) == 2 else named(table.columns, *names.CONTEXTS)
    if not (label and context and (len(text) == 2 or named(table.columns, *names.QUESTIONS))):
        return False
    pairs = [(row[label], row.get(context)) for row in table.sample if not is_blank(row.get(label))]
    if any(isinstance(answer, dict) or (isinstance(answer, list) and label == "answers") for answer, _ in pairs):
        return True
    inside = [str(answer) for answer, passage in pairs if str(answer).strip().casefold() in str(passage).casefold()]
    is_varied = folded(label) in names.ANSWERS or len(set(inside)) > MOST_NUMBERED_CLASSES
    return folded(label) == "answers" or (len(inside) > 0.7 * len(pairs) and is_varied)


def find_kind(table: Table, text: Sequence[str], label: str, rows: Sequence[tuple[Any, Any]]) -> KindName:
    """From every row's first text and label."""
    if is_qa(table, text, label) and len(text) == 2:
        return "qa"
    cells = [cell for _, cell in rows if not is_blank(cell)]
    if len(text) == 1 and cells and all(_are_tags(*row) for row in rows[:50] if not is_blank(row[1])):
        return "tagging"
    if any(isinstance(cell, list | dict) or as_list(cell) for cell in cells):
        raise InputError(
            f'{table.name}: "{label}" holds lists. A row takes one label, or with --kind tagging one for each word.'
        )
    counts = Counter(map(as_label, cells))
    numbers = list(filter(is_number, counts))
    queries = {str(query) for query, _ in rows}
    is_query = folded(text[0]) == "query" or folded(label).startswith("relevan")
    if len(text) == 2 and is_query and len(counts) == 2 and len(rows) >= 2 * len(queries):
        return "ranking"
    if len(counts) <= 2 or len(numbers) < max(0.7 * len(counts), 3):
        return "classification"
    is_repeated, name = len(cells) >= 3 * len(counts), folded(label)
    if is_repeated and name in names.CLASS_NAMES:
        return "classification"
    if not all(re.fullmatch(r"[+-]?\d+", str(number)) for number in numbers):
        return "regression"
    if is_repeated and (len(counts) <= MOST_NUMBERED_CLASSES or "label" in name):
        return "classification"
    if name in names.QUANTITY_NAMES:
        return "regression"
    if len(counts) <= 5:
        return "classification"
    raise InputError(
        f'{table.name}: "{label}" holds {len(counts):,} different whole numbers, which may be classes or a '
        "quantity. Pass --kind classification or --kind regression."
    )


def _are_tags(text: Any, label: Any) -> bool:
    words, tags = as_list(text), as_list(label)
    if words is not None:
        return True
    if tags is not None:
        return len(tags) == len(str(text).split())
    tags = str(label).split()
    return len(tags) == len(str(text).split()) and all(re.fullmatch(r"O|[BIESLU]-\S+", tag) for tag in tags)
