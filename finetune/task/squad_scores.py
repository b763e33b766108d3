"""Exact match and F1 as SQuAD's official scripts define them, from 0 to 100, and the best no-answer threshold."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from statistics import fmean

from multicourse.finetune.task.examples import Example, Prediction

PUNCTUATION = str.maketrans("", "", string.punctuation)
ARTICLES = re.compile(r"\b(?:an?|the)\b")


def normalised(answer: str) -> list[str]:
    return ARTICLES.sub(" ", answer.lower().translate(PUNCTUATION)).split()


def mark(example: Example, answer: str | None, *, abstains: bool) -> tuple[float, float]:
    """Exact match and F1 against the closest reference. None is a missing prediction.

    The two official scripts differ on references that normalise to nothing. `abstains` chooses that of 2.0.
    """
    if answer is None:
        return 0, 0
    words, references = normalised(answer), [normalised(reference.text) for reference in example.target]
    if abstains:
        references = list(filter(None, references)) or [[]]
        if not (words and references[0]):
            return (float(words == references[0]),) * 2
    shared = [((Counter(words) & Counter(other)).total(), len(words) + len(other)) for other in references]
    return float(words in references), max((2 * both / total for both, total in shared if both), default=0)


def answer_scores(
    examples: Sequence[Example], predictions: Sequence[Prediction], *, abstains: bool
) -> dict[str, float]:
    pairs = list(zip(examples, predictions, strict=True))
    marks = [mark(example, prediction.value, abstains=abstains) for example, prediction in pairs]
    scores = _means(marks, "")
    if abstains:
        for prefix, answerable in (("HasAns_", True), ("NoAns_", False)):
            if part := [
                own for own, example in zip(marks, examples, strict=True) if bool(example.target) == answerable
            ]:
                scores |= _means(part, prefix) | {f"{prefix}total": len(part)}
        if all("no_answer_score" in prediction.details for prediction in predictions):
            scores |= _best_thresholds(pairs)
    return scores


def _means(marks: Sequence[tuple[float, float]], prefix: str) -> dict[str, float]:
    exact, f1 = zip(*marks, strict=True)
    return {f"{prefix}exact": 100 * fmean(exact), f"{prefix}f1": 100 * fmean(f1)}


def _best_thresholds(pairs: Sequence[tuple[Example, Prediction]]) -> dict[str, float]:
    """Starting from no answers at all, answer more and more. A threshold lies midway between two scores."""
    ordered = sorted(pairs, key=lambda pair: pair[1].details["no_answer_score"])
    steps = [(score, list(tied)) for score, tied in groupby(ordered, lambda pair: pair[1].details["no_answer_score"])]
    above = [score for score, _ in steps[1:]] + [steps[-1][0] + 2]
    best: dict[str, float] = {}
    for index, name in enumerate(("exact", "f1")):
        total = highest = sum(mark(example, "", abstains=True)[index] for example, _ in pairs)
        threshold = steps[0][0] - 1
        for (score, tied), following in zip(steps, above, strict=True):
            for example, prediction in tied:
                total += mark(example, prediction.details["best_answer"], abstains=True)[index]
                total -= mark(example, "", abstains=True)[index]
            if total > highest:
                highest, threshold = total, (score + following) / 2
        best |= {f"best_{name}": 100 * highest / len(pairs), f"best_{name}_thresh": threshold}
    return best
