"""The options of merging. Imports nothing heavy, so `--help` is quick."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from multicourse.config.settings import CommaList, Location, Settings, Several

MOST_MEMBERS = 1000


class MergeSettings(Settings):
    """The soup."""

    positional: ClassVar[str | None] = "models"

    models: Annotated[Several[Location], Field(min_length=1)]
    """Hub names, model folders, runs or checkpoints. A folder of ingredients, of checkpoints or of models stands for
    all that it holds, and so does a lone `finetune --seeds` run."""
    method: Literal["uniform", "weighted", "greedy", "learned"] = "uniform"
    """weighted takes --weights, or else favours the higher scores. greedy adds the members, best first, while the
    score rises. learned fits the weights by gradient."""
    weights: CommaList[NonNegativeFloat] = []
    """One for each member, as in 1,2,3. They are scaled to add up to 1, and imply --method weighted."""
    temperature: PositiveFloat = 1.0
    """weighted by score: a member that is better by so many standard deviations gets e times the weight."""
    passes: PositiveInt = 25
    """learned: the most passes over the choosing split."""
    encoder_only: bool = False
    """Merge only the encoders, and leave out all heads. For models that were fine-tuned on different tasks."""
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The type of the saved weights. auto is the members' own, or fp32 if they differ. Sums are in fp32 or more."""
    out: Location | None = None
    """The folder to write, which is itself a Hugging Face model. Without it, a new one under runs/."""
    overwrite: bool = False
    """Replace the soup that is already in --out."""

    @property
    def chooses_by_score(self) -> bool:
        return self.method != "uniform" and not self.weights

    @classmethod
    def implied_by(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {"method": "weighted"} if values.get("weights") else {}

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if self.weights and self.method != "weighted":
            raise ValueError(f"--method {self.method} sets its own weights. Leave out --weights, or the method.")
        for name, method in (("temperature", "weighted"), ("passes", "learned")):
            is_given = getattr(self, name) != MergeSettings.model_fields[name].default
            if is_given and not (self.method == method and self.chooses_by_score):
                raise ValueError(f"--{name} is only for --method {method}, choosing by score.")
        if self.weights and not any(self.weights):
            raise ValueError("--weights are all 0.")
        return self
