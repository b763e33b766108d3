"""`multicourse score`: a file of predictions against labelled data. It needs no model, and imports no torch."""

from collections import Counter
from collections.abc import Container, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from multicourse.console import say
from multicourse.errors import InputError
from multicourse.finetune.data import names
from multicourse.finetune.data.labelled import LabelledReader, given_task
from multicourse.finetune.data.names import cell, named
from multicourse.finetune.data.settings import ReadingSettings
from multicourse.finetune.data.table import Table, open_file
from multicourse.finetune.kinds import classification
from multicourse.finetune.predict.settings import ScoreSettings
from multicourse.finetune.task.examples import Example, Prediction
from multicourse.finetune.task.findings import Findings
from multicourse.finetune.task.kind import LabelColumn, TargetParser, require_applicable
from multicourse.finetune.task.labels import found_labels, labels_of, respelled, shown
from multicourse.finetune.task.metrics import result
from multicourse.finetune.task.task import Task
from multicourse.io.cells import CellError, as_label, decimal_mark
from multicourse.io.records import Record, UnclearHeaderError, folded, listing
from multicourse.io.text import refuse
from multicourse.io.writers import unguarded

COLUMNS = ("prediction", "predictions", "predicted", "pred", "prediction_text", "predicted_label", "y_pred")
LONE_HEADERS = (*COLUMNS, "text", "label", "answer", "score", "tags")
PREDICTIONS = Task(name="predictions", kind=classification.SPEC.name, label=list(COLUMNS))  # a row is one prediction


def score_predictions(settings: ScoreSettings) -> dict[str, Any]:
    """Predictions are matched to examples by id where both have one, and otherwise by their order."""
    reader = LabelledReader(settings, given_task(settings.task))
    examples, task = reader.chosen(settings), reader.task
    require_applicable(settings, task.spec)
    table = open_predictions(settings.predictions, settings.encoding, settings.prediction_field)
    guesses = _aligned(examples, _guesses(table, task, settings.prediction_field), task, reader.findings)

    pairs = [(example, guess) for example, guess in zip(examples, guesses, strict=True) if example.target is not None]
    cells = [guess.target for _, guess in pairs if guess]
    # The predictions need not have the data's decimal mark.
    has_commas = any("," in str(cell) for cell in cells)
    decimal = "auto" if decimal_mark(cells, "auto") else settings.decimal if has_commas else "point"
    column = LabelColumn(table.name, "prediction", cells, decimal=decimal, known=task.labels, is_kind_stated=True)
    parse = task.spec.prediction_parser(column)
    read = [guess and _read(guess, example, task, parse) for example, guess in pairs]
    if task.has_labels:
        read = [*_in_the_tasks_spelling(list(filter(None, read)), task, reader)]
    predictions = [Prediction(guess and guess.target) for guess in read]
    scores = result(task, [example for example, _ in pairs], predictions)
    return {"task": task.name, "kind": task.kind, "metric": task.scored_by[0]} | scores | {"data": reader.findings}


def open_predictions(path: str | Path, encoding: str | None, column: str | None) -> Table:
    """JSON is always Unicode, so `encoding` is for other files. A lone first line is left to `with_lone_header`."""
    is_json = Path(path).suffix.lower() in (".json", ".jsonl")
    options = ReadingSettings(encoding=None if is_json else encoding, label_field=column)
    with suppress(UnclearHeaderError):
        table = open_file(path, options, PREDICTIONS, labelled=False)
        # `predict` heads the columns of a file without a header 1, 2, ..., which looks like a row.
        if table.has_header or COLUMNS[0] not in table.sample[0].values():
            return table
    return open_file(path, options, PREDICTIONS, labelled=False, has_header=True)


def _guesses(table: Table, task: Task, asked: str | None) -> list[Example]:
    """The predictions as examples whose targets are still cells."""
    records = list(table.read(refuse))
    if is_one_object(table, records):
        return [Example((), value, table.name, 0, key) for key, value in records[0].values.items()]

    identity = named(table.columns, *names.IDS)
    others = [column for column in table.columns if column != identity]
    column = prediction_column(table, others, task.text, asked)
    text = named([name for name in others if name != column], *(task.text[0] if task.text else ()), "text")
    guesses = []
    for line, values in with_lone_header(table, records):
        texts = (str(cell(values, text)),) if text else ()
        guesses.append(Example(texts, cell(values, column), table.name, line, as_label(cell(values, identity))))
    return guesses


def is_one_object(table: Table, records: Sequence[Record]) -> bool:
    """From id to value."""
    return len(records) == 1 and not (table.is_grid or named(table.columns, *COLUMNS))


