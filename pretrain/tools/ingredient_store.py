"""The folder of ingredients that jobs share. A job holds its lock only to read and write its record."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from multicourse.config.training import RunSettings
from multicourse.errors import InputError, MulticourseError
from multicourse.io.atomic import write_json
from multicourse.pretrain.branch import Branch
from multicourse.pretrain.corpus.store import Corpus
from multicourse.pretrain.export import PARTS
from multicourse.pretrain.model import blueprint
from multicourse.pretrain.single_run import data_record
from multicourse.pretrain.tools.ingredient_settings import INGREDIENTS, chosen
from multicourse.pretrain.tools.settings import IngredientsSettings
from multicourse.runs.folder import RECORD, SUMMARY, RunFolder, claim_run_folder, is_busy, is_run

STAGE, PARENT = "ingredients", "parent"
FREE_TO_CHANGE = {*RunSettings.model_fields, "from_", "step", "only", "corpus", "compile"} - {"precision"}


@dataclass(frozen=True)
class IngredientStore:
    path: Path
    record: dict[str, Any]  # as it was when this job joined

    @property
    def branch(self) -> Branch:
        return Branch(RunFolder(self.path / PARENT), self.record["parent"]["step"], self.record["parent"]["name"])

    def require_unchanged(self) -> None:
        now = RunFolder(self.path).record()
        if any(now[part] != self.record[part] for part in ("settings", "data")):
            raise MulticourseError(f"Another job has started {self.path} again, with other settings.")

    def sum_up(self, settings: IngredientsSettings) -> dict[str, Any]:
        with claim_run_folder(settings.replace(out=self.path, overwrite=False), STAGE, wait=True) as folder:
            members = folder.record()["members"]
            runs = {name: RunFolder(self.path / name).summary for name in INGREDIENTS if name in members}
            summary = {
                "finished": all(runs.values()),
                "out": str(self.path),
                "parent": self.record["parent"],
                "ingredients": {name: run for name, run in runs.items() if run},
                "unfinished": [name for name, run in runs.items() if not run],
            }
            folder.write_summary(summary)
        return summary


def join(
    folder: RunFolder, settings: IngredientsSettings, parent: RunFolder, step: int | None, corpus: Corpus
) -> IngredientStore:
    """Start the folder, or add this job's ingredients to it. --overwrite with --only spares the others."""
    path, names = folder.path, chosen(settings.only)
    wanted = {
        "settings": settings.model_dump(exclude=FREE_TO_CHANGE),
        "data": {"--from": parent.identity(), **data_record(corpus)} | ({"--step": step} if step else {}),
    }
    is_same = is_run(path) and all(own.items() <= folder.record()[part].items() for part, own in wanted.items())
    doomed = (names if settings.only else list(INGREDIENTS)) if settings.overwrite else []
    spared = [name for name in INGREDIENTS if name not in doomed and RunFolder(path / name).has_work]
    starts_again = not is_same or (settings.overwrite and not settings.only)

    if starts_again and spared and settings.overwrite:
        raise InputError(f"{path / spared[0]} was made with other settings. Leave out --only to start all again.")
    if starts_again and spared:
        folder.require_same(wanted["settings"])
        folder.require_same(wanted["data"], part="data")
        starts_again = False  # the record only lacks a setting that is newer than it
    doomed = list(INGREDIENTS) if starts_again else doomed
    if any(is_busy(path / name) for name in doomed):
        raise InputError(f"Other jobs are using --out {path}. Give their settings, and no --overwrite.")
    branch = Branch(parent, parent.sound_step(step), parent.path.resolve().name) if starts_again else None

    for name in doomed:
        RunFolder(path / name).remove([*PARTS, blueprint.FOLDER])
    if branch:
        _start(folder, branch, wanted)
        folder.write_config(settings)
    record = folder.record()
    if doomed or not set(names) <= set(record["members"]):
        (path / SUMMARY).unlink(missing_ok=True)
        write_json(path / RECORD, record | {"members": list(dict.fromkeys([*record["members"], *names]))})
    return IngredientStore(path, record)


def _start(folder: RunFolder, branch: Branch, wanted: dict[str, Any]) -> None:
    # Until the copy is whole, the record matches no command, so the next job would start again.
    blank = {"stage": STAGE, "settings": {}, "data": {}, "members": []}
    folder.start_afresh(blank, products=[])
    branch.copy_to(folder.path / PARENT)
    data = wanted["data"] | {"--step": branch.step}
    folder.start_afresh(blank | wanted | {"data": data, "parent": branch.record()}, products=[])
