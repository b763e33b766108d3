"""A probe on one layer: it learns on the training part, is chosen on the validation part, and scored on the test."""

import copy
import math
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier

PENALTIES = (1.0, 1e-1, 1e-2, 1e-3, 1e-4)  # times half the squared weights, added to the mean cross-entropy
MOST_EXACT_LOGITS = 5_000_000  # L-BFGS holds every row's logits, and reads all rows for each step
HIDDEN, BATCH = 100, 128
MOST_EPOCHS, PATIENCE, FEWEST_STEPS = 50, 3, 100
ROWS_AT_ONCE = 4096


def fit_probe(vectors: np.ndarray, labels: np.ndarray, sizes: Sequence[int], kind: str, seed: int) -> dict[str, float]:
    """The rows are part after part, of these `sizes`. `vectors` are standardised in place."""
    ends = np.cumsum(sizes)[:-1]
    train, validation, test = zip(np.split(vectors, ends), np.split(labels, ends), strict=True)
    _standardise(vectors, train[0])
    is_exact = kind == "linear" and sizes[0] * len(set(train[1])) <= MOST_EXACT_LOGITS
    hidden = (HIDDEN,) if kind == "mlp" else ()
    fits = _fit_by_lbfgs(*train) if is_exact else _fit_by_adam(train, validation, hidden, seed)
    best: dict[str, float] = {"validation": -1}
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        for penalty, model in fits:
            if (score := _accuracy(model, *validation)) > best["validation"]:  # a tie goes to the stronger penalty
                best = {"accuracy": _accuracy(model, *test), "validation": score, "penalty": penalty}
    return best


def majority_accuracy(train: Sequence[str], test: Sequence[str]) -> float:
    ((commonest, _),) = Counter(sorted(train)).most_common(1)
    return test.count(commonest) / len(test)


def _standardise(vectors: np.ndarray, train: np.ndarray) -> None:
    vectors -= train.mean(0, dtype=np.float64).astype(np.float32)
    spread = np.sqrt(np.einsum("ij,ij->j", train, train) / len(train))
    vectors /= np.where(spread > 1e-6, spread, np.inf)  # what is constant but for rounding becomes 0


def _fit_by_lbfgs(vectors: np.ndarray, labels: np.ndarray) -> Iterator[tuple[float, Any]]:
    model = LogisticRegression(warm_start=True, max_iter=200, tol=1e-3)
    for penalty in PENALTIES:
        yield penalty, model.set_params(C=1 / (penalty * len(labels))).fit(vectors, labels)


def _fit_by_adam(train: Any, validation: Any, hidden: tuple[int, ...], seed: int) -> Iterator[tuple[float, Any]]:
    """For each penalty, the model of its best epoch."""
    batch, classes = min(BATCH, len(train[1])), np.unique(train[1])
    passes = math.ceil(FEWEST_STEPS * batch / len(train[1]))  # a small set's epoch changes too little to stop on
    for penalty in PENALTIES[1:]:
        rng = np.random.RandomState(seed % 2**32)
        model = MLPClassifier(hidden, alpha=penalty * batch, batch_size=batch, random_state=rng)
        best, best_score, best_epoch = model, -1.0, 0
        for epoch in range(MOST_EPOCHS):
            for _ in range(passes):
                # scikit-learn makes a row of one-hot labels for each that it is given.
                for rows in np.array_split(rng.permutation(len(train[1])), math.ceil(len(train[1]) / ROWS_AT_ONCE)):
                    model.partial_fit(train[0][rows], train[1][rows], classes=classes)
            if (score := _accuracy(model, *validation)) > best_score:
                best, best_score, best_epoch = copy.deepcopy(model), score, epoch
            if epoch - best_epoch == PATIENCE:
                break
        yield penalty, best


def _accuracy(model: Any, vectors: np.ndarray, labels: np.ndarray) -> float:
    starts = range(0, len(labels), ROWS_AT_ONCE)
    predictions = np.concatenate([model.predict(vectors[start : start + ROWS_AT_ONCE]) for start in starts])
    return float((predictions == labels).mean())
