"""The options of `multitask`, and those that `meta` shares with it. Imports nothing heavy."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from multicourse.config.settings import CommaList, Location, NamedValues, Several
from multicourse.config.training import BatchSize, OptimiserSettings, Share
from multicourse.finetune.data.settings import ReadingSettings
from multicourse.finetune.model.settings import WindowSettings


class MixSettings(ReadingSettings, WindowSettings, OptimiserSettings):
    """The model and the tasks."""

    model: Location
    """The encoder: a hub name, a model folder or one of our runs."""
    tasks: CommaList[Location] = []
    """Any mix of built-in tasks, glue for the first eight, task files, and your own labelled files."""
    data: Several[Location] = []
    """Folders that hold the built-in tasks' files. Without any, their hub copies."""
    dev_share: Annotated[float, Field(gt=0, le=0.5)] | None = None
    """The share of a task's examples to hold out. Without it the task's dev set, or else about 10%."""
    dev_rows: PositiveInt | None = None
    """Score on at most so many of each dev set's examples, or queries for ranking."""
    lr: PositiveFloat | None = None
    """The peak learning rate. Without it, by the model's width."""
    epochs: Annotated[float, Field(gt=0, le=10_000)] | None = None
    """How often to read as many examples as all tasks have together. Without it 3, and more for small sets."""
    steps: PositiveInt | None = None
    """Replaces --epochs: the number of optimiser steps."""
    batch_size: BatchSize | None = None
    """Examples in a batch of one task; queries for ranking. Without it, 32."""
    candidates: Annotated[int, Field(ge=2)] = 8
    """ranking only: how many of a query's candidates a step compares, one of them relevant."""
    share_head: bool = False
    """Give tasks of one kind, with the same labels, a single head. For several domains of the same task."""
    task_weights: NamedValues[PositiveFloat] = {}
    """Multiply how often single tasks are drawn, as in race=5."""
    resemble: CommaList[Location] = []
    """Importance sampling: draw examples by how much they resemble the training texts of these files or tasks."""


class MultitaskSettings(MixSettings):
    """The mix."""

    preset_package: ClassVar[str | None] = "multicourse.configs.multitask"

    sampling: Literal["proportional", "uniform", "temperature"] = "proportional"
    """How a step's task is drawn. Proportional shuffles all tasks' batches together."""
    temperature: Annotated[float, Field(ge=0.1, le=100)] | None = None
    """Draw a task in proportion to its size to the power of 1 over this. Without it 2, for --sampling temperature."""
    pair_head: Literal["plain", "san"] = "plain"
    """The head that classifies pairs of texts: transformers' own, or the stochastic answer network."""
    task_dropout: NamedValues[Share] = {}
    """The dropout in single tasks' heads, as in mnli=0.3,cola=0.05."""
    optimizer: Literal["adamw", "adamax"] = "adamw"
    """Both take --beta1, --beta2, --epsilon and --weight-decay."""

    @model_validator(mode="before")
    @classmethod
    def _default_sampling(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {"sampling": "temperature"} | values if values.get("temperature") else values

    @model_validator(mode="after")
    def _check_mix(self) -> Self:
        if not self.tasks:
            raise ValueError("Give --tasks, as in --tasks mnli,stsb,reviews.csv.")
        if self.temperature and self.sampling != "temperature":
            raise ValueError(f"--temperature has no meaning with --sampling {self.sampling}.")
        return self
