"""The options of `multicourse export`. Imports nothing heavy, so `--help` is quick."""

from typing import ClassVar, Literal, Self

from pydantic import PositiveInt, model_validator

from multicourse.config.settings import Location, Settings


class ExportSettings(Settings):
    """What to export."""

    positional: ClassVar[str | None] = "run"

    run: Location
    """With --format, any run, model folder or hub model. Without it, a pretraining run or one of its checkpoints."""
    format: Literal["onnx", "onnx-int8", "sentence-transformers"] | None = None
    """The form to serve the model in. Without it, a checkpoint's encoder/ and generator/ are written."""
    out: Location | None = None
    """The folder to write. For a checkpoint without it, exports/step-N in the run folder."""
    head: str | None = None
    """For ONNX, of a model with a head for each task: the one to export."""
    step: PositiveInt | None = None
    """The checkpoint's step. Without it, the newest that is sound."""
    overwrite: bool = False
    """Replace an export that is already in --out."""

    @model_validator(mode="after")
    def _check_format(self) -> Self:
        if self.format and not self.out:
            raise ValueError("--format needs --out, the folder to write.")
        if self.format and self.step:
            raise ValueError("--format takes a finished model. Export the --step without it, and then that export.")
        if self.head and self.format not in ("onnx", "onnx-int8"):
            raise ValueError("--head is for --format onnx and onnx-int8.")
        return self
