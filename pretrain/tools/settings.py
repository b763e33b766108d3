"""The options of the commands around a pretraining run. Imports nothing heavy, so `--help` is quick."""

from typing import Annotated, ClassVar

from pydantic import Field, PositiveFloat, PositiveInt

from multicourse.config.settings import CommaList, Location, Settings, Several
from multicourse.config.training import BatchSize, Length, Precision, RunSettings, Seed, Share
from multicourse.pretrain.settings import CompileSettings


class IngredientsSettings(RunSettings, CompileSettings):
    """The branches. What is not given here is as in the parent run."""

    supersedes: ClassVar[dict[str, str]] = {"steps": "train_minutes"}

    from_: Location
    """The pretraining run to branch, finished or not, or one of its checkpoints."""
    step: PositiveInt | None = None
    """The checkpoint's step. Without it, the newest that is sound when the first job starts."""
    only: CommaList[str] = []
    """The ingredients to train: numbers from 1 to 14, or losses joined as in re-mlm+re-rtd. `none` and `all` are the
    two controls. Without it, the 14."""
    steps: PositiveInt | None = None
    """Optimiser steps for each ingredient. Without it, a tenth of those before the branch."""
    train_minutes: PositiveFloat | None = None
    """Replaces --steps: each ingredient's schedule is fitted to this much time."""
    lr: PositiveFloat | None = None
    """Each ingredient's peak learning rate. Without it, a third of the parent's."""
    warmup: Share | None = None
    """The share of an ingredient's steps over which the learning rate rises."""
    distinct_text: bool = False
    """Shuffle the corpus anew for each ingredient. Otherwise all read the same text, and differ only in losses."""
    seed: Seed | None = None
    """Decides the data order, the corruptions and dropout. With the parent's, the text goes on where it stopped."""
    batch_size: BatchSize | None = None
    """Sequences in a step, over all devices."""
    seq_len: Length | None = None
    """Tokens in a sequence, special ones included."""
    dropout: Share | None = None
    """The rate of every dropout."""
    corpus: Several[Location] = []
    """The corpus, if it has moved or you want another."""
    own_courses: CommaList[str] = []
    """The parent's courses of your own, as module:Class. A run folder alone never decides what code is imported."""


class DetectSettings(Settings):
    """What to read."""

    positional: ClassVar[str | None] = "text"

    text: Annotated[Several[str], Field(min_length=1)]
    """One or more texts, each in quotes."""
    model: Location
    """A finished run, its encoder folder, or an ELECTRA discriminator."""
    threshold: Annotated[float, Field(gt=0, lt=1)] = 0.3
    """Flag a token from this probability up."""
    precision: Precision = "fp32"
    """The precision to run the model in."""
