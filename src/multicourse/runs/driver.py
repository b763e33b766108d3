"""The one driver of runs. It owns the lock, the deadline, the check of settings, resuming and the summary."""

import copy
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from multicourse.config import migrations
from multicourse.config.settings import Settings, flag
from multicourse.config.training import RunSettings
from multicourse.console import is_main_process, say
from multicourse.errors import InputError
from multicourse.io.atomic import unused_run_path
from multicourse.io.ledger import record, recording
from multicourse.runs.folder import SUMMARY, RunFolder, Summary, claim_run_folder, clear_folder, open_ledger
from multicourse.runs.trackers import require_trackers
from multicourse.train.cluster import Cluster, join_cluster
from multicourse.train.hardware import explaining_memory_errors, local_device
from multicourse.train.launcher import world_size

JobSettings = TypeVar("JobSettings", bound=Settings)


class ChangedError(InputError):
    """A folder holds work that the command would not have made."""


@dataclass(frozen=True)
class Plan:
    """What a run is made from, besides its settings. Saved work must have been made from the same."""

    inputs: Mapping[str, Any] = field(default_factory=dict)  # fingerprints, each under its name in messages
    members: Sequence[str] = ()  # the folders of the runs that it consists of. A later command may add to them
    parts: Sequence[str] = ()  # the folders that hold its work, if it has no checkpoints


class Job(ABC, Generic[JobSettings]):
    """A command's own part of a run. The driver calls these methods in the order in which they stand.

    The settings have `out` and `overwrite`, and may have `max_minutes` and `dry_run`.
    """

    command: ClassVar[str]
    # Settings that leave the result as it is, or that name an input whose content the plan has.
    free_to_change: ClassVar[set[str]] = set(RunSettings.model_fields) - {"precision"}
    single_process: ClassVar[str | None] = None  # if it takes no launcher, the message that says so
    shares_folder: ClassVar[bool] = False  # with other jobs, which take its members between them
    is_public: ClassVar[bool] = False  # its folder is a model that gets shared, so it may hold no local path
    memory_advice = "Lower --micro-batch-size, or add --recompute-activations or --deepspeed zero3. The run can resume."

    def __init__(self, settings: JobSettings) -> None:
        self.settings = settings

    def check(self) -> None:
        """Refuse bad options and data. The model to start from may not exist yet, so this does not read it."""

    def decisive_settings(self) -> dict[str, Any]:
        return self.settings.model_dump(exclude=self.free_to_change)

    def comparable(self, values: dict[str, Any]) -> dict[str, Any]:
        """Settings, in one form for all the ways of writing them."""
        return values

    def resumes(self, folder: RunFolder) -> bool:
        """Whether to go on with what the folder holds. If not, it is cleared."""
        return folder.has_work and not getattr(self.settings, "overwrite", False)

    @abstractmethod
    def plan(self, saved: RunFolder | None) -> Plan:
        """Read the inputs. `saved` is the run's folder, if it is to be resumed."""

    def joined(self) -> AbstractContextManager[Cluster]:
        return nullcontext(Cluster(local_device())) if self.single_process else join_cluster()

    def is_done(self, folder: RunFolder) -> bool:
        return folder.summary is not None

    def prepare(self, run: "Run") -> None:
        """Whatever else may fail before the work starts. Nothing has been removed yet."""

    def begin(self, folder: RunFolder) -> dict[str, Any]:
        """Write what a new run keeps from its start, on rank 0. Returns further keys for its record."""
        return {}

    @abstractmethod
    def run(self, run: "Run") -> Summary:
        """Do the work that is left. The summary says under `finished` whether that was all."""

    def dry_run(self) -> Summary:
        """With --dry-run, the driver calls only `check` and then this."""
        raise NotImplementedError


