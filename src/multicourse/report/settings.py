"""The options of `report`. Imports nothing heavy, so `--help` is quick."""

from typing import Annotated, ClassVar

from pydantic import Field

from multicourse.config.settings import Location, Settings, Several


class ReportSettings(Settings):
    """The page."""

    positional: ClassVar[str | None] = "runs"

    runs: Annotated[Several[Location], Field(min_length=1, max_length=1000)]
    """Runs of any stage, finished or not, soups, prepared corpora, or files with the output of `evaluate --json`. A
    folder that holds several runs stands for all of them."""
    out: Location | None = None
    """The HTML file. Without it, a new one under runs/."""
    samples: Annotated[int, Field(ge=0, le=50)] | None = None
    """Sequences of a pretraining run's held-out text to put in the page, for each course. Without it, none of your
    corpus is shown, and 2 of the demo corpus."""
    overwrite: bool = False
    """Replace the file that is already at --out."""
