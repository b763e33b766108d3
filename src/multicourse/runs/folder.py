"""A run's folder: who may write to it, and whether a command starts it, resumes it or finds it finished."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, Protocol

import xxhash
from filelock import FileLock, Timeout

from multicourse.config.settings import Settings, flag, read_mapping
from multicourse.console import is_main_process
from multicourse.errors import InputError
from multicourse.io.atomic import (
    DamagedFileError,
    read_versioned_json,
    remove_folder,
    unused_run_path,
    write_json,
    write_text,
)
from multicourse.runs.checkpoints import Checkpoints
from multicourse.train.cluster import Cluster
from multicourse.train.snapshot import Snapshot

FORMAT = 1
RECORD, CONFIG, SUMMARY, LOCK = "run.json", "config.yaml", "summary.json", ".lock"
METRICS, TENSORBOARD, CHECKPOINTS = "metrics.jsonl", "tensorboard", "checkpoints"


class Destination(Protocol):
    """The settings of any command that writes a run folder."""

    @property
    def out(self) -> str | None: ...

    @property
    def overwrite(self) -> bool: ...


class BusyError(InputError):
    """Another job holds the folder's lock."""


def is_run(path: Path) -> bool:
    return (path / RECORD).is_file()


def stage_of(path: Path) -> str | None:
    """The command that made a run, if its record can be read."""
    with suppress(DamagedFileError):
        return read_versioned_json(path / RECORD, FORMAT).get("stage")
    return None


def is_busy(path: Path) -> bool:
    if not (path / LOCK).exists():
        return False
    try:
        with FileLock(path / LOCK, timeout=0):
            return False
    except Timeout:
        return True


def checkpoint_at(path: Path) -> tuple[Path, int] | None:
    """The run and the step, if `path` is a checkpoint's folder."""
    run, number = path.parent.parent, path.name.removeprefix("step-")
    return (run, int(number)) if number.isdecimal() and is_run(run) else None


class RunFolder:
    """Nothing in it depends on its own path, so it can be moved. Only rank 0 writes to it."""

    def __init__(self, path: Path, *, overwrite: bool = False) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path / CHECKPOINTS)
        # Every rank looks before any rank writes, so all agree.
        existing = is_run(path) and not overwrite
        self.summary = self._finished_summary() if existing else None
        self.has_work = existing and bool(self.summary or self.checkpoints.steps() or self._members_have_work())

    def members(self) -> list[str]:
        """The folders of the runs that this one consists of, if it is a sweep or a suite."""
        with suppress(DamagedFileError):
            listed = self.record().get("members", [])
            return [child.name for child in self.path.iterdir() if child.name in listed and is_run(child)]
        return []

    def record(self) -> dict[str, Any]:
        return read_versioned_json(self.path / RECORD, FORMAT)

    def identity(self) -> str:
        """The same for a run wherever it is moved or copied."""
        return xxhash.xxh3_128_hexdigest(json.dumps(self.record(), sort_keys=True).encode())

    def root(self) -> str:
        """The identity of the run's first ancestor, which is its own unless it is a branch."""
        return self.record().get("parent", {}).get("root") or self.identity()

    def sound_step(self, asked: int | None) -> int:
        """The checkpoint that was asked for, verified, or else the newest that is sound."""
        saved = self.checkpoints.steps()
        if asked and asked in saved:
            self.checkpoints.verify(asked)
            return asked
        if not asked and (newest := self.checkpoints.newest_sound()):
            return newest
        wanted = f"checkpoint at --step {asked}" if asked else "sound checkpoint"
        raise InputError(f"{self.path} has no {wanted}. Saved: {', '.join(map(str, saved)) or 'none'}.")

    def require_same(
        self, decisive: Mapping[str, Any], *, part: str = "settings", unrecorded: Mapping[str, Any] | None = None
    ) -> None:
        """Refuse to go on with saved work that was made with other `settings`, `data` or, most recently, `config`."""
        if not self.has_work:
            return
        before = read_mapping(self.path / CONFIG) if part == "config" else self.record()[part]
        before = {**(unrecorded or {}), **before}
        changes = [
            f"another {name}" if part == "data" else f"{flag(name)} {_shown(before[name])} (now {_shown(value)})"
            for name, value in decisive.items()
            if before.get(name, value) != value
        ]
        if changes:
            raise InputError(
                f"The run in {self.path} was made with {', '.join(changes)}, which would alter its result. "
                "Repeat its settings (they are in its config.yaml), choose another --out, or pass --overwrite."
            )

    def start_afresh(self, record: Mapping[str, Any], products: Collection[str]) -> None:
        """Remove what a run writes, and none of the user's own files."""
        if is_run(self.path):
            (self.path / SUMMARY).unlink(missing_ok=True)
            for name in (CHECKPOINTS, TENSORBOARD, *products):
                remove_folder(self.path / name)
        write_json(self.path / RECORD, {"format": FORMAT, **record})

    def remove(self, products: Collection[str]) -> None:
        """Remove the run. If the user has files there, the folder stays as a run that has not started."""
        if is_run(self.path):
            self.start_afresh({"stage": stage_of(self.path)}, products)
            if {own.name for own in self.path.iterdir()} <= {METRICS, CONFIG, LOCK, RECORD}:
                remove_folder(self.path)

    def newest_snapshot(self, cluster: Cluster) -> Snapshot | None:
        """All ranks call this. Damaged checkpoints are set aside."""

        def choose() -> int | None:
            step = self.checkpoints.newest_sound()
            self.checkpoints.set_aside_after(step or 0)
            return step

        step = cluster.on_main(choose)
        return self.checkpoints.load(step) if step else None

    def write_config(self, settings: Settings) -> None:
        # Read back with --config, these would aim at an old path or delete a run.
        write_text(self.path / CONFIG, settings.replace(out=None, overwrite=False).to_yaml())

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        write_json(self.path / SUMMARY, summary)

    def _members_have_work(self) -> bool:
        with suppress(DamagedFileError):
            if any((self.path / name).exists() for name in self.record().get("parts", [])):
                return True
        return any(RunFolder(self.path / name).has_work for name in self.members())

    def _finished_summary(self) -> dict[str, Any] | None:
        with suppress(OSError, ValueError):
            summary = json.loads((self.path / SUMMARY).read_text(encoding="utf-8"))
            return summary | {"out": str(self.path)} if summary.get("finished") else None
        return None