@dataclass
class Deadline:
    """When to save and stop. A run shares it with its members."""

    at: float  # on the clock of time.monotonic
    is_reached: bool = False  # or a signal came. All ranks agree on it

    @property
    def minutes_left(self) -> float | None:
        return max((self.at - time.monotonic()) / 60, 1e-9) if math.isfinite(self.at) else None


@dataclass(frozen=True)
class Run:
    """What the driver gives a job."""

    folder: RunFolder
    cluster: Cluster
    deadline: Deadline
    is_resumed: bool
    record: Mapping[str, Any] = field(default_factory=dict)  # run.json, as it was once the folder was open

    def member(self, job: Job[Any]) -> Summary:
        """Start, resume or skip a run whose `out` lies in this one's folder."""
        if self.deadline.is_reached:
            return {"finished": False}
        return execute(job, self)


def execute(job: Job[Any], parent: Run | None = None) -> Summary:
    """Start the job's run, resume it or find it finished. Under a launcher, every rank calls this."""
    minutes = getattr(job.settings, "max_minutes", None) or math.inf
    deadline = parent.deadline if parent else Deadline(time.monotonic() + 60 * minutes)
    if job.single_process and world_size() > 1:
        raise InputError(job.single_process)
    require_trackers(getattr(job.settings, "report_to", ()))
    with explaining_memory_errors(job.memory_advice), ExitStack() as stack:
        if getattr(job.settings, "dry_run", False):
            job.check()
            return job.dry_run()

        lock = stack.enter_context(ExitStack())
        folder = _claim(job, lock, parent)
        asked, job = job, with_saved_settings(job, folder)
        if job is not asked and "resolved" not in folder.record():
            say(f"The run in {folder.path} is from an earlier release, and keeps the defaults that it began with.")
        job.check()
        if is_resumed := job.resumes(folder):
            refuse_changes(folder, _changed_settings(job, folder))
        plan = job.plan(folder if is_resumed else None)
        if is_resumed:
            refuse_changes(folder, _changed_inputs(plan, folder))

        # All that is slow came before the ranks meet, so that none times out. None has written yet, so all agree.
        cluster = stack.enter_context(job.joined())
        cluster.require_same(
            f"{plan} {is_resumed}",
            "The machines see different data, models or run folders. Keep them on a shared disk.",
        )
        run = Run(cluster.on_main(lambda: folder), cluster, deadline, is_resumed)
        if is_resumed and cluster.on_main(lambda: job.is_done(folder) and not _new_members(plan, folder)):
            say(f"The run in {folder.path} is finished, and was left as it is. --overwrite would start it again.")
            return cluster.on_main(lambda: folder.summary or {})

        if parent:
            cluster.on_main(lambda: record(folder.path))
        stack.enter_context(recording(run.folder.path))
        job.prepare(run)
        cluster.on_main(lambda: _reopen(job, plan, folder) if is_resumed else _start(job, plan, folder))
        run = replace(run, record=cluster.on_main(folder.record))
        if job.shares_folder:
            lock.close()
        result = job.run(run)
        summary = result | {"out": str(run.folder.path)}
        if not job.shares_folder:
            cluster.on_main(lambda: folder.write_summary(result if job.is_public else summary))
    if not (summary["finished"] or parent or job.shares_folder):
        say(f"Saved and stopped. To resume, run the same command with --out {run.folder.path}")
    return summary


def with_saved_settings(job: Job[JobSettings], folder: RunFolder) -> Job[JobSettings]:
    """The job, with the saved run's values for the settings that it derived, so that the same command resumes it."""
    if not folder.has_work or getattr(job.settings, "overwrite", False):
        return job
    saved = folder.record()
    then, now = migrations.upgraded_settings(saved, type(job.settings)), job.decisive_settings()
    names = migrations.kept_settings(saved, job.settings).intersection(now)
    if all(then[name] == now[name] for name in names):
        return job
    job = copy.copy(job)
    supersedes = job.settings.supersedes  # a kept value must not unset what the user has given
    untouched = {supersedes[name]: getattr(job.settings, supersedes[name]) for name in names & supersedes.keys()}
    job.settings = job.settings.replace(**untouched | {name: then[name] for name in names})
    return job


