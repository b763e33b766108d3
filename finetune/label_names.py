"""A label's name as one more example of its class, where the name says what the class is about."""

import re
from collections.abc import Sequence

from multicourse.finetune.model.fitting import FittedHead, Vectors
from multicourse.finetune.task.examples import Example

MOST_CHECKED = 200
LEAST_WORDY = 0.9  # the share of names that must hold a word. Among many, one such as w2 means something too
LEAST_LEAD = 0.75  # a name's own class must beat this share of the others on average. A meaningless name's beats half


def named_classes(labels: Sequence[str]) -> list[Example]:
    """A row for each label, with its name as the text. There are none if the names are codes, such as LABEL_3."""
    texts = [" ".join(re.sub(r"[_.-]|(?<=[a-z])(?=[A-Z])", " ", label).split()) for label in labels]
    words = [tuple(re.findall(r"[^\W\d]{2,}", text)) for text in texts]
    if sum(map(bool, words)) < LEAST_WORDY * len(labels) or len(set(words)) <= len(labels) / 2:
        return []
    return [Example((text,), label, "the labels' names") for text, label in zip(texts, labels, strict=True)]


def has_telling_names(labels: Sequence[str], vectors: Vectors, rows: Sequence[Example]) -> bool:
    """Whether a head that has seen only the rows tends to give each name its own label. People's names fail this."""
    if not (names := named_classes(labels)):
        return False
    head = FittedHead.fit(labels, vectors, rows)
    checked = range(0, len(names), -(-len(names) // MOST_CHECKED))
    logits = head.logits(vectors([names[at] for at in checked]))
    beaten = (logits < logits[range(len(checked)), checked][:, None]).sum(1)
    return bool(beaten.mean() >= LEAST_LEAD * (len(names) - 1))
