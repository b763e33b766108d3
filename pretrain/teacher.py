"""--teacher: what its student's card says of it, and how the two compare in size, speed and --check."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import metadata_load
from torch import nn
from yaml import YAMLError

from multicourse.courses.sequences import vocabulary_of
from multicourse.models.folder import locate, model_file
from multicourse.pretrain.check import Check
from multicourse.pretrain.corpus.packing import SPECIALS, sample_texts
from multicourse.pretrain.corpus.store import Corpus
from multicourse.pretrain.model.networks import Networks
from multicourse.pretrain.model.vectors import Items, all_vectors

TIMED_TOKENS, ROUNDS = 4096, 3


def describe_teacher(location: str, weights: int) -> dict[str, Any]:
    """For the run's record. A model gets shared, and a local path should not go with it."""
    path, card = Path(location).expanduser(), model_file(locate(location), "README.md")
    try:
        licence = (metadata_load(card) or {}).get("license") if card else None
    except (ValueError, YAMLError):
        licence = None
    return {"name": path.resolve().name if path.exists() else location, "licence": licence, "weights": weights}


def compare_with_teacher(
    student: Networks, teachers_weights: int, corpus: Corpus, check: Check | None, length: int
) -> dict[str, Any]:
    """The two take turns at the same held-out texts, and each counts with its fastest turn."""
    assert student.teacher is not None
    blueprint = student.blueprint
    alone = replace(blueprint, encoder=blueprint.teacher, sharing="none", teacher=None, auxiliary=())
    (teacher := Networks(alone)).discriminator = student.teacher
    texts = sample_texts(corpus.sources, length - SPECIALS, TIMED_TOKENS, held_out=True)
    items, both = Items.of_texts(texts, length, vocabulary_of(blueprint.tokenizer)), [student, teacher]
    seconds = [[_seconds(each, items) for each in both] for _ in range(ROUNDS)]
    ours, theirs = map(min, zip(*seconds, strict=True))
    figures = {"weights": [count_weights(student.discriminator), teachers_weights], "speed": [theirs / ours, 1.0]}
    if check:
        figures["check"] = [check.score(all_vectors(each, check.items)) for each in both]
    return figures


def count_weights(encoder: nn.Module) -> int:
    """As exported, where the two tables of disentangled embeddings are one."""
    return sum(weight.numel() for name, weight in encoder.named_parameters() if ".delta." not in name)


def _seconds(networks: Networks, items: Items) -> float:
    started = time.perf_counter()
    all_vectors(networks, items)
    return time.perf_counter() - started