@contextmanager
def claim_run_folder(settings: Destination, name: str, *, wait: bool = False) -> Iterator[RunFolder]:
    """Lock `--out`, or a new folder under runs/. If the run never starts, the folders made for it are removed."""
    path = Path(settings.out).expanduser() if settings.out else unused_run_path(name)
    if not is_main_process():
        yield RunFolder(path, overwrite=settings.overwrite or not settings.out)
        return
    if path.is_file() or (path.exists() and not is_run(path) and any(path.glob("[!.]*"))):
        raise InputError(f"--out {path} holds something other than a run. Choose a new or empty folder.")
    if (other := stage_of(path)) not in (None, name):
        raise InputError(f"--out {path} holds a run of `multicourse {other}`. Choose a new or empty folder.")
    made = list(takewhile(lambda folder: not folder.exists(), (path, *path.parents)))
    with ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            # The system frees the lock when its holder dies, so a killed job never blocks the next.
            stack.enter_context(FileLock(path / LOCK, timeout=-1 if wait and settings.out else 0))
        except Timeout:
            if not settings.out:  # two jobs started in the same second
                yield stack.enter_context(claim_run_folder(settings, name))
                return
            raise BusyError(f"Another job is using --out {path}. Wait for it, or choose another folder.") from None
        except OSError as error:
            raise InputError(f"Cannot write to --out {path}: {error.strerror}.") from None
        try:
            yield RunFolder(path, overwrite=settings.overwrite)
        finally:
            if not is_run(path):
                (path / LOCK).unlink(missing_ok=True)
                for folder in made:
                    with suppress(OSError):
                        folder.rmdir()


def protect_inputs(settings: Destination, *sources: str | None) -> None:
    if settings.out and settings.overwrite:
        out = Path(settings.out).expanduser().resolve()
        for source in filter(None, sources):
            if Path(source).expanduser().resolve().is_relative_to(out):
                raise InputError(
                    f"--overwrite would delete {source}, which this run starts from. Choose another --out."
                )


def _shown(value: Any) -> str:
    return "unset" if value is None else str(value)
