"""The options of `meta` and `fewshot`. Imports nothing heavy."""

import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from multicourse.config.settings import CommaList, Location, Settings, Several
from multicourse.config.training import Length, Precision, Seed
from multicourse.finetune.data.settings import ReadingSettings
from multicourse.finetune.multitask.settings import MixSettings

BASELINES = ("multiclass", "multitask")
SECOND_ORDER = ("maml", "anil")
STABILISERS = ("multi_step_loss", "learned_rates", "first_order_share")
EPISODE_OPTIONS = ("ways", "shots", "queries", "episodes", "dev_classes", "test_classes")
TASK_OPTIONS = ("sampling", "target", "batch_size", "dev_share", "dev_rows", "share_head", "task_weights", "resemble")


def _layers(item: str) -> str:
    if not re.fullmatch(r"embeddings|\d{1,4}(-\d{1,4})?", item.lower()):
        raise ValueError("write embeddings, a layer's number or a range such as 1-4")
    return item.lower()


class EpisodeSettings(Settings):
    """Episodes."""

    ways: Annotated[int, Field(ge=2, le=1000)] = 5
    """Classes in an episode."""
    shots: Annotated[int, Field(ge=1, le=1000)] = 5
    """Examples of each class to adapt on."""
    queries: Annotated[int, Field(ge=1, le=1000)] = 15
    """Other examples of each class to be tested on, or as many as it has left."""


class InnerSettings(Settings):
    """The inner loop."""

    inner_steps: Annotated[int, Field(ge=1, le=10_000)] | None = None
    """Steps of plain gradient descent on a task. Without it 5, or for `fewshot` as the model was trained."""
    inner_lr: PositiveFloat | None = None
    """The inner learning rate. Without it 0.001 for data sets, 0.01 for episodes, or for `fewshot` the model's."""
    freeze: CommaList[Annotated[str, AfterValidator(_layers)]] = []
    """Layers that the inner loop leaves alone, counted from 1 at the bottom, as in embeddings,1-4."""


class MetaSettings(InnerSettings, EpisodeSettings, MixSettings):
    """Meta-learning."""

    preset_package: ClassVar[str | None] = "multicourse.configs.meta"

    algorithm: Literal["maml", "fomaml", "reptile", "anil", "multiclass", "multitask"] = "fomaml"
    """maml and anil are second order. The last two are baselines for episodes, and have no inner loop."""
    data: Several[Location] = []
    """With --tasks, folders that hold the built-in tasks' files. Without, labelled files to draw episodes from."""
    tasks_per_step: Annotated[int, Field(ge=1, le=4096)] = 8
    """Tasks or episodes in an outer step, shared out over the devices."""
    sampling: Literal["uniform", "proportional", "mixed"] = "proportional"
    """How data sets are drawn. mixed is uniform at first, and then --target alone."""
    target: str | None = None
    """mixed only: the task, among --tasks, on which the run ends."""
    target_share: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """mixed only: the share of the run that --target has to itself."""
    multi_step_loss: bool = False
    """Take the query loss after every inner step. The earlier ones fade over the first half of the run."""
    learned_rates: bool = False
    """Learn an inner learning rate for each tensor and each step, starting from --inner-lr."""
    first_order_share: Annotated[float, Field(ge=0, le=1)] = 0
    """Order annealing: the share of the run, at its start, in which maml or anil is first order."""
    decay: Literal["linear", "cosine"] = "linear"
    """How the outer learning rate falls after the warm-up."""
    dev_classes: PositiveInt | None = None
    """Classes that are kept out of training, to choose the best step on. Without it 16%, and at least --ways."""
    test_classes: NonNegativeInt | None = None
    """Classes that the run never sees, for `fewshot` to score on. Without it 20%, and at least --ways."""
    episodes: Annotated[int, Field(ge=1, le=100_000)] = 100
    """Episodes of the dev classes in each evaluation."""

    @model_validator(mode="after")
    def _check_tasks(self) -> Self:
        if not (self.tasks or self.data):
            raise ValueError("Give --tasks, or with --data a labelled file to draw episodes from.")
        if self.tasks and self.algorithm in BASELINES:
            raise ValueError(f"--algorithm {self.algorithm} is a baseline for episodes. For --tasks, see `multitask`.")
        if self.tasks and (option := self.first_changed(*EPISODE_OPTIONS)):
            raise ValueError(f"{option} is for episodes, which are drawn from --data FILE when there are no --tasks.")
        if not self.tasks and (option := self.first_changed(*TASK_OPTIONS)):
            raise ValueError(f"{option} is for --tasks. Episodes are drawn evenly, and sized by --ways and --shots.")
        if (self.sampling == "mixed") != bool(self.target):
            raise ValueError("--sampling mixed ends on one task, which --target names. Give both or neither.")
        return self

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        name = self.algorithm
        if name in BASELINES and (option := self.first_changed(*STABILISERS, *InnerSettings.model_fields)):
            raise ValueError(f"{option} needs an inner loop, and --algorithm {name} has none.")
        if name == "reptile" and (option := self.first_changed("multi_step_loss", "learned_rates")):
            raise ValueError(f"{option} needs a query loss, and Reptile has none.")
        if name not in SECOND_ORDER and self.first_order_share:
            raise ValueError(f"--first-order-share delays the second order, and {name} is first order throughout.")
        if name == "anil" and self.freeze:
            raise ValueError("--freeze has nothing left to freeze: ANIL adapts only the head.")
        if self.recompute_activations:
            raise ValueError(
                "--recompute-activations would recompute with the starting weights, and not the adapted ones. "
                "To save memory, use --freeze, fewer --inner-steps, or fomaml with a low --micro-batch-size."
            )
        if self.precision == "fp16":
            raise ValueError("--precision fp16 would lose the inner gradients, which are not scaled. Use bf16 or fp32.")
        return self


