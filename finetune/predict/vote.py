"""`multicourse vote`: the majority of several files' predictions. It needs no model, and imports no torch."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import product
from math import comb, fsum
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from multicourse.console import hushed, say, warn
from multicourse.errors import InputError
from multicourse.finetune.data import names
from multicourse.finetune.data.labelled import LabelledReader, given_task
from multicourse.finetune.data.settings import ReadingSettings
from multicourse.finetune.kinds import classification, qa
from multicourse.finetune.predict.score import score_predictions
from multicourse.finetune.predict.settings import ScoreSettings, VoteSettings
from multicourse.finetune.predict.vote_members import Ballot, Voter, member_files, read_member, require_labels
from multicourse.finetune.task.kind import kind_spec
from multicourse.finetune.task.labels import shown
from multicourse.finetune.task.squad_scores import characters, is_unspaced, normalised
from multicourse.io.atomic import require_free, write_json
from multicourse.io.cells import as_label, as_list, is_number, label_key
from multicourse.io.records import folded
from multicourse.io.writers import require_writable, table_writer

OF_ONE_MEMBER = ("start", "end", "no_answer_score", "votes")  # columns that say nothing of the winner


class Verdict(NamedTuple):
    value: str
    votes: int
    voters: int
    agreeing_pairs: int
    was_tied: bool


def decide(ballots: Sequence[Ballot], key: Callable[[str], str]) -> Verdict:
    """The most votes, then the highest sum of confidences, then the alphabet. The members' order has no say."""

    def winner(groups: dict[str, list[Ballot]]) -> str:
        is_confident = all(ballot.confidence is not None for ballot in ballots)
        merits = {
            name: (len(group), fsum(ballot.confidence or 0 for ballot in group) if is_confident else 0)
            for name, group in groups.items()
        }
        return max(sorted(merits), key=merits.__getitem__)

    groups = _grouped(ballots, key)
    best, sizes = groups[winner(groups)], Counter(map(len, groups.values()))
    pairs = sum(comb(len(group), 2) for group in groups.values())
    return Verdict(winner(_grouped(best, str)), len(best), len(ballots), pairs, sizes[len(best)] > 1)


def answer_key(answer: str) -> str:
    return " ".join(characters(answer) if is_unspaced(answer) else normalised(answer))


def vote_predictions(settings: VoteSettings) -> dict[str, Any]:
    """Write the majority's predictions. With labelled data, also score them beside each member's."""
    files, out = member_files(settings.predictions), Path(settings.out).expanduser()
    require_writable(out)
    scored = [*files, *(Path(path).expanduser() for path in settings.beside)]
    if out.resolve() in {path.resolve() for path in (*scored, Path(settings.data or "").expanduser())}:
        raise InputError(f"--out {out} is also an input. Choose another file.")
    require_free(out, settings.overwrite)
    members = [read_member(path, settings) for path in files]
    _require_matching(members)
    is_qa = _is_qa(settings, members)
    say(f"Voting on {'answers, compared as SQuAD does' if is_qa else 'labels'}. --kind changes that.")

    ids = list(dict.fromkeys(key for member in members for key in member.ballots))
    cast = {
        key: [vote for member in members if (vote := member.ballots.get(key)) and (is_qa or vote.value.strip())]
        for key in ids
    }
    if blank := [key for key in ids if not cast[key]]:
        raise InputError(f"No member has a label for {shown(blank)}.")
    missing = _missing(members, ids, is_qa)
    is_scored = bool(settings.data or settings.task)
    # A missing answer counts as wrong. Labels are scored only when all are there.
    whole = [path for path in scored if is_qa or str(path) not in missing]
    scores = {str(path): _scored(path, settings, settings.prediction_field) for path in whole if is_scored}
    label_names = {} if is_qa else _label_names(members, settings.similar_labels)
    verdicts = {key: decide(cast[key], answer_key if is_qa else label_names.__getitem__) for key in ids}
    if is_qa and out.suffix.lower() == ".json":
        out.parent.mkdir(parents=True, exist_ok=True)
        write_json(
            out.with_suffix(".confidences.json"),
            {key: verdict.votes / verdict.voters for key, verdict in verdicts.items()},
        )
        write_json(out, {key: verdict.value for key, verdict in verdicts.items()})
    else:
        _write_table(out, verdicts, cast, any(member.has_ids for member in members))

    result = {
        "examples": len(ids),
        "members": list(map(str, files)),
        "kind": (qa if is_qa else classification).SPEC.name,
    }
    result |= {"agreement": _agreement(list(verdicts.values())), "missing": missing, "out": str(out)}
    return result | ({"metrics": _scored(out, settings, None), "others": scores} if is_scored else {})


