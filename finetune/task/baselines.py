"""What a classifier has to beat: the commonest label, and a linear model on TF-IDF or on the frozen encoder."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
MOST_LABELS, MOST_TUNING_ROWS, ROWS_AT_ONCE = 500, 3000, 3000
FROZEN_LENGTH = 3
MOST_FEATURES = 50_000  # of words, and again of characters
SVM_COSTS, LOGISTIC_COSTS = (0.02, 0.1, 0.5, 2.5), (0.1, 1, 10, 100)  # scikit-learn's C, tried until dev gets worse

Vectors = Callable[[Sequence[Example]], Any]  # [examples, features]
Classifier = Callable[[Sequence[Example]], list[Prediction]]
Fit = Callable[[Sequence[Example]], Classifier]  # from training rows


class Linear(NamedTuple):
    """A baseline's features, which are fitted to the training rows, and the settings to try."""

    features: Callable[[Sequence[Example]], tuple[Any, Vectors]]
    model: Callable[..., Any]
    costs: Sequence[float]


class Tuned(NamedTuple):
    dev_score: float
    fit: Fit  # with the settings that gave that score


@dataclass
class Baselines:
    """They learn from the same rows as the model, and like it they are tuned on its dev rows."""

    task: Task
    train: Sequence[Example]
    dev: Sequence[Example]
    embed: Vectors  # the encoder before training
    fit_head: Fit | None = None  # the model's own start, which is another way to classify the frozen vectors

    def beside(self, examples: Sequence[Example], train: Sequence[Example] | None = None) -> dict[str, Any]:
        """What to add to the result on these examples of a model that has learned from `train`, if not ours."""
        task, train = self.task, train or self.train
        examples = [example for example in examples if example.target is not None]
        _, commonest = task.spec.baseline(train) or (None, None)
        found: dict[str, Any] = {
            "majority": {"metrics": scores(task, examples, [Prediction(commonest)] * len(examples))}
        }
        for name in self._tuned:
            classify, used = self.classifier(name, train), len(self._affordable(train))
            pieces = (examples[start : start + ROWS_AT_ONCE] for start in range(0, len(examples), ROWS_AT_ONCE))
            predictions = [prediction for piece in pieces for prediction in classify(piece)]
            interval = task.spec.breakdown(task, examples, predictions)["interval"]
            found[name] = {"metrics": scores(task, examples, predictions), "interval": interval}
            found[name] |= {"subset": used} if used < len(train) else {}
        return {"baselines": found}

    def classifier(self, name: str, train: Sequence[Example]) -> Classifier:
        """The baseline `tfidf` or `frozen`, tuned and then fitted to these rows."""
        return self._tuned[name].fit(self._affordable(train))

    @cached_property
    def _tuned(self) -> dict[str, Tuned]:
        from sklearn.linear_model import LogisticRegression
        from sklearn.svm import LinearSVC

        if len(self.task.labels) > MOST_LABELS:
            return {}
        train, dev = self._affordable(self.train), sample(self.dev, self.task.kind, 0, MOST_TUNING_ROWS)
        frozen = [self._tune(Linear(self._frozen, LogisticRegression, LOGISTIC_COSTS), train, dev)]
        if self.fit_head:
            frozen.insert(0, Tuned(self._headline(dev, self.fit_head(train)(dev)), self.fit_head))
        return {
            "tfidf": self._tune(Linear(_tfidf, LinearSVC, SVM_COSTS), train, dev),
            "frozen": max(frozen, key=lambda tuned: tuned.dev_score),
        }

    def _tune(self, baseline: Linear, train: Sequence[Example], dev: Sequence[Example]) -> Tuned:
        task, labels = self.task, found_labels(train)
        inputs, vectors = baseline.features(train)
        dev_inputs, trials = vectors(dev), []
        for cost in baseline.costs:
            logits = self._fit(baseline, cost, inputs, train, labels)
            rule = task.spec.decision_rule(task, labels, logits(dev_inputs), dev)
            trials.append((self._headline(dev, rule(logits(dev_inputs))), cost, logits, rule))
            if len(trials) > 2 and trials[-1][0] < trials[-2][0]:
                break
        score, cost, logits, rule = max(trials, key=lambda trial: trial[:2])

        def fit(rows: Sequence[Example]) -> Classifier:
            if rows == train:
                return lambda examples: rule(logits(vectors(examples)))
            own_inputs, own_vectors = baseline.features(rows)
            own_logits = self._fit(baseline, cost, own_inputs, rows, labels)
            return lambda examples: rule(own_logits(own_vectors(examples)))

        return Tuned(score, fit)

    def _headline(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> float:
        return scores(self.task, examples, predictions)[self.task.scored_by[0]]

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

        if not self.task.classes or len(labels) < 3 or not truth.any(0).all():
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

        centre = normalize(self.embed(train)).mean(0)

        def vectors(examples: Sequence[Example]) -> np.ndarray:
            return FROZEN_LENGTH * normalize(normalize(self.embed(examples)) - centre)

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
