"""The options of the fine-tuning commands. Imports nothing heavy, so `--help` is quick."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from multicourse.core.settings import CommaList, Encoding, Location, NamedValues, Settings, Several
from multicourse.core.training_settings import BatchSize, Length, OptimiserSettings, Precision, Seed

KindName = Literal["classification", "regression", "ranking", "tagging", "qa"]
Operation = Literal["replace", "insert", "swap", "delete"]

MOST_SEEDS = 1000


class ReadingSettings(Settings):
    """Reading files. All of these are found out, unless a file is ambiguous."""

    text_field: Annotated[Several[str], Field(max_length=2)] = []
    """The column that holds the text, or the two of a pair. In a file without a header, its number."""
    label_field: str | None = None
    """The column that holds the label, the number, the tags or the answer."""
    kind: KindName | None = None
    """The kind of task: classification, regression, ranking, tagging or qa."""
    encoding: Encoding | None = None
    """The encoding of files that are not Unicode or Windows-1252, such as cp1251."""
    decimal: Literal["auto", "point", "comma"] = "auto"
    """The decimal mark, for a column in which every number looks like 1,234."""
    sheet: str | None = None
    """The sheet to read, in a workbook that has several."""
    skip_bad_lines: bool = False
    """Skip and count labelled rows that cannot be read, where otherwise the first is an error."""


class WindowSettings(Settings):
    """Long texts. Without these options, a model reads as it did in training."""

    seq_len: Length | None = None
    """The most tokens in an input. Longer texts are cut, or for tagging and qa read in windows.
    Without it, the task's own, or else 384 for qa and 512 for the rest, within the model's limit."""
    overlap: NonNegativeInt | None = None
    """Tokens that a window shares with the next, at most half of its text. Without it, 128."""
    max_answer_tokens: PositiveInt | None = None
    """qa only: the longest answer to give. Without it, 30."""


class EditSettings(Settings):
    """Augmentation's edits."""

    operations: Annotated[CommaList[Operation], Field(min_length=1)] = ["replace", "insert", "swap", "delete"]
    """Each copy gets one: replacing words by synonyms, inserting synonyms, swapping words or deleting them."""
    alpha: Annotated[float, Field(gt=0, le=0.5)] = 0.1
    """The share of a text's words that is edited, and at least one."""
    synonyms: Location = "auto"
    """wordnet or its folder, a masked model or one of our pretraining runs, or none. auto is WordNet if that is
    installed, and otherwise DistilBERT."""


class FinetuneSettings(EditSettings, ReadingSettings, WindowSettings, OptimiserSettings):
    """The model, the task and the recipe."""

    model: Location
    """The encoder: a hub name, a model folder or one of our runs."""
    task: CommaList[Location] = []
    """cola, sst2, mrpc, stsb, qqp, mnli, qnli, rte, wnli, snli, scitail, squad, squad2, squadrank, mrqa, glue for
    the first eight, or a YAML file. Your own files need none."""
    data: Location | None = None
    """The folder that holds the task's files, or a hub data set as NAME[:CONFIG]. Without it, the task's hub copy."""
    train: Several[Location] = []
    """Labelled files to train on: CSV, TSV, JSON Lines, Parquet, xlsx, CoNLL, SQuAD or MRQA."""
    dev: Several[Location] = []
    """Labelled files to choose the best checkpoint on. Without any, some of --train is held out."""
    dev_share: Annotated[float, Field(gt=0, le=0.5)] | None = None
    """The share to hold out. Without it 10%, raised for small sets and lowered for huge ones."""
    fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    """Train on this share of the examples, drawn by the seed."""
    shots: PositiveInt | None = None
    """Train on so many examples of each class, or in all where there are no classes, drawn by the seed."""
    lr: CommaList[PositiveFloat] = []
    """The peak learning rate. Several make a grid, chosen on dev. Without it, by the model's width."""
    epochs: CommaList[Annotated[float, Field(gt=0, le=10_000)]] = []
    """Passes over the data. Several make a grid, chosen on dev. Without it the task's own, and more for small sets."""
    steps: PositiveInt | None = None
    """Replaces --epochs: the number of optimiser steps."""
    seeds: CommaList[Seed] = []
    """Repeat the run, and report the median and the spread. One number is a count, from --seed; several are seeds."""
    head: str | None = None
    """Of a model with a head for each task, the one to start from, or `new`. Without it, the task's own."""
    head_seed: Seed | None = None
    """Decides a new head's first weights, in place of each run's seed. Runs that are to make a soup should share it."""
    batch_size: BatchSize | None = None
    """Examples in a step, over all devices; queries for ranking. Without it 32, or 16 for under 1,000 examples."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 0.9
    """Each layer learns at this share of the rate of the one above."""
    patience: NonNegativeInt = 5
    """Stop after so many evaluations in a row that are not the best, or never with 0."""
    metric: str | None = None
    """The dev metric that decides what is best. Without it, the task's first."""
    candidates: Annotated[int, Field(ge=2)] = 8
    """ranking only: how many of a query's candidates a step compares, one of them relevant."""
    augment: Annotated[float, Field(ge=0, le=1)] = 0
    """The chance that a training example is edited, each time that it is drawn. Dev never is."""

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        if not (self.task or self.train or self.data):
            raise ValueError("Give a --task, or your own file with --train.")
        if self.fraction and self.shots:
            raise ValueError("Give --fraction or --shots, not both.")
        if len(self.epochs) > 1 and (self.steps or self.train_minutes):
            raise ValueError("--steps and --train-minutes replace --epochs, so there is no grid over it to run.")
        if len(self.seeds) == 1 and not 0 < self.seeds[0] <= MOST_SEEDS:
            raise ValueError(f"One number after --seeds is a count, from 1 to {MOST_SEEDS}. For one seed, use --seed.")
        for name, values in (("lr", self.lr), ("epochs", self.epochs), ("seeds", self.seeds)):
            if len(set(values)) < len(values):
                raise ValueError(f"--{name} has the same value twice.")
        return self


