"""What a classifier has to beat: the commonest label, and a linear model on TF-IDF or on the frozen encoder."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from multicourse.finetune.task.examples import Example, Prediction
from multicourse.finetune.task.labels import found_labels, labels_of
from multicourse.finetune.task.metrics import scores
from multicourse.finetune.task.subsets import sample, subset
from multicourse.finetune.task.task import Task

TITLES = {"majority": "the commonest label", "tfidf": "TF-IDF", "frozen": "the frozen encoder"}
# A linear baseline learns from a subset where the training rows exceed one of these, so that it takes seconds.
MOST_ROWS, MOST_CHARACTERS, MOST_ROWS_TIMES_LABELS = 20_000, 3_000_000, 2_500_000
MOST_LABELS, MOST_TUNING_ROWS = 500, 3000
FROZEN_LENGTH = 3
MOST_FEATURES = 50_000  # of words, and again of characters
SVM_COSTS, LOGISTIC_COSTS = (0.02, 0.1, 0.5, 2.5), (0.1, 1, 10, 100)  # scikit-learn's C, tried until dev gets worse

Vectors = Callable[[Sequence[Example]], Any]  # [examples, features]
Classifier = Callable[[Sequence[Example]], list[Prediction]]


class Linear(NamedTuple):
    """A baseline's features, which are fitted to the training rows, and the settings to try."""

    features: Callable[[Sequence[Example]], tuple[Any, Vectors]]
    model: Callable[..., Any]
    costs: Sequence[float]


@dataclass
class Baselines:
    """They learn from the model's training rows, and like it they are tuned on its dev rows."""

    task: Task
    train: Sequence[Example]
    dev: Sequence[Example]
    embed: Vectors  # the encoder before training
    _embedded: dict[tuple[str, ...], np.ndarray] = field(default_factory=dict)

    def beside(self, examples: Sequence[Example], *, with_dev: bool = False) -> dict[str, Any]:
        """What to add to the model's result on these examples. `with_dev` says that it learned from dev too."""
        task = self.task
        if not (task.spec.has_classes or task.spec.has_label_sets):
            return {}
        examples = [example for example in examples if example.target is not None]
        train = [*self.train, *self.dev] if with_dev else self.train
        _, commonest = task.spec.baseline(train) or (None, None)
        found: dict[str, Any] = {
            "majority": {"metrics": scores(task, examples, [Prediction(commonest)] * len(examples))}
        }
        rows = self._affordable(train)
        for name, (classify, refitted) in self._tuned.items():
            predictions = (refitted(rows) if with_dev else classify)(examples)
            interval = task.spec.breakdown(task, examples, predictions)["interval"]
            found[name] = {"metrics": scores(task, examples, predictions), "interval": interval}
            found[name] |= {"subset": len(rows)} if len(rows) < len(train) else {}
        return {"baselines": found}

    @cached_property
    def _tuned(self) -> dict[str, tuple[Classifier, Callable[[Sequence[Example]], Classifier]]]:
        from sklearn.linear_model import LogisticRegression
        from sklearn.svm import LinearSVC

        if len(self.task.labels) > MOST_LABELS:
            return {}
        linear = {
            "tfidf": Linear(_tfidf, LinearSVC, SVM_COSTS),
            "frozen": Linear(self._frozen, LogisticRegression, LOGISTIC_COSTS),
        }
        return {name: self._tune(baseline) for name, baseline in linear.items()}

    def _tune(self, baseline: Linear) -> tuple[Classifier, Callable[[Sequence[Example]], Classifier]]:
        """The best on dev, and a way to fit it to other rows with the same settings."""
        task, train = self.task, self._affordable(self.train)
        dev, labels = sample(self.dev, task.kind, 0, MOST_TUNING_ROWS), found_labels(train)
        inputs, vectors = baseline.features(train)
        dev_inputs, trials = vectors(dev), []
        for cost in baseline.costs:
            logits = self._fit(baseline, cost, inputs, train, labels)
            rule = task.spec.decision_rule(task, labels, logits(dev_inputs), dev)
            trials.append((scores(task, dev, rule(logits(dev_inputs)))[task.scored_by[0]], cost, logits, rule))
            if len(trials) > 2 and trials[-1][0] < trials[-2][0]:
                break
        _, cost, logits, rule = max(trials, key=lambda trial: trial[:2])

        def refitted(rows: Sequence[Example]) -> Classifier:
            inputs, vectors = baseline.features(rows)
            logits = self._fit(baseline, cost, inputs, rows, labels)
            return lambda examples: rule(_in_chunks(logits, vectors, examples))

        return lambda examples: rule(_in_chunks(logits, vectors, examples)), refitted

    def _fit(
        self, baseline: Linear, cost: float, inputs: Any, train: Sequence[Example], labels: Sequence[str]
    ) -> Callable[[Any], np.ndarray]:
        """From inputs to logits [examples, labels]. Rare labels weigh more, unless accuracy is the aim."""
        weights = None if self.task.scored_by[0] in ("accuracy", "micro_f1") else "balanced"
        sets = [set(labels_of([example])) for example in train]
        truth = np.array([[label in found for label in labels] for found in sets])

        def fitted(targets: np.ndarray) -> Callable[[Any], np.ndarray]:
            if (targets == targets[0]).all():
                return lambda rows: np.full(rows.shape[0], 1.0 if targets[0] else -1.0)
            with warnings.catch_warnings(action="ignore"):  # that the loosest setting has not converged
                model = baseline.model(C=cost, class_weight=weights, tol=1e-3, max_iter=300, random_state=0)
                return model.fit(inputs, targets).decision_function

        if self.task.spec.has_label_sets or len(labels) < 3 or not truth.any(0).all():
            each = list(map(fitted, truth.T))
            return lambda rows: np.stack([logits(rows) for logits in each], 1)
        return fitted(truth.argmax(1))

    def _affordable(self, train: Sequence[Example]) -> list[Example]:
        characters = fmean(sum(map(len, example.texts)) for example in train)
        most = min(MOST_ROWS, MOST_CHARACTERS / characters, MOST_ROWS_TIMES_LABELS / len(self.task.labels))
        return subset(train, self.task.kind, 0, fraction=most / len(train) if most < len(train) else None)

    def _frozen(self, train: Sequence[Example]) -> tuple[Any, Vectors]:
        """Centred and of one length, so that the same settings suit every encoder."""
        from sklearn.preprocessing import normalize

        def raw(examples: Sequence[Example]) -> np.ndarray:
            if new := {example.texts: example for example in examples if example.texts not in self._embedded}:
                self._embedded.update(zip(new, self.embed(list(new.values())), strict=True))
            return normalize([self._embedded[example.texts] for example in examples])

        centre = raw(train).mean(0)

        def vectors(examples: Sequence[Example]) -> np.ndarray:
            return FROZEN_LENGTH * normalize(raw(examples) - centre)

        return vectors(train), vectors