class FewshotSettings(InnerSettings, EpisodeSettings, ReadingSettings):
    """The model and the examples."""

    model: Location
    """The encoder: a hub name, a model folder or one of our runs."""
    method: Literal["nil", "anil", "maml"] = "anil"
    """nil compares a text with the examples by cosine. anil trains a head on them, and maml the encoder too."""
    data: Several[Location] = []
    """Labelled files to draw episodes from, to score the encoder."""
    train: Several[Location] = []
    """In place of --data: a handful of labelled examples, to make a classifier from."""
    episodes: Annotated[int, Field(ge=2, le=1_000_000)] = 600
    """The number of episodes to score on."""
    unseen_by: Location | None = None
    """Leave out the classes that this `meta` run has seen. Without it, those that --model has."""
    seed: Seed = 0
    """Decides the episodes."""
    seq_len: Length | None = None
    """The most tokens in an input. Without it 512, within the model's limit."""
    precision: Precision = "auto"
    """auto takes bf16 where the hardware is fast at it, and otherwise fp32."""
    out: Location | None = None
    """With --train, the classifier's run folder. Without it, a new folder under runs/."""
    overwrite: bool = False
    """Replace the classifier that is in --out."""

    @model_validator(mode="after")
    def _check_purpose(self) -> Self:
        if bool(self.data) == bool(self.train):
            raise ValueError("Give either --data, to score the encoder on episodes, or --train, to make a classifier.")
        if self.data and self.out:
            raise ValueError("--out is for a classifier. To make one from this file, give it as --train.")
        if self.train and (option := self.first_changed(*EpisodeSettings.model_fields, "episodes", "unseen_by")):
            raise ValueError(f"{option} is for episodes of --data. A classifier learns from every row of --train.")
        if self.method == "nil" and (self.inner_steps or self.inner_lr or self.freeze):
            raise ValueError("--method nil has no inner loop. Choose anil or maml.")
        if self.method == "anil" and self.freeze:
            raise ValueError("--freeze has nothing left to freeze: --method anil adapts only the head.")
        if self.precision == "fp16" and self.method == "maml":
            raise ValueError("--precision fp16 would lose the inner gradients, which are not scaled. Use bf16 or fp32.")
        return self
