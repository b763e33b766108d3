"""Writing files so that a kill or a full disk never leaves half of one, and two jobs never write the same."""

import errno
import hashlib
import json
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock, Timeout

from multicourse.console import warn
from multicourse.errors import InputError, MulticourseError, first_line
from multicourse.io.ledger import PARTIAL_SUFFIX, files_below, ledger_for, record, remove_files, remove_if_empty

DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class DamagedFileError(InputError):
    """A file of ours that no longer holds what was written."""


def sync(path: Path) -> None:
    """Force a file, or a folder's list of names, onto the disk."""
    if os.name == "nt":  # Windows cannot sync a folder or a read-only handle
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once the block ends without an error."""
    before = _version(path)
    with _scratch(path) as partial:
        yield partial
        sync(partial)
        if _version(path) != before:
            kept = partial.rename(_unused(path))
            raise MulticourseError(f"Another job wrote {path} in the meantime. This job's result is in {kept}")
        _make_way([path])
        partial.replace(path)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder whose files become those of `path` once the block ends without an error.

    They replace what the ledger lists there. Any other files stay.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with _scratch(path) as partial:
        partial.mkdir()
        yield partial
        for written in (*partial.rglob("*"), partial):
            sync(written)
        targets = {file: path / file.relative_to(partial) for file in files_below(partial)}
        remove_written(path)
        _make_way(list(targets.values()))
        if path.exists():
            for file, target in targets.items():
                target.parent.mkdir(parents=True, exist_ok=True)
                file.replace(target)
        else:
            partial.rename(path)
        sync(path.parent)


def remove_written(path: Path) -> None:
    """Remove what the recording ledger lists at or below `path`."""
    if path.exists() and (ledger := ledger_for(path)):
        ledger.remove(path)


@contextmanager
def _scratch(path: Path) -> Iterator[Path]:
    """A name beside `path` that no other writer has."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        record(partial)
        yield partial
    except OSError as error:
        if error.errno in DISK_IS_FULL:
            error.filename = str(path)
        raise
    finally:
        remove_files([partial], up_to=path.parent)


def _make_way(paths: list[Path]) -> None:
    """List these as ours. A file of the user's that has one of the names is renamed, and not replaced."""
    if paths and (ledger := ledger_for(paths[0])):
        taken = [path for path in paths if path.exists()]
        ours = {entry.absolute() for entry in ledger.entries()} if taken else set()
        for path in (path for path in taken if path.absolute() not in ours):
            warn(f"{path} was not written by this run, and is kept as {path.rename(_unused(path)).name}.")
        ledger.add(*paths)


def _version(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_ino, path.stat().st_mtime_ns) if path.exists() else None


def _unused(path: Path) -> Path:
    return next(other for number in count(2) if not (other := path.with_stem(f"{path.stem}-{number}")).exists())


def write_text(path: Path, text: str) -> None:
    with new_file(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def read_versioned_json(path: Path, newest_format: int) -> dict[str, Any]:
    """Read the JSON object that describes one of our stored formats."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        too_new = content["format"] > newest_format
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedFileError(f"{path} is missing or damaged ({first_line(error)}).") from error
    if too_new:
        raise InputError(f"{path} has format {content['format']}, from a newer multicourse. Upgrade to open it.")
    return content


@contextmanager
def locked(path: Path, when_busy: Callable[[], None]) -> Iterator[None]:
    """Hold a lock, which the system frees if the process dies. If another has it, call `when_busy` and then wait."""
    lock = FileLock(path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        when_busy()
        lock.acquire(poll_interval=0.2)
    try:
        yield
    finally:
        with suppress(OSError):  # Windows cannot remove an open file
            path.unlink()
        lock.release()


@contextmanager
def removed_if_empty(folder: Path) -> Iterator[None]:
    """Make a folder. If nothing comes to be written there, remove it and whichever parents were made for it."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}.") from error
    try:
        yield
    finally:
        remove_if_empty(made)


def unused_run_path(name: str) -> Path:
    """Where a command without --out writes."""
    path = Path(f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}")
    return _unused(path) if path.exists() else path


def require_free(path: Path, overwrite: bool) -> None:
    """Check, before any long work, that an --out file can be written."""
    if path.is_dir():
        raise InputError(f"--out {path} is a folder. Name a file.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Choose another --out, or pass --overwrite.")
    nearest = next(folder for folder in path.absolute().parents if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"Cannot write --out {path}: {nearest} is not a folder that you may write to.")


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
