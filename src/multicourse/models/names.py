"""Names for models, runs and files in what gets shared, where a local path should not appear."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath

from multicourse.models.folder import PART_FOLDERS


def short_names(locations: Sequence[str]) -> list[str]:
    """As little of each path as tells it from the others. A hub name stays whole."""
    paths = [_resolved_parts(location) for location in locations]
    depths = range(1, 1 + max(map(len, paths), default=1))
    depth = next(depth for depth in depths if len({parts[-depth:] for parts in paths}) == len(set(paths)))
    return _numbered("/".join(parts[-depth:]) for parts in paths)


def base_names(paths: Sequence[str]) -> list[str]:
    """Only the last part of each path, which may be from another machine. Equal names are numbered."""
    return _numbered(_without_part_folder(PureWindowsPath(path).parts or (path,))[-1] for path in paths)


def _resolved_parts(location: str) -> tuple[str, ...]:
    path = Path(location).expanduser()
    return _without_part_folder(path.resolve().parts[1:]) if path.exists() else (location,)


def _without_part_folder(parts: tuple[str, ...]) -> tuple[str, ...]:
    return parts[:-1] if len(parts) > 1 and parts[-1] in PART_FOLDERS else parts


def _numbered(names: Iterable[str]) -> list[str]:
    numbered, counts = [], Counter[str]()
    for name in names:
        counts[name] += 1
        numbered.append(name if counts[name] == 1 else f"{name} ({counts[name]})")
    return numbered
