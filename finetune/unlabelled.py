"""--unlabelled: the trained model or a teacher labels the texts, and its answers are learned from noisy copies."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from multicourse.console import say
from multicourse.errors import InputError
from multicourse.finetune.data.columns import find_columns
from multicourse.finetune.data.labelled import ExampleReader
from multicourse.finetune.data.table import open_file
from multicourse.finetune.kinds.features import Feature
from multicourse.finetune.settings import FinetuneSettings
from multicourse.finetune.task.examples import Example, Prediction
from multicourse.finetune.task.findings import text_key
from multicourse.finetune.task.subsets import sample
from multicourse.finetune.task.task import Task
from multicourse.io.text import refuse

MOST_TEXTS, MOST_TAUGHT_TEXTS = 20_000, 200_000
DROPPED_SHARE, FEWEST_TOKENS = 0.15, 3


def read_unlabelled(settings: FinetuneSettings, task: Task, labelled: Sequence[Example]) -> list[Example]:
    """Each text once. Those that are also `labelled` are left out, so that none is trained on and then scored."""
    if not (task.spec.has_classes or settings.teacher):
        remedy = "Leave it out, or give a --teacher." if task.has_labels else "Leave it out."
        raise InputError(f"By itself, --unlabelled is for classification, and this is {task.kind}. {remedy}")
    texts, hint = dict[int, Example](), task.as_hint()
    for location in settings.unlabelled:
        table = open_file(location, settings, hint, labelled=False)
        columns = find_columns(table, settings, hint, task.spec, labelled=False)
        examples = map(ExampleReader(table.name, columns, task.spec, hint).example, table.read(refuse))
        texts |= {text_key(example): example for example in examples if all(map(str.strip, example.texts))}
    known = set(map(text_key, labelled))
    if not (new := [example for key, example in texts.items() if key not in known]):
        raise InputError(f"--unlabelled {settings.unlabelled[0]} has no text that is not among the labelled rows.")
    drawn = sample(new, task.kind, 0, MOST_TAUGHT_TEXTS if settings.teacher else MOST_TEXTS)
    say(f"Unlabelled texts: {len(texts):,}, of which {len(new):,} are new and {len(drawn):,} will be learned from.")
    return drawn


def soft_targets(
    rows: Sequence[Example], labels: Sequence[str], answers: Mapping[int, Prediction], power: float
) -> np.ndarray:
    """A distribution over the labels for each row: its own label, or the probabilities of its answer to a power."""
    targets = (np.array([row.target for row in rows])[:, None] == np.array(labels)).astype(np.float32)
    for target, row in zip(targets, rows, strict=True):
        if answer := answers.get(text_key(row)):
            target[:] = answer.probabilities**power
    return targets / targets.sum(1, keepdims=True)


def with_dropped_tokens(feature: Feature, key: int, special: Sequence[int]) -> Feature:
    """The key alone decides which, so a resumed run and any number of ranks agree."""
    is_special = np.isin(feature.ids, special)
    kept = is_special | (np.random.default_rng(key).random(len(is_special)) >= DROPPED_SHARE)
    if (kept & ~is_special).sum() < FEWEST_TOKENS - 1 or (~is_special).sum() < FEWEST_TOKENS:
        return feature
    return replace(feature, ids=feature.ids[kept], second=int(kept[: feature.second].sum()))
