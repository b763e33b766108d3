"""Importance sampling: draw the examples that resemble a target domain more often."""

from collections.abc import Sequence

import numpy as np

from multicourse.finetune.task.examples import Example

MOST_WEIGHT = 10  # times the mean. Without a limit, a few examples would be all that is trained on
MOST_FITTED = 20_000


def importance_weights(examples: Sequence[Example], targets: Sequence[Example]) -> np.ndarray:
    """How much likelier each text is in the target domain, with a mean of 1: a domain classifier's odds."""
    from sklearn.feature_extraction.text import HashingVectorizer
    from sklearn.linear_model import LogisticRegression

    vectorizer = HashingVectorizer(n_features=1 << 18, binary=True, alternate_sign=False)

    def vectors(rows: Sequence[Example]) -> object:
        return vectorizer.transform(" ".join(example.texts) for example in rows)

    own, wanted = (rows[:: -(-len(rows) // MOST_FITTED)] for rows in (examples, targets))
    domains = [0] * len(own) + [1] * len(wanted)
    classifier = LogisticRegression(class_weight="balanced", solver="liblinear", random_state=0)
    classifier.fit(vectors([*own, *wanted]), domains)
    parts = (examples[first : first + MOST_FITTED] for first in range(0, len(examples), MOST_FITTED))
    odds = np.exp(np.concatenate([classifier.decision_function(vectors(part)) for part in parts]))
    odds = np.minimum(odds, MOST_WEIGHT * odds.mean())
    return odds / odds.mean()


def resampled(weights: np.ndarray, offset: float) -> np.ndarray:
    """How often each is taken: its weight, rounded so that the errors cancel. `offset` is a draw from 0 to 1."""
    return np.diff(np.floor(np.concatenate([[0], weights.cumsum()]) + offset)).astype(int)