def _is_qa(settings: VoteSettings, members: Sequence[Voter]) -> bool:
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
        require_labels(member)
    return False


def _grouped(ballots: Sequence[Ballot], key: Callable[[str], str]) -> dict[str, list[Ballot]]:
    groups = defaultdict(list)
    for ballot in ballots:
        groups[key(ballot.value)].append(ballot)
    return groups


def _label_names(members: Sequence[Voter], choice: str) -> dict[str, str]:
    """Members may spell a label differently. Two spellings that one member uses are two labels."""
    used = [{ballot.value for ballot in member.ballots.values()} for member in members]
    distinct = {key for labels in used for key, count in Counter(map(label_key, labels)).items() if count > 1}
    keys = {label: label_key(as_label(label) or label) for labels in used for label in labels}
    return {
        label: label if choice == "keep" or (choice == "ask" and key in distinct) else key
        for label, key in keys.items()
    }


def _require_matching(members: Sequence[Voter]) -> None:
    first = members[0]
    for member in members[1:]:
        if member.ballots.keys().isdisjoint(first.ballots):
            raise InputError(f"{member.name} shares no id with {first.name}. Are they for the same examples?")
        if not (first.has_ids and member.has_ids) and member.ballots.keys() != first.ballots.keys():
            counts = f"{member.name} has {len(member.ballots):,} rows, and {first.name} {len(first.ballots):,}"
            raise InputError(f"{counts}. Without ids in both, they cannot be matched.")
        for name, other_name in product(_identifying_columns(first), _identifying_columns(member)):
            if folded(name) != folded(other_name):
                continue
            for key in filter(member.ballots.__contains__, first.ballots):
                one, other = str(first.ballots[key].row.get(name)), str(member.ballots[key].row.get(other_name))
                if one.split() != other.split():
                    where = f"the id {key}" if first.has_ids else f"row {int(key) + 1}"
                    raise InputError(
                        f'{member.name} has another "{other_name}" than {first.name} for {where}. '
                        "Sort the files into one order, or give each example the same id in all."
                    )


def _identifying_columns(member: Voter) -> list[str]:
    """Columns of text, which say which example a row is for. One that only names the member is always the same."""
    texts = defaultdict(set)
    for ballot in member.ballots.values():
        for name, value in ballot.row.items():
            if isinstance(value, str) and value.strip() and not (is_number(value) or as_list(value)):
                texts[name].add(value)
    return [name for name, values in texts.items() if len(values) > 1 or folded(name) in names.TEXTS[0]]


def _missing(members: Sequence[Voter], ids: Sequence[str], is_qa: bool) -> dict[str, list[str]]:
    missing = {}
    for member in members:
        given = {key for key, ballot in member.ballots.items() if is_qa or ballot.value.strip()}
        if absent := [key for key in ids if key not in given]:
            missing[member.name] = absent
            warn(f"{member.name} lacks {len(absent):,} ids, on which the others decide: {shown(absent)}.")
    return missing


def _agreement(verdicts: Sequence[Verdict]) -> dict[str, float]:
    """Among the examples that had two or more votes."""
    contested = [verdict for verdict in verdicts if verdict.voters > 1]
    return {
        "unanimous": fmean(verdict.votes == verdict.voters for verdict in contested) if contested else 0,
        "pairwise": sum(verdict.agreeing_pairs for verdict in contested)
        / max(sum(comb(verdict.voters, 2) for verdict in contested), 1),
        "ties": sum(verdict.was_tied for verdict in contested),
    }


def _write_table(out: Path, verdicts: dict[str, Verdict], cast: dict[str, list[Ballot]], has_ids: bool) -> None:
    rows, columns = [], defaultdict[str, set[type]](set)
    for key, verdict in verdicts.items():
        cells = cast[key][0].row
        row = {name: value for name, value in cells.items() if name not in OF_ONE_MEMBER and "probability_" not in name}
        row = ({"id": key} if has_ids and not names.named(list(row), *names.IDS) else {}) | row
        rows.append(
            row | {"prediction": verdict.value, "confidence": verdict.votes / verdict.voters, "votes": verdict.votes}
        )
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
        return score_predictions(scoring)["metrics"]
