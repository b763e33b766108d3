"""The options that say how to read labelled data. Imports nothing heavy, so `--help` is quick."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from multicourse.config.settings import Encoding, Location, Settings, Several
from multicourse.finetune.task.kind import KindName


class ReadingSettings(Settings):
    """Reading files. All of these are detected, unless a file is ambiguous."""

    text_field: Annotated[Several[str], Field(max_length=2)] = []
    """The column that holds the text, or the two of a pair. In a file without a header, its number."""
    label_field: str | None = None
    """The column that holds the label, the number, the tags or the answer. Or a,b,c: a column for each label."""
    kind: KindName | None = None
    """The kind of task."""
    encoding: Encoding | None = None
    """The encoding of files that are not Unicode, such as cp1252."""
    decimal: Literal["auto", "point", "comma"] = "auto"
    """The decimal mark, for a column in which every number looks like 1,234 or 1.234."""
    offsets: Literal["auto", "characters", "utf-16"] = "auto"
    """Whether the offsets of spans count an emoji as one, like Python, or as two, like tools in a browser."""
    similar_labels: Literal["ask", "merge", "keep"] = "ask"
    """Whether labels such as CO and Co, or 250 and 250.0, are one (merge) or two (keep). Rare ones merge unasked."""
    sheet: str | None = None
    """The sheet to read, in a workbook that has several."""
    skip_bad_lines: bool = False
    """Skip and count labelled rows that cannot be read, where otherwise the first is an error."""

    def has_idle_sheet(self, location: str | Path) -> bool:
        """Whether --sheet came with this file, which is no workbook, and with no other that is one."""
        listed = (value if isinstance(value, list) else [value] for name, value in self if name != "out")
        named = [Path(item) for items in listed for item in items if isinstance(item, str)]
        has_workbook = any(item.suffix.lower() == ".xlsx" for item in named)
        return bool(self.sheet) and Path(location) in named and not has_workbook


class TrainingDataSettings(ReadingSettings):
    """The labelled data."""

    data: Location | None = None
    """The folder that holds the task's files, or a hub data set as NAME[:CONFIG]. Without it, the task's hub copy."""
    train: Several[Location] = []
    """Labelled files to train on: tables, CoNLL, SQuAD, a labelling tool's export, or a folder for each class."""
    dev: Several[Location] = []
    """Labelled files to choose the best checkpoint on. Without any, some of --train is held out."""
    dev_share: Annotated[float, Field(gt=0, le=0.5)] | None = None
    """The share to hold out. Without it 10%, raised for small sets and lowered for huge ones."""
    metric: str | None = None
    """The dev metric that decides what is best. Without it, the task's first."""


class LabelledSettings(ReadingSettings):
    """The labelled data."""

    task: Location | None = None
    """A built-in task or a YAML file. Your own files need none. `evaluate` also takes blimp, for any encoder."""
    data: Location | None = None
    """A file, the task's folder, or a hub data set as NAME[:CONFIG]. Without it, the task's hub copy."""
    split: str = "dev"
    """The part of a folder or data set to use, such as dev_mismatched or test."""

    @model_validator(mode="after")
    def _check_data(self) -> Self:
        if not (self.task or self.data):
            raise ValueError("Give --data, --task or both.")
        return self
