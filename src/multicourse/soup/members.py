"""One member of a soup: where its files are, and what is recorded of its origin."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from multicourse.errors import InputError
from multicourse.io.atomic import DamagedFileError, read_versioned_json
from multicourse.models.loading import (
    HEADS_RECORD,
    HEADS_WEIGHTS,
    TASK_HEADS_RECORD,
    TASK_MODEL,
    TASK_RECORD,
    load_any_config,
    locate,
    model_file,
)
from multicourse.runs import checkpoints
from multicourse.runs.folder import RunFolder, checkpoint_at, is_run, stage_of
from multicourse.soup.sources import PART_FOLDERS
from multicourse.soup.tensors import WEIGHTS, weight_files

GENERATOR = "generator"
HEADS_FORMAT = TASK_FORMAT = 1  # those that a soup knows how to merge

Export = Callable[[Path, int, Path], None]  # writes the model folders of a pretraining run's step


class Model(NamedTuple):
    """A Hugging Face model, whose weights may lie elsewhere."""

    owner: str  # for messages
    folder: str  # or a hub name
    config: Any
    files: list[Path]

    @staticmethod
    def at(owner: str, folder: str, files: list[Path] | None = None) -> "Model":
        config = load_any_config(folder)
        if getattr(config, "quantization_config", None):
            raise InputError(f"{owner} is quantised. Merge the models that it was made from.")
        return Model(owner, folder, config, files or weight_files(folder))


@dataclass(frozen=True)
class Member:
    name: str
    model: Model
    generator: Model | None
    heads: tuple[dict[str, Any], Path] | None  # the detection heads' record, and their weights
    task: dict[str, Any] | None  # the content of task.json
    run: RunFolder | None
    has_task_heads: bool = False  # beside its encoder

    @staticmethod
    def at(location: str, name: str, export: Export, scratch: Path) -> "Member":
        path, files = Path(location).expanduser(), None
        if checkpoint := checkpoint_at(path):
            run, step = checkpoint
            RunFolder(run).sound_step(step)
            if stage_of(run) == "finetune":
                folder, files = _finetuned_checkpoint(run), [path / checkpoints.WEIGHTS]
            else:
                export(run, step, scratch)
                folder = locate(str(scratch))
        else:
            folder = locate(location)
            run = Path(folder).resolve().parent
        is_ours = bool(checkpoint) or (Path(folder).resolve().name in PART_FOLDERS and is_run(run))
        heads, weights, task = (model_file(folder, file) for file in (HEADS_RECORD, HEADS_WEIGHTS, TASK_RECORD))
        generator = _generator_of(folder)
        return Member(
            name,
            Model.at(location, folder, files),
            Model.at(f"the generator of {location}", str(generator)) if generator else None,
            (read_versioned_json(heads, HEADS_FORMAT), weights) if heads and weights else None,
            _task_record(task) if task else None,
            RunFolder(run) if is_ours else None,
            model_file(folder, TASK_HEADS_RECORD) is not None,
        )

    @property
    def start(self) -> tuple[str, str] | None:
        """The stage that made it, and what tells its starting point from any other, if that is recorded."""
        if self.task and (fingerprint := self.task["parent"].get("fingerprint")):
            return "fine-tuned", fingerprint
        record = self.run.record() if self.run else {}
        if self.run and record.get("stage") == "pretrain" and not record["settings"].get("init_from"):
            return "pretrained", self.run.root()
        return None

    @property
    def lineage(self) -> dict[str, Any]:
        """For the recipe."""
        record = self.run.record() if self.run else {}
        return {key: record[key] for key in ("parent", "losses") if key in record}


def _task_record(path: Path) -> dict[str, Any]:
    record = read_versioned_json(path, TASK_FORMAT)
    if (
        not all(isinstance(record.get(key), dict) for key in ("task", "usage", "parent"))
        or "kind" not in record["task"]
    ):
        raise DamagedFileError(f"{path} is damaged.")
    return record


def _generator_of(model: str) -> Path | None:
    """A soup has it within, and a run or an export beside its encoder."""
    if config := model_file(model, f"{GENERATOR}/config.json"):
        model_file(model, f"{GENERATOR}/{WEIGHTS}")  # from the hub, it arrives beside the config
        return config.parent
    folder = Path(model).resolve()
    beside = folder.parent / GENERATOR
    return beside if folder.name == "encoder" and (beside / "config.json").is_file() else None


def _finetuned_checkpoint(run: Path) -> str:
    """Such a checkpoint has only weights. The finished run has the rest."""
    if not (summary := RunFolder(run).summary):
        raise InputError(f"The checkpoints of {run} can be merged once that run is finished.")
    if summary["kind"] == "regression":
        raise InputError(f"The checkpoints of {run} predict standard scores, and not your units. Merge finished runs.")
    return str(run / TASK_MODEL)
