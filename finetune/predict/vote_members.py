"""The members of a vote: files of predictions, read and matched by id."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from multicourse.errors import InputError
from multicourse.finetune.data import names
from multicourse.finetune.data.names import cell
from multicourse.finetune.data.table import Table
from multicourse.finetune.kinds import qa
from multicourse.finetune.predict.score import is_one_object, open_predictions, prediction_column, with_lone_header
from multicourse.finetune.predict.settings import VoteSettings
from multicourse.io.cells import CellError, are_quantities, as_label, as_list, as_number, as_text, decimal_mark
from multicourse.io.text import refuse
from multicourse.io.writers import unguarded

SUMMARY = "summary.json"  # of a run. `runs.folder` has this name too, but imports torch
FEW_LABELS = 20
TAGS = re.compile(r"(?:(?:O|[BIESLU]-\S+) )+(?:O|[BIESLU]-\S+)")


class Ballot(NamedTuple):
    value: str
    confidence: float | None
    row: dict[str, Any]  # the other cells of a table's row


@dataclass(frozen=True)
class Voter:
    name: str
    ballots: dict[str, Ballot]  # by id, or else by the row's number
    has_ids: bool
    holds_answers: bool


def member_files(locations: Sequence[str]) -> list[Path]:
    """A fine-tuning run stands for its dev predictions, and one with several seeds for those of each."""
    files = []
    for path in (Path(location).expanduser() for location in locations):
        if not path.is_dir():
            files.append(path)
            continue
        summary = json.loads((path / SUMMARY).read_text(encoding="utf-8")) if (path / SUMMARY).is_file() else {}
        if not (summary.get("finished") and (path / "predictions").is_dir()):
            raise InputError(f"{path} is not a finished fine-tuning run of one task, so it has no predictions.")
        files += [path / run / "predictions/dev.jsonl" for run in summary.get("runs", [""])]
    # A glob such as seed-*.json also takes what `predict` wrote beside the answers.
    beside = {path.with_suffix(f".{name}.json") for path in files for name in ("confidences", "no-answer")}
    files = [path for path in files if path not in beside]
    if len({path.resolve() for path in files}) < len(files):
        raise InputError("The same file is given twice, and would get two votes.")
    if len(files) < 2:
        raise InputError("A vote needs two or more files of predictions, or a run with several seeds.")
    return files


def read_member(path: Path, settings: VoteSettings) -> Voter:
    table = open_predictions(path, settings.encoding, settings.prediction_field)
    records = list(table.read(refuse))
    try:
        if is_one_object(table, records):
            return _of_object(path, records[0].values)
        return _of_table(str(path), table, with_lone_header(table, records), settings.prediction_field)
    except CellError as error:
        raise InputError(f"{path}: a prediction or a confidence {error}.") from None


def _of_object(path: Path, values: dict[str, Any]) -> Voter:
    beside = path.with_suffix(".confidences.json")
    confidences = open_predictions(beside, None, None).sample[0] if beside.is_file() else {}
    ballots = {key: Ballot(_value(value), as_number(confidences.get(key), "."), {}) for key, value in values.items()}
    has_texts = all(isinstance(value, str) for value in values.values())
    return Voter(str(path), ballots, True, beside.is_file() or (has_texts and _are_answers(list(values.values()))))


def _are_answers(texts: Sequence[str]) -> bool:
    """Labels repeat. Among a few, none need repeat, but they are then single words."""
    given = list(filter(None, texts))
    different = set(given)
    are_words = len(different) <= FEW_LABELS and all(len(text.split()) == 1 for text in texts)
    return not given or (2 * len(different) > len(given) and not are_words)


def _of_table(name: str, table: Table, records: Sequence[Any], asked: str | None) -> Voter:
    identity, confidence = names.named(table.columns, *names.IDS), names.named(table.columns, "confidence")
    column = prediction_column(
        table, [title for title in table.columns if title not in (identity, confidence)], (), asked
    )
    mark = decimal_mark((cell(values, confidence) for _, values in records), "auto") or "."
    ballots: dict[str, Ballot] = {}
    for number, (line, values) in enumerate(records):
        key = as_label(cell(values, identity)) if identity else str(number)
        if key is None or key in ballots:
            raise InputError(
                f"{table.name}, line {line}: " + (f"the id {key} is there twice." if key else "has no id.")
            )
        row = {title: value for title, value in values.items() if title not in (column, confidence)}
        ballots[key] = Ballot(_value(cell(values, column)), as_number(cell(values, confidence), mark), row)
    holds_answers = names.named(table.columns, "no_answer_score", "prediction_text", "answers") is not None
    if names.named(table.columns, *qa.QUESTIONS) and names.named(table.columns, *qa.CONTEXTS):
        holds_answers |= _are_answers([ballot.value for ballot in ballots.values()])
    return Voter(name, ballots, identity is not None, holds_answers)


def require_labels(member: Voter) -> None:
    """A CSV holds quantities and tags as text, which would pass for labels."""
    values = {ballot.value for ballot in member.ballots.values() if ballot.value}
    if are_quantities(values) or any(as_list(value) or TAGS.fullmatch(value) for value in values):
        raise InputError(
            f"{member.name} holds lists or a quantity, and a vote is for labels and answers. "
            "If they are labels, pass --kind classification."
        )


def _value(given: Any) -> str:
    if isinstance(given, list | dict) or (isinstance(given, float) and not given.is_integer()):
        raise CellError("is a list or a quantity, and a vote is for labels and answers")
    return unguarded(as_text(given)) if isinstance(given, str) else as_label(given) or ""
