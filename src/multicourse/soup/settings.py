"""The options of `soup`. Imports nothing heavy, so `--help` is quick."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from multicourse.config.settings import CommaList, Location, NamedValues, Settings, Several
from multicourse.config.training import Precision, Seed
from multicourse.finetune.data.settings import ReadingSettings

MOST_MEMBERS = 1000
RECIPE, RECIPE_FORMAT = "soup.json", 1


class MergeSettings(Settings):
    """The soup."""

    positional: ClassVar[str | None] = "models"

    models: Annotated[Several[Location], Field(min_length=1)]
    """Hub names, model folders, runs or checkpoints. A folder of ingredients, of checkpoints or of models means all
    that it holds, and so does a lone `finetune --seeds` run."""
    method: Literal["uniform", "weighted", "greedy", "learned"] = "uniform"
    """weighted takes --weights, or else favours the higher scores. greedy adds the members, best first, while the
    score rises. learned fits the weights by gradient."""
    weights: CommaList[NonNegativeFloat] = []
    """A weight for each member, as in 1,2,3. They are scaled to add up to 1, and imply --method weighted."""
    temperature: PositiveFloat = 1.0
    """For weighted: a member that scores higher by this many standard deviations gets e times the weight."""
    passes: PositiveInt = 25
    """For learned: the most passes over the choosing split."""
    encoder_only: bool = False
    """Merge only the encoders, and leave out all heads. For models that were fine-tuned on different tasks."""
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The type of the saved weights. auto is the members' own, or fp32 if they differ. Sums are in fp32 or more."""
    out: Location | None = None
    """The folder to write, which is itself a Hugging Face model. Unfinished scoring there is resumed. Without it, a new
    folder under runs/."""
    overwrite: bool = False
    """Replace the soup that is already in --out."""

    @property
    def chooses_by_score(self) -> bool:
        return self.method != "uniform" and not self.weights

    @model_validator(mode="before")
    @classmethod
    def _default_method(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {"method": "weighted"} | values if values.get("weights") else values

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if self.weights and self.method != "weighted":
            raise ValueError(f"--method {self.method} sets its own weights. Leave out --weights, or the method.")
        for name, method in (("temperature", "weighted"), ("passes", "learned")):
            if self.first_changed(name) and not (self.method == method and self.chooses_by_score):
                raise ValueError(f"--{name} is only for --method {method}, choosing by score.")
        if self.weights and not any(self.weights):
            raise ValueError("--weights are all 0.")
        return self


class SoupSettings(MergeSettings, ReadingSettings):
    """Scoring. Where scores are needed and no data is named, the corpus is that of the first member's run."""

    corpus: Several[Location] = []
    """Score on this corpus's held-out text: by detection for our encoders, and by filling masks for a masked model."""
    unseen: bool = False
    """No member was trained on --corpus, so score on its main part, and not on the little that it holds out."""
    task: Location | None = None
    """Score on this built-in task or YAML file. Members that have no head for it are fine-tuned first."""
    data: Location | None = None
    """A labelled file to score on, the task's folder, or a hub data set as NAME[:CONFIG]."""
    train: Several[Location] = []
    """Labelled files on which to fine-tune each member and trial soup before it is scored."""
    finetune: NamedValues[str] = {}
    """Options for that fine-tuning, as in epochs=1,shots=500."""
    metric: str | None = None
    """One of the task's metrics, or `loss` for a corpus. Without it, the task's first, or the AUC or accuracy."""
    sample: Annotated[int, Field(ge=2)] | None = None
    """The most examples to score on. Without it 1,024 sequences of a corpus, or all of a task's dev set."""
    report_share: Annotated[float, Field(ge=0, le=0.9)] = 0.5
    """The share of the examples that has no part in choosing the weights, and so gives an unbiased score."""
    seed: Seed = 0
    """Decides a task's --sample, and the fine-tuning."""
    precision: Precision = "fp32"
    """The precision to score in. Half precision may be too coarse to tell the members apart."""

    @property
    def names_a_task(self) -> bool:
        return bool(self.task or self.data or self.train)

    @property
    def is_scored(self) -> bool:
        return bool(self.corpus or self.names_a_task or self.chooses_by_score or self.metric or self.sample)

    @model_validator(mode="after")
    def _check_scoring(self) -> Self:
        if self.corpus and self.names_a_task:
            raise ValueError("Score on a --corpus or on a task, not on both.")
        if self.unseen and not self.corpus:
            raise ValueError("--unseen needs a --corpus.")
        if self.encoder_only and self.is_scored and not self.names_a_task:
            raise ValueError("--encoder-only leaves no head to score on a corpus. Give a --task, or --train.")
        if self.finetune and not self.names_a_task:
            raise ValueError("--finetune needs a --task, or your own file with --train.")
        return self
