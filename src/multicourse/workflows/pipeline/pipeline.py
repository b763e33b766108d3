"""`multicourse pipeline`: check every stage, then run those that are not finished with today's inputs."""

import gc
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from multicourse.config.command import imported
from multicourse.console import hushed, printable, say, table
from multicourse.errors import InputError, MulticourseError
from multicourse.io.atomic import remove_folder
from multicourse.report.page import write_report
from multicourse.report.settings import ReportSettings
from multicourse.runs.folder import SUMMARY, RunFolder, claim_run_folder, protect_inputs
from multicourse.train.cluster import world_size
from multicourse.workflows.pipeline.inputs import Inputs
from multicourse.workflows.pipeline.launching import launch, launcher_words
from multicourse.workflows.pipeline.plan import COMMANDS, TRAINING, Step, in_stage, own_options, planned
from multicourse.workflows.pipeline.settings import REPORT, PipelineSettings
from multicourse.workflows.pipeline.shelf import COMMAND, StageCache, is_finished, whole_key

PAGE, DEMO_DATA = "report.html", "demo-data"


def run_pipeline(settings: PipelineSettings) -> dict[str, Any]:
    """Run the stages in turn, or resume doing so. Under `stages`, each has its `state` and its folder."""
    if world_size() > 1:
        raise InputError("The pipeline starts the launcher itself. Run it without one, and give that as --launcher.")
    deadline = time.monotonic() + 60 * (settings.max_minutes or math.inf)
    protect_inputs(settings, settings.model, settings.data, *settings.corpus)
    with ExitStack() as afterwards, claim_run_folder(settings, COMMAND) as folder:
        out, shelf = folder.path, StageCache(folder.path)
        with TemporaryDirectory() as scratch:
            inputs = Inputs(settings, planned(settings, out, Path(scratch)), shelf.checksums)
            keys, report = _checked(settings, inputs, out)
        if settings.dry_run:
            return {"dry_run": True, "finished": False, "stages": _forecast(inputs.steps, keys, shelf, settings)}

        if settings.overwrite:
            shelf.clear()
        shelf.checksums = inputs.used
        shelf.save()
        (out / SUMMARY).unlink(missing_ok=True)
        folder.write_config(settings)
        remove_folder(out / DEMO_DATA)
        try:
            stages = _run(planned(settings, out, out / DEMO_DATA), keys, shelf, settings, deadline)
        except MulticourseError:
            if report:  # it shows how the run went wrong
                afterwards.callback(_try_to_report, report)
            raise
        summary = {"finished": all(own["state"] in ("done", "kept") for own in stages.values()), "out": str(out)}
        summary |= {"stages": stages} | ({"report": str(out / PAGE)} if report else {})
        folder.write_summary(summary)
    if report:
        write_report(report)
    if not summary["finished"]:
        say(f"Saved and stopped. To resume, run the same command with --out {out}")
    return summary


def show_pipeline(summary: Mapping[str, Any]) -> None:
    print(table([["stage", "state"], *([name, own["state"]] for name, own in summary["stages"].items())]))
    if summary["finished"]:
        name = "finetune" if "finetune" in summary["stages"] else list(summary["stages"])[-1]
        if (show := COMMANDS[name].show) and (result := RunFolder(Path(summary["stages"][name]["out"])).summary):
            print()
            imported(show)(result)
    if "report" in summary:
        print(printable(f"The report is {summary['report']}"))


def _checked(settings: PipelineSettings, inputs: Inputs, out: Path) -> tuple[dict[str, str], ReportSettings | None]:
    say("Checking every stage, and reading its labelled data.")
    if settings.launcher:
        launcher_words(settings.launcher)
    with hushed():
        keys = {step.name: inputs.key(step) for step in inputs.steps}
    if REPORT not in settings.sections:
        return keys, None
    with in_stage(REPORT):
        return keys, ReportSettings.load(**own_options(settings, REPORT), runs=[out], out=out / PAGE, overwrite=True)


def _try_to_report(settings: ReportSettings) -> None:
    with suppress(MulticourseError, OSError):
        write_report(settings)


def _forecast(steps: Sequence[Step], keys: Mapping[str, str], shelf: StageCache, settings: PipelineSettings) -> Any:
    states: dict[str, str] = {}
    for step in steps:
        is_fed = all(states[own.name] == "kept" for own in step.reads) and not settings.overwrite
        key = whole_key(step, keys[step.name]) if is_fed else ""
        if step.path.exists() and shelf.keys.get(step.name) == key:
            states[step.name] = "kept" if is_finished(step) else "to resume"
        elif shelf.has_aside(step.name, key):
            states[step.name] = "to bring back"
        else:
            states[step.name] = "to redo" if step.path.exists() else "to do"
    return {step.name: {"state": states[step.name], "out": str(step.path)} for step in steps}


def _run(
    steps: Sequence[Step], keys: Mapping[str, str], shelf: StageCache, settings: PipelineSettings, deadline: float
) -> dict[str, dict[str, str]]:
    states = dict.fromkeys(keys, "to do")
    for step in steps:
        shelf.make_room(step.name, whole_key(step, keys[step.name]))
        if is_finished(step):
            states[step.name] = "kept"
            continue
        say(f"\n== {step.name} ==")
        with in_stage(step.name):
            _take(step, settings.launcher, deadline)
        states[step.name] = "done" if is_finished(step) else "stopped"
        if states[step.name] == "stopped" or time.monotonic() > deadline:
            break
    return {step.name: {"state": states[step.name], "out": str(step.path)} for step in steps}


def _take(step: Step, launcher: str | None, deadline: float) -> None:
    if step.name in TRAINING and math.isfinite(deadline):
        left = max((deadline - time.monotonic()) / 60, 1e-9)
        step = replace(step, settings=step.settings.replace(max_minutes=left))
    if step.name in TRAINING and launcher:
        launch(launcher, step)
    else:
        imported(step.command.work)(step.settings)
        gc.collect()  # the device needs room for the next