def with_lone_header(table: Table, records: list[Record]) -> list[Record]:
    """In a file with a label on each line, what was taken for a header is the first."""
    name, *others = table.columns
    is_label = not others and table.has_header and folded(name) not in LONE_HEADERS
    return [Record(1, {name: name}), *records] if is_label else records


def prediction_column(table: Table, columns: list[str], text: Sequence[Sequence[str]], asked: str | None) -> str:
    """A column called `label` may be the truth, so it counts only where nothing else could be the prediction."""
    texts = {folded(name) for group in (*text, *names.TEXTS, *names.PAIRS) for name in group}
    others = [column for column in columns if folded(column) not in texts] or columns
    column = named(columns, asked) if asked else named(columns, *COLUMNS) or (others[0] if len(others) == 1 else None)
    if column is None:
        wanted = asked or "prediction"
        raise InputError(
            f'{table.name} has no "{wanted}" among {listing(table.columns)}. Choose with --prediction-field.'
        )
    if len(table.columns) > 1:
        say(f'{table.name}: the predictions are those in "{column}".')
    return column


def _aligned(
    examples: Sequence[Example], guesses: Sequence[Example], task: Task, findings: Findings
) -> list[Example | None]:
    source = guesses[0].source
    ids = [example.id for example in examples]
    if not any(ids):  # the numbers that `predict` and GLUE's own files give
        ids = [str(position) for position in range(len(examples))]
    by_id, known = {guess.id: guess for guess in guesses}, set(ids)
    has_ids = None not in by_id and None not in ids and len(known) == len(ids)
    if has_ids and len(by_id) < len(guesses):
        ((twice, _),) = Counter(guess.id for guess in guesses).most_common(1)
        raise InputError(f"{source} has the id {twice} twice.")
    if has_ids and task.spec.has_answers:
        missing = [example for example, key in zip(examples, ids, strict=True) if key not in by_id]
        if len(missing) == len(examples):
            raise InputError(f"None of the ids in {source} is that of a question in {examples[0].source}.")
        findings.about("missing_predictions", missing, "without a prediction, counted as wrong")
        extra = len(by_id.keys() - known)
        findings.add("extra_predictions", extra, f"{extra:,} predictions are for other questions, and were ignored.")
        return [by_id.get(key) for key in ids]
    if has_ids and by_id.keys() == known:
        return [by_id[key] for key in ids]
    return _in_order(examples, guesses, known if has_ids else set())


def _in_order(examples: Sequence[Example], guesses: Sequence[Example], ids: Container[object]) -> list[Example | None]:
    """Rows without a label may have a prediction, or all lack one."""
    if len(guesses) not in (len(examples), sum(example.target is not None for example in examples)):
        counts = f"{len(guesses):,} predictions, and {examples[0].source} {len(examples):,} rows"
        raise InputError(f"{guesses[0].source} has {counts}.")
    remaining = iter(guesses)
    aligned = [next(remaining) if len(guesses) == len(examples) or row.target is not None else None for row in examples]
    for example, guess in zip(examples, aligned, strict=True):
        if guess and example.id and guess.id != example.id and guess.id in ids:
            raise InputError(f"{guess.place} has the id {guess.id}, where {example.place} has {example.id}.")
    return aligned


def _differ(written: str, original: str) -> bool:
    return bool(original.strip()) and original.split() not in (written.split(), unguarded(written).split())


def _read(guess: Example, example: Example, task: Task, parse: TargetParser) -> Example:
    is_comparable = not (example.words or task.spec.has_answers)  # words may be listed, and answers go by id
    if guess.texts and is_comparable and _differ(guess.texts[0], example.texts[0]):
        raise InputError(f"{guess.place} has another text than {example.place}. The rows should be in one order.")
    try:
        value = parse(guess.target, example, {})
        if value is None:
            raise CellError("has no prediction")
    except CellError as error:
        raise InputError(f"{guess.place}: {error}.") from None
    return Example((), value, guess.source, guess.line, guess.id)


def _in_the_tasks_spelling(guesses: list[Example], task: Task, reader: LabelledReader) -> list[Example]:
    guesses = respelled(guesses, task.labels, declared=reader.declares_labels)
    if blank := next((guess for guess in guesses if guess.target is None), None):
        raise InputError(f"{blank.place}: has no prediction.")
    if task.labels and set(task.labels).isdisjoint(labels_of(guesses)):
        raise InputError(
            f"The predictions' labels are {shown(found_labels(guesses))}, and the data's {shown(task.labels)}."
        )
    if task.labels:
        reader.findings.unknown_labels(guesses, task.labels, "the data lacks")
    return guesses
