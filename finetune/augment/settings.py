"""The options of augmentation. Imports nothing heavy, so `--help` is quick."""

from typing import Annotated, Literal

from pydantic import Field

from multicourse.config.settings import CommaList, Location, Settings
from multicourse.config.training import Seed
from multicourse.finetune.data.settings import ReadingSettings

Operation = Literal["replace", "insert", "swap", "delete"]


class EditSettings(Settings):
    """Augmentation."""

    operations: Annotated[CommaList[Operation], Field(min_length=1)] = ["replace", "insert", "swap", "delete"]
    """Each copy gets one of these edits. replace and insert are used only with --synonyms."""
    alpha: Annotated[float, Field(gt=0, le=0.5)] = 0.1
    """The share of a text's words that is edited, and at least one."""
    synonyms: Location = "none"
    """wordnet, or a folder or zip file that holds it. A masked model is much slower, and its words fit the sentence
    but may mean the opposite. With none, words are only swapped and deleted."""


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
