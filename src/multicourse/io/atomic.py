"""Writing files so that a kill or a full disk never leaves half of one, and two jobs never write the same."""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock, Timeout

from multicourse.errors import InputError, first_line

PARTIAL_SUFFIX = ".partial"


def sync(path: Path) -> None:
    """Force a file, or a folder's list of names, onto the disk."""
    if os.name == "nt":  # Windows cannot sync a folder or a read-only handle
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}{PARTIAL_SUFFIX}")


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once the block ends without an error."""
    partial = partial_path(path)
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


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


class DamagedFileError(InputError):
    """A file of ours that no longer holds what was written."""


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder that takes the place of `path` once the block ends without an error."""
    partial = partial_path(path)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for written in (*partial.rglob("*"), partial):
            sync(written)
        remove_folder(path)
        partial.rename(path)
        sync(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Rename first, so that a kill leaves no half-emptied folder under the real name."""
    if path.exists():
        doomed = path.with_name(f".{path.name}.old{PARTIAL_SUFFIX}")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(path.rename(doomed), ignore_errors=True)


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
        with suppress(OSError):
            for path in made:
                path.rmdir()


def unused_run_path(name: str) -> Path:
    """Where a command without --out writes."""
    stem = f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    return next(path for number in count(1) if not (path := Path(stem + f"-{number}" * (number > 1))).exists())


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
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()
