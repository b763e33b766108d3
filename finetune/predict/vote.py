"""`multicourse vote`: the majority of several files' predictions. It needs no model, and imports no torch."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from math import comb, fsum
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from multicourse.console import hushed, say, warn
from multicourse.errors import InputError
from multicourse.finetune.data import names
from multicourse.finetune.data.labelled import LabelledReader, given_task
from multicourse.finetune.data.names import cell
from multicourse.finetune.data.settings import ReadingSettings
from multicourse.finetune.data.table import Table
from multicourse.finetune.kinds import classification, qa
from multicourse.finetune.predict import score
from multicourse.finetune.predict.settings import ScoreSettings, VoteSettings
from multicourse.finetune.task.kind import kind_spec
from multicourse.finetune.task.labels import shown
from multicourse.finetune.task.squad_scores import characters, is_unspaced, normalised
from multicourse.io.atomic import write_json
from multicourse.io.cells import (
    CellError,
    are_quantities,
    as_label,
    as_list,
    as_number,
    as_text,
    decimal_mark,
    is_number,
    label_key,
)
from multicourse.io.records import folded
from multicourse.io.text import refuse
from multicourse.io.writers import require_new_table, require_writable, table_writer, unguarded

SUMMARY = "summary.json"  # of a run. `runs.folder` has this name too, but imports torch
FEW_LABELS = 20
TAGS = re.compile(r"(?:(?:O|[BIESLU]-\S+) )+(?:O|[BIESLU]-\S+)")
OF_ONE_MEMBER = ("start", "end", "no_answer_score", "votes")  # columns that say nothing of the winner


class Vote(NamedTuple):
    value: str
    confidence: float | None
    row: dict[str, Any]  # the other cells of a table's row


@dataclass(frozen=True)
class Member:
    name: str
    votes: dict[str, Vote]  # by id, or else by the row's number
    has_ids: bool
    holds_answers: bool


class Outcome(NamedTuple):
    value: str
    votes: int
    voters: int
    agreeing_pairs: int
    was_tied: bool

    @property
    def share(self) -> float:
        return self.votes / self.voters


def decide(votes: Sequence[Vote], key: Callable[[str], str]) -> Outcome:
    """The most votes, then the highest sum of confidences, then the alphabet. The members' order has no say."""

    def winner(groups: dict[str, list[Vote]]) -> str:
        is_confident = all(vote.confidence is not None for vote in votes)
        totals = {
            name: (len(group), fsum(vote.confidence or 0 for vote in group) if is_confident else 0)
            for name, group in groups.items()
        }
        return max(sorted(totals), key=totals.__getitem__)

    groups = _grouped(votes, key)
    best, sizes = groups[winner(groups)], Counter(map(len, groups.values()))
    pairs = sum(comb(len(group), 2) for group in groups.values())
    return Outcome(winner(_grouped(best, str)), len(best), len(votes), pairs, sizes[len(best)] > 1)


def answer_key(answer: str) -> str:
    return " ".join(characters(answer) if is_unspaced(answer) else normalised(answer))


def vote_predictions(settings: VoteSettings) -> dict[str, Any]:
    """Write the majority's predictions. With labelled data, also score them beside each member's."""
    files, out = _member_files(settings.predictions), Path(settings.out).expanduser()
    scored = [*files, *(Path(path).expanduser() for path in settings.beside)]
    require_new_table(out, settings.overwrite, [*scored, settings.data or ""])
    members = [_read_member(path, settings) for path in files]
    _require_matching(members)
    is_qa = _is_qa(settings, members)
    say(f"Voting on {'answers, compared as SQuAD does' if is_qa else 'labels'}. --kind changes that.")

    ids = list(dict.fromkeys(key for member in members for key in member.votes))
    votes_by_id = {
        key: [vote for member in members if (vote := member.votes.get(key)) and (is_qa or vote.value.strip())]
        for key in ids
    }
    if blank := [key for key in ids if not votes_by_id[key]]:
        raise InputError(f"No member has a label for {shown(blank)}.")
    missing = _missing(members, ids, is_qa)
    is_scored = bool(settings.data or settings.task)
    # A missing answer counts as wrong. Labels are scored only when all are there.
    whole = [path for path in scored if is_qa or str(path) not in missing]
    scores = {str(path): _scored(path, settings, settings.prediction_field) for path in whole if is_scored}
    label_names = {} if is_qa else _label_names(members, settings.similar_labels)
    outcomes = {key: decide(votes_by_id[key], answer_key if is_qa else label_names.__getitem__) for key in ids}
    if is_qa and out.suffix.lower() == ".json":
        out.parent.mkdir(parents=True, exist_ok=True)
        confidences = {key: outcome.share for key, outcome in outcomes.items()}
        write_json(out.with_suffix(".confidences.json"), confidences)
        write_json(out, {key: outcome.value for key, outcome in outcomes.items()})
    else:
        _write_table(out, outcomes, votes_by_id, any(member.has_ids for member in members))

    kind = qa.SPEC if is_qa else classification.SPEC
    result = {"examples": len(ids), "members": list(map(str, files)), "kind": kind.name}
    result |= {"agreement": _agreement(list(outcomes.values())), "missing": missing, "out": str(out)}
    return result | ({"metrics": _scored(out, settings, None), "others": scores} if is_scored else {})