def _tfidf(train: Sequence[Example]) -> tuple[Any, Vectors]:
    """Words and pairs of words, and 2 to 5 characters. A pair of texts has those of each, and those that they share."""
    from scipy.sparse import csr_matrix, hstack
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_union

    shared = {"sublinear_tf": True, "max_features": MOST_FEATURES}
    union = make_union(
        TfidfVectorizer(token_pattern=r"\w+|\S", ngram_range=(1, 2), **shared),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), **shared),
    )

    def vectors(examples: Sequence[Example], transform: Callable[[list[str]], Any] = union.transform) -> Any:
        rows = transform([text for example in examples for text in example.texts]).tocsr()
        if len(examples[0].texts) == 1:
            return rows
        both = rows[::2].multiply(rows[1::2])
        return hstack([rows[::2], rows[1::2], both.sqrt(), csr_matrix(both.sum(1))], "csr")

    return vectors(train, union.fit_transform), vectors


def _in_chunks(logits: Callable[[Any], np.ndarray], vectors: Vectors, examples: Sequence[Example]) -> np.ndarray:
    starts = range(0, len(examples), MOST_TUNING_ROWS)
    return np.concatenate([logits(vectors(examples[start : start + MOST_TUNING_ROWS])) for start in starts])


def defeats(result: Mapping[str, Any], metric: str) -> str | None:
    """A sentence about the baselines that score higher than the model, if any does."""
    score = result["metrics"][metric]
    others = {name: baseline["metrics"][metric] for name, baseline in result.get("baselines", {}).items()}
    if not (better := [f"{TITLES[name]} ({other:.4f})" for name, other in others.items() if other > score]):
        return None
    is_close = "interval" in result and max(others.values()) <= result["interval"][1]
    doubt = ", though within its interval" if is_close else ""
    return f"With {metric} {score:.4f}, the model loses to {' and '.join(better)}{doubt}."
