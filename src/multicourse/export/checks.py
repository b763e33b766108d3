"""An export counts only once its outputs have matched the original's, at several lengths and batch sizes."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from multicourse.errors import MulticourseError, first_line
from multicourse.finetune.kinds.features import Feature, Featurizer

Outputs = Callable[[Sequence[Feature]], np.ndarray]

LONGEST_CHECKED = 512  # tokens
# Of an output's error, as a share of the outputs' size. int8 gives a few hundredths, and a broken graph about 1.
TOLERANCES = {"fp32": 1e-3, "int8": 0.3}
TEXT = "On 3 May, Zoë's café in Oslo said that the soup was superb, and [SEP] the bread wasn't. 中文 "


def sample_batches(encoder: Featurizer) -> Iterator[list[Feature]]:
    """Single texts and pairs, from an empty one to a full input. The first batch has both, and padding."""
    (ids,), longest = encoder.all_ids([TEXT * LONGEST_CHECKED]), min(encoder.seq_len, LONGEST_CHECKED)
    for rows in ([(3, 4), (2,)], [(0,)], [(11,)], [(9, longest - 9)], [(40,), (7, 20), (1,), (25,), (longest // 2,)]):
        yield [encoder.framed(0, *(ids[start : start + size] for size in sizes)) for start, sizes in enumerate(rows, 1)]


def require_same_outputs(
    original: Outputs, ours: Featurizer, export: Outputs, theirs: Featurizer, weights: str
) -> float:
    """Each side makes its own inputs, so this checks the tokenizer too. Returns the largest error of a batch."""
    errors = []
    for rows, own_rows in zip(sample_batches(ours), sample_batches(theirs), strict=True):
        expected, inputs, own_inputs = original(rows), ours.arrays(rows), theirs.arrays(own_rows)
        shape = "a batch of {} x {} tokens".format(*inputs["input_ids"].shape)
        if not all(np.array_equal(inputs[name], own_inputs.get(name, ())) for name in inputs):
            raise MulticourseError("The exported tokenizer gives other tokens, so nothing was exported.")
        try:
            difference = export(own_rows) - expected
        except Exception as error:  # onnxruntime's have no base class of their own
            raise MulticourseError(f"The export fails on {shape}, so it was not kept: {first_line(error)}") from error
        real = inputs["attention_mask"] > 0 if expected.ndim == 3 else slice(None)  # what is at padding is never read
        errors.append(_size(difference[real]) / max(_size(expected[real]), 1))
        if not errors[-1] <= TOLERANCES[weights]:
            raise MulticourseError(
                f"In {weights}, the outputs for {shape} are off by {errors[-1]:.1%}, so nothing was exported."
            )
    return max(errors)


def _size(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values, dtype=float).mean()))