def _is_qa(settings: VoteSettings, members: Sequence[Member]) -> bool:
    """By --kind, or else by the labelled data, or else by the looks of the predictions."""
    kind = settings.kind
    if not kind and (settings.data or settings.task):
        reader = LabelledReader(settings, given_task(settings.task))
        with hushed():
            reader.chosen(ScoreSettings.load(**_scoring(settings), predictions=members[0].name))
        kind = reader.task.kind
        if not reader.task.spec.is_votable:
            raise InputError(f"The data is for {kind}, and a vote is for labels and answers.")
    if kind:
        return kind_spec(kind).has_answers
    if any(member.holds_answers for member in members):
        return True
    for member in members:
        _require_labels(member)
    return False


def _grouped(votes: Sequence[Vote], key: Callable[[str], str]) -> dict[str, list[Vote]]:
    groups = defaultdict(list)
    for vote in votes:
        groups[key(vote.value)].append(vote)
    return groups


def _label_names(members: Sequence[Member], choice: str) -> dict[str, str]:
    """Members may spell a label differently. Two spellings that one member uses are two labels."""
    used = [{vote.value for vote in member.votes.values()} for member in members]
    distinct = {key for labels in used for key, count in Counter(map(label_key, labels)).items() if count > 1}
    keys = {label: label_key(as_label(label) or label) for labels in used for label in labels}
    return {
        label: label if choice == "keep" or (choice == "ask" and key in distinct) else key
        for label, key in keys.items()
    }


def _require_matching(members: Sequence[Member]) -> None:
    first = members[0]
    for member in members[1:]:
        if member.votes.keys().isdisjoint(first.votes):
            raise InputError(f"{member.name} shares no id with {first.name}. Are they for the same examples?")
        if not (first.has_ids and member.has_ids) and member.votes.keys() != first.votes.keys():
            counts = f"{member.name} has {len(member.votes):,} rows, and {first.name} {len(first.votes):,}"
            raise InputError(f"{counts}. Without ids in both, they cannot be matched.")
        for name, other_name in product(_identifying_columns(first), _identifying_columns(member)):
            if folded(name) != folded(other_name):
                continue
            for key in filter(member.votes.__contains__, first.votes):
                one, other = str(first.votes[key].row.get(name)), str(member.votes[key].row.get(other_name))
                if one.split() != other.split():
                    where = f"the id {key}" if first.has_ids else f"row {int(key) + 1}"
                    raise InputError(
                        f'{member.name} has another "{other_name}" than {first.name} for {where}. '
                        "Sort the files into one order, or give each example the same id in all."
                    )


def _identifying_columns(member: Member) -> list[str]:
    """Columns of text, which say which example a row is for. One that only names the member is always the same."""
    texts = defaultdict(set)
    for vote in member.votes.values():
        for name, value in vote.row.items():
            if isinstance(value, str) and value.strip() and not (is_number(value) or as_list(value)):
                texts[name].add(value)
    return [name for name, values in texts.items() if len(values) > 1 or folded(name) in names.TEXTS[0]]


def _missing(members: Sequence[Member], ids: Sequence[str], is_qa: bool) -> dict[str, list[str]]:
    missing = {}
    for member in members:
        given = {key for key, vote in member.votes.items() if is_qa or vote.value.strip()}
        if absent := [key for key in ids if key not in given]:
            missing[member.name] = absent
            warn(f"{member.name} lacks {len(absent):,} ids, on which the others decide: {shown(absent)}.")
    return missing


def _agreement(outcomes: Sequence[Outcome]) -> dict[str, float]:
    """Among the examples that had two or more votes."""
    contested = [outcome for outcome in outcomes if outcome.voters > 1]
    pairs = sum(comb(outcome.voters, 2) for outcome in contested)
    return {
        "unanimous": fmean(outcome.votes == outcome.voters for outcome in contested) if contested else 0,
        "pairwise": sum(outcome.agreeing_pairs for outcome in contested) / max(pairs, 1),
        "ties": sum(outcome.was_tied for outcome in contested),
    }