def differences(job: Job[Any], folder: RunFolder) -> list[str]:
    """Why the job, once checked, could not go on with the run in `folder`."""
    job = with_saved_settings(job, folder)
    try:
        return _changed_settings(job, folder) or _changed_inputs(job.plan(folder), folder)
    except ChangedError as error:  # in one of its members
        return [f"other runs ({error})"]


def has_result(job: Job[Any], folder: RunFolder) -> bool:
    """Whether a run that has no differences from the job leaves it nothing to do."""
    job = with_saved_settings(job, folder)
    return job.is_done(folder) and not _new_members(job.plan(folder), folder)


def _changed_settings(job: Job[Any], folder: RunFolder) -> list[str]:
    """A setting that names an input is left out. The input is compared by its fingerprint, so that it may move."""
    saved = folder.record()
    then = job.comparable(migrations.upgraded_settings(saved, type(job.settings)))
    return [
        f"{flag(name)} {_shown(then[name])} (now {_shown(value)})"
        for name, value in job.comparable(job.decisive_settings()).items()
        if then[name] != value and flag(name) not in saved.get("data", {})
    ]


def _changed_inputs(plan: Plan, folder: RunFolder) -> list[str]:
    then = folder.record().get("data", {})
    return [
        f"another {name}" for name, fingerprint in plan.inputs.items() if then.get(name, fingerprint) != fingerprint
    ]


def refuse_changes(folder: RunFolder, changes: Sequence[str]) -> None:
    if changes:
        raise ChangedError(
            f"The run in {folder.path} was made with {', '.join(changes)}, which would alter its result. "
            "Repeat those, choose another --out, or pass --overwrite."
        )


def _claim(job: Job[Any], lock: ExitStack, parent: Run | None) -> RunFolder:
    out = job.settings.out

    def claim() -> RunFolder:
        return lock.enter_context(claim_run_folder(out, job.command, wait=job.shares_folder))

    if parent:
        return parent.cluster.on_main(claim)
    if is_main_process():
        return claim()
    # Without --out, only rank 0 knows the folder, which is new.
    return RunFolder(Path(out).expanduser() if out else unused_run_path(f".{job.command}"))


def _start(job: Job[Any], plan: Plan, folder: RunFolder) -> None:
    clear_folder(folder.path, _words(job.settings.model_dump(exclude={"out"}).values()))
    if steps := folder.checkpoints.steps():  # a later command would resume from it
        raise InputError(f"{folder.checkpoints.path(steps[-1])} is not this run's. Move it, or choose another --out.")
    folder.write_record({"stage": job.command})  # if `begin` is killed, this matches no command
    whole = {"stage": job.command, "settings": job.decisive_settings(), "data": dict(plan.inputs)}
    whole |= {key: list(names) for key, names in (("members", plan.members), ("parts", plan.parts)) if names}
    folder.write_record(whole | job.begin(folder))
    if not job.is_public:
        folder.write_config(job.settings)


def _reopen(job: Job[Any], plan: Plan, folder: RunFolder) -> None:
    open_ledger(folder.path).remove(folder.path / SUMMARY)
    if added := _new_members(plan, folder):
        saved = folder.record()
        folder.write_record(saved | {"members": [*saved.get("members", []), *added]})
    if not job.is_public:
        folder.write_config(job.settings)


def _new_members(plan: Plan, folder: RunFolder) -> list[str]:
    return [name for name in plan.members if name not in folder.record().get("members", [])]


def _words(values: Iterable[Any]) -> Iterator[str]:
    """Every text among the settings, since any may be the path of an input."""
    for value in values:
        if isinstance(value, str):
            yield value
        elif isinstance(value, list | dict):
            yield from _words(value.values() if isinstance(value, dict) else value)


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value)) or "unset"
    return "unset" if value is None else str(value)
