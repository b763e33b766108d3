"""Putting features of like length into batches."""

from collections.abc import Iterator, Sequence

from multicourse.finetune.kinds.features import Feature
from multicourse.models.batching import by_length


def cut_examples(features: Sequence[Feature]) -> int:
    return len({feature.example for feature in features if feature.is_cut})


def shared_out(features: Sequence[Feature], rows: int | None, tokens: int, rank: int, ranks: int) -> list[list[int]]:
    """A rank's batches of features of like length. The batches are the same for any number of ranks.

    Every rank gets equally many, so the last may be empty.
    """
    batches = list(by_length([len(feature.ids) for feature in features], rows, tokens))
    return [*batches, *[[]] * (-len(batches) % ranks)][rank::ranks]


def unit_batches(units: Sequence[Sequence[Feature]], rows: int | None, tokens: int) -> Iterator[list[Feature]]:
    """Batches that keep each unit's features together."""
    sizes = [len(unit) * max(len(feature.ids) for feature in unit) for unit in units]
    return ([feature for at in batch for feature in units[at]] for batch in by_length(sizes, rows, tokens))
