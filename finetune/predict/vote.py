"""`multicourse vote`: the majority of several files' predictions. It needs no model, and imports no torch."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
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
from multicourse.finetune.task.squad_scores import normalised
from multicourse.io.atomic import require_free, write_json
from multicourse.io.cells import as_label, label_key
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
            name: (len(own), fsum(ballot.confidence or 0 for ballot in own) * is_confident)
            for name, own in groups.items()
        }
        return max(sorted(merits), key=merits.__getitem__)

    groups = _grouped(ballots, key)
    best, sizes = groups[winner(groups)], Counter(map(len, groups.values()))
    pairs = sum(comb(len(own), 2) for own in groups.values())
    return Verdict(winner(_grouped(best, str)), len(best), len(ballots), pairs, sizes[len(best)] > 1)


def answer_key(answer: str) -> str:
    return " ".join(normalised(answer))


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
        key: [own for member in members if (own := member.ballots.get(key)) and (is_qa or own.value.strip())]
        for key in ids
    }
    if blank := [key for key in ids if not cast[key]]:
        raise InputError(f"No member has a label for {shown(blank)}.")
    missing = _missing(members, ids, is_qa)
    is_scored = bool(settings.data or settings.task)
    # A missing answer counts as wrong. Labels are scored only when all are there.
    whole = [path for path in scored if is_qa or str(path) not in missing]
    scores = {str(path): _scored(path, settings, settings.prediction_field) for path in whole if is_scored}
    verdicts = {key: decide(cast[key], answer_key if is_qa else _label_key) for key in ids}
    if is_qa and out.suffix.lower() == ".json":
        out.parent.mkdir(parents=True, exist_ok=True)
        write_json(out.with_suffix(".confidences.json"), {key: own.votes / own.voters for key, own in verdicts.items()})
        write_json(out, {key: own.value for key, own in verdicts.items()})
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


def _label_key(label: str) -> str:
    return label_key(as_label(label) or label)


def _require_matching(members: Sequence[Voter]) -> None:
    first = members[0]
    for member in members[1:]:
        if member.ballots.keys().isdisjoint(first.ballots):
            raise InputError(f"{member.name} shares no id with {first.name}. Are they for the same examples?")
        if not (first.has_ids and member.has_ids) and member.ballots.keys() != first.ballots.keys():
            counts = f"{member.name} has {len(member.ballots):,} rows, and {first.name} {len(first.ballots):,}"
            raise InputError(f"{counts}. Without ids in both, they cannot be matched.")
        for key in member.ballots.keys() & first.ballots.keys():
            one, other = first.ballots[key].row, member.ballots[key].row
            for name in one.keys() & other.keys() & names.USUAL:
                is_text = isinstance(one[name], str) and isinstance(other[name], str) and " " in one[name].strip()
                if is_text and one[name].lstrip("'").split() != other[name].lstrip("'").split():
                    raise InputError(f'{member.name} has another "{name}" than {first.name} for {key}.')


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
    contested = [own for own in verdicts if own.voters > 1]
    return {
        "unanimous": fmean(own.votes == own.voters for own in contested) if contested else 0,
        "pairwise": sum(own.agreeing_pairs for own in contested)
        / max(sum(comb(own.voters, 2) for own in contested), 1),
        "ties": sum(own.was_tied for own in contested),
    }


def _write_table(out: Path, verdicts: dict[str, Verdict], cast: dict[str, list[Ballot]], has_ids: bool) -> None:
    rows, columns = [], defaultdict[str, set[type]](set)
    for key, verdict in verdicts.items():
        own = cast[key][0].row
        row = {name: value for name, value in own.items() if name not in OF_ONE_MEMBER and "probability_" not in name}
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