class InferenceSettings(WindowSettings):
    """The model."""

    model: Location
    """A fine-tuning run, or any folder or hub model with a head for classification, tagging or answering."""
    head: str | None = None
    """Of a model with a head for each task, the one to use. Without it, that of --task."""
    precision: Precision = "auto"
    """auto takes bf16 where the hardware is fast at it, fp16 on older GPUs, and otherwise fp32."""
    batch_size: BatchSize | None = None
    """Inputs that a device takes at once. Without it, as many as suit their length."""
    threshold: float | None = None
    """qa only: give no answer where the no-answer score is above this. Without it, the one saved with the model."""
    label_map: NamedValues[str] = {}
    """Rename the model's labels, as in LABEL_0=negative,LABEL_1=positive. Several may get one name."""
    overwrite: bool = False
    """Replace the file that is already at --out."""


class LabelledSettings(ReadingSettings):
    """The labelled data."""

    task: Location | None = None
    """A built-in task or a YAML file. Your own files need none."""
    data: Location | None = None
    """A file, the task's folder, or a hub data set as NAME[:CONFIG]. Without it, the task's hub copy."""
    split: str = "dev"
    """The part of a folder or data set to use, such as dev_mismatched or test."""

    @model_validator(mode="after")
    def _check_data(self) -> Self:
        if not (self.task or self.data):
            raise ValueError("Give --data, --task or both.")
        return self


class EvaluateSettings(LabelledSettings, InferenceSettings):
    """The evaluation."""

    sample: PositiveInt | None = None
    """Use only so many examples, or queries for ranking, drawn by --seed."""
    seed: Seed = 0
    """Decides --sample."""
    out: Location | None = None
    """Also write the predictions, with their texts and labels, to this file."""


class PredictSettings(ReadingSettings, InferenceSettings):
    """The files."""

    input: Location
    """A table, a SQuAD, MRQA or CoNLL file, or a .txt file with a text on each line."""
    out: Location
    """A .csv, .tsv, .jsonl, .json, .parquet or .xlsx file. For qa, .json is SQuAD's official form."""
    task: Location | None = None
    """The task whose columns --input has. Without it, the model's own."""
    probabilities: bool = False
    """classification only: add a column for each label's probability."""


class ScoreSettings(LabelledSettings):
    """The predictions."""

    predictions: Location
    """A table with a `prediction` column, a label on each line, or for qa a JSON object from question id to answer."""
    prediction_field: str | None = None
    """The column that holds them, if it has another name."""


class AugmentSettings(EditSettings, ReadingSettings):
    """The files."""

    input: Location
    """A labelled table, or a SQuAD or MRQA file."""
    out: Location
    """A .csv, .tsv, .jsonl, .json, .parquet or .xlsx file. Questions are written as SQuAD's .json."""
    task: Location | None = None
    """The built-in task or YAML file whose columns --input has. Your own files need none."""
    copies: Annotated[int, Field(ge=1, le=1000)] = 4
    """Edited copies of each example, which follow it in --out."""
    seed: Seed = 0
    """Decides the edits."""
    overwrite: bool = False
    """Replace the file that is already at --out."""


class VoteSettings(ReadingSettings):
    """The vote."""

    positional: ClassVar[str | None] = "predictions"

    predictions: Annotated[Several[Location], Field(min_length=1, max_length=MOST_SEEDS)]
    """Files from `predict` or like them, or fine-tuning runs for their dev predictions, a member for each seed."""
    out: Location
    """A table. For answers, .json is SQuAD's official form."""
    prediction_field: str | None = None
    """The column that holds the predictions, if it has another name."""
    task: Location | None = None
    """Also score the vote and each member on this built-in task or YAML file."""
    data: Location | None = None
    """Also score them on this labelled file, or the task's folder."""
    split: str = "dev"
    """The part of a folder or data set to score on."""
    beside: Several[Location] = []
    """Predictions that are scored too and have no vote, such as those of a soup of the same seeds."""
    overwrite: bool = False
    """Replace the file that is already at --out."""

    @model_validator(mode="after")
    def _check_vote(self) -> Self:
        if self.kind not in (None, "qa", "classification"):
            raise ValueError(f"A vote is for --kind qa or classification, and not {self.kind}.")
        if self.beside and not (self.task or self.data):
            raise ValueError("--beside is for comparing scores, so it needs --data or --task.")
        return self


class SubmissionSettings(Settings):
    """What to write, or to check."""

    positional: ClassVar[str | None] = "run"

    run: Location
    """A finished `finetune --task glue` run, or a zip to check."""
    data: Location | None = None
    """The folder that holds CoLA/, SST-2/, ... and diagnostic/. Without it, the hub's copy."""
    out: Location | None = None
    """The zip to write. Without it, submission.zip in the run folder."""
    precision: Precision = "auto"
    """The precision to run the models in."""
    overwrite: bool = False
    """Replace the zip that is already there."""
