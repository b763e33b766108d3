"""The options of `probe` and `similarity`. Imports nothing heavy, so `--help` is quick."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from multicourse.config.settings import CommaList, Encoding, Location, Settings, Several
from multicourse.config.training import Length, Precision, Seed
from multicourse.finetune.meta.settings import InnerSettings

MOST_ROWS = 1_000_000


class LayerSettings(Settings):
    """Reading sentences."""

    pooling: Literal["mean", "first"] = "mean"
    """A sentence's vector in a layer: the mean of its tokens' states, or the opening token's."""
    text_field: CommaList[str] = []
    """The column or JSON key that holds the text, in a table. Without it, `text`."""
    encoding: Encoding | None = None
    """The encoding of files that are not Unicode, such as cp1251."""
    seq_len: Length | None = None
    """The most tokens in a sentence. Without it 512, within the model's limit."""
    precision: Precision = "auto"
    """auto takes bf16 where the hardware is fast at it, fp16 on older GPUs, and otherwise fp32."""
    seed: Seed = 0
    """Decides whatever is drawn or shuffled."""


class ProbeSettings(LayerSettings):
    """The models and the tasks."""

    model: Annotated[Several[Location], Field(max_length=100)] = []
    """The encoders to compare: hub names, model folders or our runs. Without any, tasks are only built."""
    data: Several[Location] = []
    """Task files in SentEval's format, or folders of them."""
    corpus: Several[Location] = []
    """Raw text in any language, to build the four tasks that need no parser from."""
    tasks: CommaList[str] = []
    """Only these tasks, by name, as in bigram_shift,past_present."""
    rows: Annotated[int, Field(ge=120, le=MOST_ROWS)] | None = None
    """The most rows of a task, in its three parts together. Without it all of a file's, and 12,000 from a corpus."""
    conjunctions: CommaList[str] = ["and", "but", "or", "so", "yet"]
    """The words that join two clauses after a comma, in the language of --corpus."""
    classifier: Literal["linear", "mlp"] = "linear"
    """Logistic regression, or one hidden layer of 100."""
    random_weights: bool = True
    """Also probe each architecture with random weights."""
    out: Location | None = None
    """The run folder. An unfinished one is resumed. Without it, a new folder under runs/."""
    overwrite: bool = False
    """Remove what the run in --out wrote, and start again."""

    @model_validator(mode="after")
    def _check_tasks(self) -> Self:
        if not (self.data or self.corpus):
            raise ValueError("Give --data with SentEval's task files, or a --corpus to build tasks from.")
        if not (self.model or self.corpus):
            raise ValueError("--model is required.")
        self.require_distinct("model")
        return self


class SimilaritySettings(InnerSettings, LayerSettings):
    """What to compare."""

    positional: ClassVar[str | None] = "models"

    models: Annotated[Several[Location], Field(min_length=1, max_length=2)]
    """Two encoders, or with --data one, before and after an inner loop."""
    text: Several[Location] = []
    """Raw text, to take the sentences from. Without it, the texts of --data."""
    sample: Annotated[int, Field(ge=20, le=MOST_ROWS)] | None = None
    """The most sentences to compare on. Without it, 20 times the width."""
    data: Several[Location] = []
    """Labelled files to draw the inner loop's episodes from."""
    label_field: str | None = None
    """The column of --data that holds the label."""
    ways: Annotated[int, Field(ge=2, le=1000)] = 5
    """Classes in an episode."""
    shots: Annotated[int, Field(ge=1, le=1000)] = 5
    """Examples of each class to adapt on."""
    episodes: Annotated[PositiveInt, Field(le=1000)] = 5
    """How many inner loops to take the mean over."""
    unseen_by: Location | None = None
    """Leave out the classes that this `meta` run has seen. Without it, those that the model has."""

    @model_validator(mode="after")
    def _check_pair(self) -> Self:
        if (len(self.models) == 1) != bool(self.data):
            raise ValueError("Give two models and --text, or one model and --data to adapt it on.")
        if not (self.text or self.data):
            raise ValueError("--text is required.")
        for_inner_loop = (*InnerSettings.model_fields, "label_field", "ways", "shots", "episodes", "unseen_by")
        if not self.data and (option := self.first_changed(*for_inner_loop)):
            raise ValueError(f"{option} is for an inner loop, which takes one model and --data.")
        return self
