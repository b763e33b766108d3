"""--report-to: a run's figures in W&B or MLflow, through accelerate's trackers."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from multicourse.config.training import RunSettings
from multicourse.console import warn
from multicourse.errors import InputError, first_line, import_optional
from multicourse.io.atomic import read_versioned_json, write_json

RECORD, FORMAT = "trackers.json", 1
PROJECT = "multicourse"
# Unless told not to, W&B also takes the terminal's output, the code and its git state, the packages and the machine.
ONLY_FIGURES = {
    "console": "off",
    "host": PROJECT,
    "program": PROJECT,
    "save_code": False,
    "x_save_requirements": False,
    **dict.fromkeys(
        ("disable_code", "disable_git", "x_disable_machine_info", "x_disable_meta", "x_disable_stats"), True
    ),
}


def require_trackers(names: Sequence[str]) -> None:
    for name in names:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # or each reports its use to its makers
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import_optional(name, name)


@contextmanager
def tracking(folder: Path, settings: RunSettings) -> Iterator[Callable[[int, Mapping[str, float]], None]]:
    """Yield `report(step, figures)`. Each tracker has one record of the run, and goes on with it when that resumes."""
    path, trackers = folder / RECORD, dict[str, Any]()

    def report(step: int, figures: Mapping[str, float]) -> None:
        for name, tracker in list(trackers.items()):
            try:
                tracker.log(dict(figures), step=step)
            except Exception as error:  # training is worth more than its curves
                warn(f"{name} gets no more figures, and metrics.jsonl has them all: {first_line(error)}")
                del trackers[name]

    with _accelerate_alone() if settings.report_to else nullcontext(), ExitStack() as stack:
        for name in dict.fromkeys(settings.report_to):
            ids: dict[str, Any] = read_versioned_json(path, FORMAT) if path.exists() else {"format": FORMAT}
            try:
                trackers[name], record = _start(name, "/".join(folder.resolve().parts[1:][-2:]), ids.get(name))
                stack.callback(_finish, trackers[name])
                if name not in ids:
                    trackers[name].store_init_configuration(settings.model_dump(exclude=set(RunSettings.model_fields)))
            except Exception as error:  # the trackers' errors share no base class
                remedy = f"For a new record, remove {path}." if name in ids else "Set it up, or leave it out."
                raise InputError(f"--report-to {name}: {first_line(error).rstrip('.')}. {remedy}") from error
            write_json(path, ids | {name: record})
        yield report


def _start(name: str, title: str, record: str | None) -> tuple[Any, str]:
    """The tracker, and the id of its record."""
    from accelerate.tracking import MLflowTracker, WandBTracker

    if name == "mlflow":
        outer = os.environ.pop("MLFLOW_RUN_ID", None)  # it would make all of a sweep's runs one record
        try:
            (tracker := MLflowTracker(PROJECT, run_id=record or _new_mlflow_record(title, outer))).start()
        finally:
            os.environ.update({"MLFLOW_RUN_ID": outer} if outer else {})
        return tracker, tracker.tracker.info.run_id
    project = os.environ.get("WANDB_PROJECT", PROJECT)
    (tracker := WandBTracker(project, id=record, name=title, resume="allow", settings=ONLY_FIGURES)).start()
    return tracker, tracker.tracker.id


def _new_mlflow_record(title: str, parent: str | None) -> str:
    """One that `start_run` made would be tagged with the user's name, the script's path and its git state."""
    import mlflow

    client, name = mlflow.MlflowClient(), os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
    found = client.get_experiment_by_name(name)
    experiment = found.experiment_id if found else client.create_experiment(name)
    tags = {"mlflow.parentRunId": parent} if parent else {}
    return client.create_run(experiment, tags=tags, run_name=title).info.run_id


def _finish(tracker: Any) -> None:
    with suppress(Exception):  # a server that has gone
        tracker.finish()


@contextmanager
def _accelerate_alone() -> Iterator[None]:
    """Its trackers need its global state. Only rank 0 gets here, so that state must know nothing of the launcher."""
    from accelerate import PartialState
    from accelerate.utils import clear_environment

    if PartialState._shared_state:  # the caller's own
        yield
        return
    with clear_environment():
        PartialState(cpu=True)
    try:
        yield
    finally:
        PartialState._reset_state()
