"""The options that say how a model reads long texts. Imports nothing heavy, so `--help` is quick."""

from pydantic import NonNegativeInt, PositiveInt

from multicourse.config.settings import Settings
from multicourse.config.training import Length
from multicourse.finetune.task.kind import LongTexts


class WindowSettings(Settings):
    """Long texts. Without these options, a model reads as it did in training."""

    seq_len: Length | None = None
    """The most tokens in an input. Longer texts are read in windows, or for ranking cut.
    Without it, the task's own, or else 384 for qa and 512 for the rest, within the model's limit."""
    long_texts: LongTexts | None = None
    """For a text's labels or number: read a long text in windows, or cut it. Without it windows, but GLUE is cut."""
    overlap: NonNegativeInt | None = None
    """Tokens that a window shares with the next, at most half of its text. Without it, 128."""
    max_answer_tokens: PositiveInt | None = None
    """qa only: the longest answer to give. Without it, 30."""
