"""From what the user named to the soup's members, each with a short name."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from multicourse.console import say
from multicourse.errors import InputError
from multicourse.models.loading import TASK_MODEL
from multicourse.runs.checkpoints import Checkpoints
from multicourse.runs.folder import CHECKPOINTS, RunFolder, is_run, stage_of
from multicourse.soup.settings import MOST_MEMBERS

RECIPE = "soup.json"
PART_FOLDERS = ("encoder", TASK_MODEL)


def expanded(locations: Sequence[str]) -> list[str]:
    """One location for each member."""
    members = [member for location in locations for member in _within(location, alone=len(locations) == 1)]
    if len(members) < 2:
        raise InputError(f"{locations[0]} is a single model. A soup needs two or more.")
    if len(members) > MOST_MEMBERS:
        raise InputError(f"That is {len(members):,} members, and a soup takes {MOST_MEMBERS:,}.")
    return members


def short_names(locations: Sequence[str]) -> list[str]:
    """As little of each path as tells it from the others. A soup gets shared, and whole paths should not go with it."""
    paths = [_parts(location) for location in locations]
    depth = next(depth for depth in range(1, 1 + max(map(len, paths))) if _are_told_apart(paths, depth))
    names, seen = [], Counter[str]()
    for name in ("/".join(parts[-depth:]) for parts in paths):
        seen[name] += 1
        names.append(name + f" ({seen[name]})" * (seen[name] > 1))
    return names


def _within(location: str, alone: bool) -> list[str]:
    path = Path(location).expanduser()
    if path.name == CHECKPOINTS and is_run(path.parent):
        checkpoints = Checkpoints(path)
        return [str(checkpoints.path(step)) for step in checkpoints.steps()] or [location]
    if stage_of(path) == "ingredients":
        names = RunFolder(path).record()["members"]
        if unfinished := [name for name in names if not RunFolder(path / name).summary]:
            raise InputError(
                f"{len(unfinished)} of the {len(names)} ingredients in {location} are not finished, such as "
                f"{unfinished[0]}. Finish them, or name the others one by one."
            )
        return [str(path / name) for name in sorted(names, key=_naturally)]
    if is_run(path):  # a sweep stands for its best run, unless there is nothing else to merge that with
        runs = (RunFolder(path).summary or {}).get("runs", []) if alone else []
        return [str(path / name) for name in runs] or [location]
    if path.is_dir() and not _is_model(path):
        return _models_in(path) or [location]
    return [location]


def _models_in(folder: Path) -> list[str]:
    children = sorted(folder.glob("[!.]*/"), key=lambda child: _naturally(child.name))
    for child in children:
        if not _is_model(child) and any(child.glob("*.safetensors")):
            raise InputError(f"{child} has weights and no config.json. Give it one, or name the members one by one.")
    models = [child for child in children if _is_model(child)]
    soups = [child for child in models if (child / RECIPE).is_file()]
    if 0 < len(soups) < len(models):  # earlier soups of these same members, as a rule
        say(f"Passing over the soups in {folder}: {', '.join(soup.name for soup in soups)}.")
        models = [child for child in models if child not in soups]
    return list(map(str, models))


def _is_model(path: Path) -> bool:
    return is_run(path) or any((path / part / "config.json").is_file() for part in (".", *PART_FOLDERS))


def _naturally(name: str) -> list[str | int]:
    """checkpoint-500 comes before checkpoint-1000."""
    return [int(piece) if piece.isdecimal() else piece for piece in re.split(r"(\d+)", name)]


def _parts(location: str) -> tuple[str, ...]:
    path = Path(location).expanduser()
    if not path.exists():
        return (location,)
    parts = path.resolve().parts[1:]
    return parts[:-1] if len(parts) > 1 and parts[-1] in PART_FOLDERS else parts


def _are_told_apart(paths: Sequence[tuple[str, ...]], depth: int) -> bool:
    return len({parts[-depth:] for parts in paths}) == len(set(paths))
