"""The list of the files that we wrote in a folder. We never remove a file that is not on it."""

import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

LEDGER = ".written"
PARTIAL_SUFFIX = ".partial"  # of scratch files and folders, which are ours with all that they hold

_recording: ContextVar[tuple["Ledger", ...]] = ContextVar("recording", default=())


@dataclass(frozen=True)
class Ledger:
    """A JSON string on each line, naming a file or a folder that keeps a list of its own."""

    root: Path

    @property
    def path(self) -> Path:
        return self.root / LEDGER

    def entries(self) -> set[Path]:
        """Those that exist."""
        names = set()
        for line in self.path.read_bytes().splitlines() if self.path.is_file() else ():
            with suppress(ValueError):  # a line that a kill cut short
                names.add(str(json.loads(line)))
        paths = (self.root / name for name in names if Path(name).name not in ("", ".."))
        return {path for path in paths if path.exists() and belongs_to(self.root, path)}

    def add(self, *paths: Path) -> None:
        """Call this before writing them, so that a kill leaves nothing unlisted."""
        names = (path.absolute().relative_to(self.root.absolute()).as_posix() for path in paths)
        with self.path.open("a", encoding="utf-8") as file:
            file.write("".join(f"\n{json.dumps(name)}" for name in names))

    def remove(self, path: Path) -> None:
        """Remove the listed files at or below `path`."""
        below = [entry for entry in self.entries() if entry.absolute().is_relative_to(path.absolute())]
        remove_files([entry for entry in below if entry.is_file() or is_scratch(entry)], up_to=path.parent)

    def remove_scratch(self) -> None:
        """What killed jobs left behind. Call this only while holding the folder's lock."""
        remove_files(list(filter(is_scratch, self.entries())), up_to=self.root)


@contextmanager
def recording(root: Path) -> Iterator[Ledger]:
    """List what `new_file` and `new_folder` write below `root`, until the block ends."""
    token = _recording.set((*_recording.get(), ledger := Ledger(root)))
    try:
        yield ledger
    finally:
        _recording.reset(token)


def ledger_for(path: Path) -> Ledger | None:
    """The innermost ledger that is recording above `path`."""
    above = [ledger for ledger in _recording.get() if ledger.root.absolute() in path.absolute().parents]
    return above[-1] if above else None


def record(*paths: Path) -> None:
    """List files that are written by other means than `new_file` and `new_folder`."""
    if paths and (ledger := ledger_for(paths[0])):
        ledger.add(*paths)


def belongs_to(folder: Path, path: Path) -> bool:
    """A folder may have come from anyone, so no link leads out of it, except to checkpoints on another disk."""
    parent, elsewhere = path.parent.resolve(), (folder / "checkpoints").resolve()
    if (parent.parent == elsewhere and "step-" in parent.name) or (parent == elsewhere and is_scratch(path)):
        return True
    return parent.is_relative_to(folder.resolve())


def is_scratch(path: Path) -> bool:
    return path.name.startswith(".") and path.name.endswith(PARTIAL_SUFFIX)


def files_below(folder: Path) -> list[Path]:
    return sorted(Path(parent, name) for parent, _, names in os.walk(folder) for name in names)


def remove_files(files: Collection[Path], *, up_to: Path) -> None:
    """Also remove the folders below `up_to` that this leaves empty."""
    for path in files:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
    remove_if_empty({folder for path in files for folder in path.parents if up_to in folder.parents})


def remove_if_empty(folders: Iterable[Path]) -> None:
    for folder in sorted(folders, reverse=True):  # the deepest first
        with suppress(OSError):
            folder.rmdir()
