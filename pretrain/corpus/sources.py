"""From the items of --corpus to the files and data sets that they name. Imports nothing heavy."""

import glob
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from multicourse.errors import InputError
from multicourse.io.hub import HubDataSet, could_be_on_hub, has_hub_layout
from multicourse.io.text import ABOUT_THE_DATA, no_such_path
from multicourse.pretrain.corpus.settings import CorpusSettings

MANIFEST = "prepared.json"
WORK_FOLDER, LOCK = ".preparing", ".preparing.lock"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
ARRAY_FILES = ("train.tokens", "train.ends", "train.counts", "held_out.tokens", "held_out.ends")
CORPUS_FILES = (*TOKENIZER_FILES, *ARRAY_FILES, MANIFEST)  # all that `prepare` leaves in a folder, in that order
TOOL_FOLDERS = ("__MACOSX", "__pycache__")


@dataclass(frozen=True)
class Demo:
    python: str = sys.version


@dataclass(frozen=True)
class File:
    path: Path
    size: int
    times: tuple[int, int]  # mtime, and ctime, which also moves when a tool puts mtime back
    named: bool  # by the user, and not merely found in a folder or by a glob


@dataclass(frozen=True)
class DataSet:
    name: str  # on the hub, or a local folder
    config: str | None
    split: str | None
    files: tuple[File, ...] = ()  # of a local folder


Input = Demo | File | DataSet


@dataclass(frozen=True)
class RawSource:
    name: str
    inputs: list[Input]
    left_out: list[Path] = field(default_factory=list)


def find_sources(settings: CorpusSettings) -> list[RawSource | Path]:
    """One entry for each item of --corpus. A path is a prepared corpus."""
    sources = [_find(item) for item in settings.corpus] or [RawSource("demo", [Demo()])]
    if not prepared_folders(sources):
        check_weights(settings, len(sources))
    return sources


def prepared_folders(found: Sequence[RawSource | Path]) -> list[Path]:
    return [item for item in found if isinstance(item, Path)]


def raw_sources(found: Sequence[RawSource | Path]) -> list[RawSource]:
    """With each hub data set fixed at its present commit, so that a resumed run never splices two versions."""

    def pin(origin: Input) -> Input:
        if isinstance(origin, DataSet):
            return replace(origin, name=HubDataSet(origin.name, origin.config, "--corpus").pinned)
        return origin

    return [replace(item, inputs=list(map(pin, item.inputs))) for item in found if isinstance(item, RawSource)]


def check_weights(settings: CorpusSettings, sources: int) -> None:
    if len(settings.corpus_weights) not in (0, sources):
        raise InputError(
            f"--corpus-weights needs one number for each source: the corpus has {sources}, "
            f"and {len(settings.corpus_weights)} were given. Quote a glob to make its files one source."
        )


def size_of(origin: Input) -> int:
    """A file's bytes, or a guess for a data set, whose size is not known beforehand."""
    return origin.size if isinstance(origin, File) else 1 << 28


def _find(item: str) -> RawSource | Path:
    path = Path(item).expanduser()
    if path.is_file():
        return RawSource(item, [_file(path, named=True)])
    if _is_prepared(path):
        return path
    if (path / WORK_FOLDER).is_dir():
        raise InputError(f"{item} is not fully prepared. Run the same `multicourse prepare` again to finish it.")
    if path.is_dir():
        return _data_set(item, item) if has_hub_layout(path) else _gather(item, [path])
    if path.exists():
        raise InputError(f"--corpus {item} is a pipe or a device, which can be read only once. Save it to a file.")
    if glob.has_magic(item):
        return _gather(item, sorted(map(Path, glob.glob(str(path), recursive=True))))  # noqa: PTH207
    name, *choices = item.split(":", 2)
    if name and (Path(name).expanduser().is_dir() or could_be_on_hub(name)):
        return _data_set(item, name, *choices)
    raise no_such_path(item, "--corpus")


def _data_set(item: str, name: str, config: str = "", split: str = "") -> RawSource:
    folder = Path(name).expanduser()
    if not folder.is_dir():
        return RawSource(item, [DataSet(name, config or None, split or None)])
    left_out: list[Path] = []
    paths = [*_walk(folder, left_out), *filter(Path.is_file, left_out)]
    files = tuple(_file(path, named=False) for path in paths)
    return RawSource(item, [DataSet(str(folder.resolve()), config or None, split or None, files)])


def _gather(item: str, roots: list[Path]) -> RawSource:
    left_out: list[Path] = []
    # `**` matches both a folder and what it holds.
    matched = set(roots)
    paths = [path for root in roots if matched.isdisjoint(root.parents) for path in _walk(root, left_out)]
    if not paths:
        aside = f" but {left_out[0].name}, which is read only when named" if left_out else ""
        raise InputError(f"--corpus {item} {'holds' if roots else 'matches'} no files{aside}.")
    return RawSource(item, [_file(path, named=False) for path in paths], left_out)


def _walk(path: Path, left_out: list[Path], above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The files at or under a path, in name order. Links are followed, unless they lead in a circle."""
    if not path.is_dir():
        if ABOUT_THE_DATA.fullmatch(path.name) or (path.exists() and not path.is_file()):
            left_out.append(path)
        elif not (path.name in CORPUS_FILES and _is_prepared(path.parent)):
            yield path
        return
    if path.resolve() in above:
        return
    try:
        children, above = sorted(path.iterdir()), (*above, path.resolve())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    for child in children:
        if child.name in (WORK_FOLDER, LOCK):
            continue
        if child.name.startswith(".") or child.name in TOOL_FOLDERS:
            left_out.append(child)
        else:
            yield from _walk(child, left_out, above)


def _is_prepared(folder: Path) -> bool:
    """True even for a damaged corpus, and false if another tool's file has the manifest's name."""
    return (folder / MANIFEST).is_file() and any((folder / name).exists() for name in ARRAY_FILES)


def _file(path: Path, *, named: bool) -> File:
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    return File(path, status.st_size, (status.st_mtime_ns, status.st_ctime_ns), named)