def _write_table(out: Path, outcomes: dict[str, Outcome], votes_by_id: dict[str, list[Vote]], has_ids: bool) -> None:
    rows, columns = [], defaultdict[str, set[type]](set)
    for key, outcome in outcomes.items():
        cells = votes_by_id[key][0].row
        row = {name: value for name, value in cells.items() if name not in OF_ONE_MEMBER and "probability_" not in name}
        row = ({"id": key} if has_ids and not names.named(list(row), *names.IDS) else {}) | row
        rows.append(row | {"prediction": outcome.value, "confidence": outcome.share, "votes": outcome.votes})
        for name, value in rows[-1].items():
            columns[name].update([] if value is None else [type(value)])
    require_writable(out, len(rows))
    with table_writer(out, columns) as write:
        write(rows)


def _scoring(settings: VoteSettings) -> dict[str, Any]:
    return settings.model_dump(include={*ReadingSettings.model_fields, "task", "data", "split"})


def _scored(predictions: Path | str, settings: VoteSettings, column: str | None) -> dict[str, float]:
    scoring = ScoreSettings.load(**_scoring(settings), predictions=predictions, prediction_field=column)
    with hushed():
        return score.score_predictions(scoring)["metrics"]


def _member_files(locations: Sequence[str]) -> list[Path]:
    """A fine-tuning run means its dev predictions, and one with several seeds those of each."""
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


def _read_member(path: Path, settings: VoteSettings) -> Member:
    table = score.open_predictions(path, settings.encoding, settings.prediction_field)
    records = list(table.read(refuse))
    try:
        if score.is_one_object(table, records):
            return _member_from_object(path, records[0].values)
        return _member_from_table(str(path), table, score.with_lone_header(table, records), settings.prediction_field)
    except CellError as error:
        raise InputError(f"{path}: a prediction or a confidence {error}.") from None


def _member_from_object(path: Path, values: dict[str, Any]) -> Member:
    beside = path.with_suffix(".confidences.json")
    confidences = score.open_predictions(beside, None, None).sample[0] if beside.is_file() else {}
    votes = {key: Vote(_value(value), as_number(confidences.get(key), "."), {}) for key, value in values.items()}
    has_texts = all(isinstance(value, str) for value in values.values())
    return Member(str(path), votes, True, beside.is_file() or (has_texts and _are_answers(list(values.values()))))


def _are_answers(texts: Sequence[str]) -> bool:
    """Labels repeat. Among a few, none need repeat, but they are then single words."""
    given = list(filter(None, texts))
    different = set(given)
    are_words = len(different) <= FEW_LABELS and all(len(text.split()) == 1 for text in texts)
    return not given or (2 * len(different) > len(given) and not are_words)


def _member_from_table(name: str, table: Table, records: Sequence[Any], asked: str | None) -> Member:
    identity, confidence = names.named(table.columns, *names.IDS), names.named(table.columns, "confidence")
    others = [title for title in table.columns if title not in (identity, confidence)]
    column = score.prediction_column(table, others, (), asked)
    mark = decimal_mark((cell(values, confidence) for _, values in records), "auto") or "."
    votes: dict[str, Vote] = {}
    for number, (line, values) in enumerate(records):
        key = as_label(cell(values, identity)) if identity else str(number)
        if key is None or key in votes:
            fault = f"the id {key} is there twice" if key else "has no id"
            raise InputError(f"{table.name}, line {line}: {fault}.")
        row = {title: value for title, value in values.items() if title not in (column, confidence)}
        votes[key] = Vote(_value(cell(values, column)), as_number(cell(values, confidence), mark), row)
    holds_answers = names.named(table.columns, "no_answer_score", "prediction_text", "answers") is not None
    if names.named(table.columns, *qa.QUESTIONS) and names.named(table.columns, *qa.CONTEXTS):
        holds_answers |= _are_answers([vote.value for vote in votes.values()])
    return Member(name, votes, identity is not None, holds_answers)


def _require_labels(member: Member) -> None:
    """A CSV holds quantities and tags as text, which would pass for labels."""
    values = {vote.value for vote in member.votes.values() if vote.value}
    if are_quantities(values) or any(as_list(value) or TAGS.fullmatch(value) for value in values):
        raise InputError(
            f"{member.name} holds lists or a quantity, and a vote is for labels and answers. "
            "If they are labels, pass --kind classification."
        )


def _value(given: Any) -> str:
    if isinstance(given, list | dict) or (isinstance(given, float) and not given.is_integer()):
        raise CellError("is a list or a quantity, and a vote is for labels and answers")
    return unguarded(as_text(given)) if isinstance(given, str) else as_label(given) or ""
