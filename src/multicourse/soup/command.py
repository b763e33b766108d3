"""From the members' locations to a finished soup folder, which appears whole or not at all."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import transformers
from safetensors import SafetensorError

from multicourse.console import say
from multicourse.errors import InputError, MulticourseError, first_line
from multicourse.io.atomic import locked, new_folder, read_versioned_json, removed_if_empty, unused_run_path, write_json
from multicourse.models.loading import load_any_config, load_model
from multicourse.soup import search
from multicourse.soup.members import GENERATOR, Export, Member
from multicourse.soup.merger import ModelMerger
from multicourse.soup.report import PLOT, model_card, plot_scores
from multicourse.soup.scorers.base import Scorer
from multicourse.soup.search import WeightSearch
from multicourse.soup.settings import MergeSettings
from multicourse.soup.sources import RECIPE, expanded, short_names
from multicourse.train.hardware import DTYPES

FORMAT = 1
# The options that may be paths, which a recipe should not give away.
PLACES = {"models", "out", "overwrite", "corpus", "task", "data", "train"}

Appoint = Callable[[Path, Sequence[Member]], Scorer]  # gets the folder of the uniform soup


def merge_into_folder(settings: MergeSettings, export: Export, appoint: Appoint | None) -> dict[str, Any]:
    """Without `appoint`, nothing is scored."""
    locations = expanded(settings.models)
    names = short_names(locations)
    if settings.weights and len(settings.weights) != len(names):
        raise InputError(f"--weights has {len(settings.weights)} numbers for {len(names)} members: {', '.join(names)}.")
    weights = search.in_proportion(settings.weights or [1] * len(names))
    out = Path(settings.out).expanduser() if settings.out else unused_run_path("soup")

    with _writing(out, locations, settings.overwrite) as (folder, scratch):
        members = [
            Member.at(location, name, export, scratch / f"member-{number}")
            for number, (location, name) in enumerate(zip(locations, names, strict=True))
        ]
        merger, tasting = ModelMerger(members, encoder_only=settings.encoder_only), None
        say(f"Merging {len(members)} members.")
        if appoint:
            merger.write(scratch / "uniform", search.in_proportion([1] * len(names)), DTYPES["fp32"])
            try:
                scorer = appoint(scratch / "uniform", members)
            except InputError as error:  # the user has never heard of that folder
                raise InputError(str(error).replace(str(scratch / "uniform"), "Each member")) from error
            say(f"Scoring by {scorer.measure}.")
            tasting = WeightSearch(merger, scorer, scratch / "trial")
            weights = tasting.weights(settings) if settings.chooses_by_score else weights
        else:
            merger.check_unused(weights)
        merger.write(folder, weights, DTYPES.get(settings.dtype))
        _require_loadable(folder)

        recipe: dict[str, Any] = {
            "method": settings.method,
            "options": settings.model_dump(exclude={"method", "weights", *PLACES}, exclude_defaults=True),
            "members": [
                {"name": member.name, "weight": weight, **member.lineage}
                | ({"scores": tasting.of_members[number]} if tasting else {})
                for number, (member, weight) in enumerate(zip(members, weights, strict=True))
            ],
            "generator": merger.generator is not None,
            "detection_heads": merger.heads is not None,
            "warnings": merger.warnings,
            "scores": tasting.comparison(folder) if tasting else None,
        }
        if tasting:
            plot_scores(recipe, folder / PLOT)
        (folder / "README.md").write_text(model_card(recipe, load_any_config(str(folder))), encoding="utf-8")
        shutil.rmtree(scratch)
        write_json(folder / RECIPE, {"format": FORMAT, **recipe, "files": sorted(own.name for own in folder.iterdir())})
    return recipe | {"out": str(out)}


@contextmanager
def _writing(out: Path, locations: Sequence[str], overwrite: bool) -> Iterator[tuple[Path, Path]]:
    """Yield the folder to fill, and a scratch folder on the same disk."""
    target = out.resolve()

    def refuse_to_share() -> NoReturn:
        raise InputError(f"Another job is writing {out}. Wait for it, or choose another --out.")

    _require_free(out, locations, overwrite)
    try:
        with (
            removed_if_empty(target.parent),
            locked(target.with_name(f".{target.name}.lock"), refuse_to_share),
            new_folder(target) as folder,
        ):
            (folder / ".scratch").mkdir()
            yield folder, folder / ".scratch"
            _require_free(out, locations, overwrite)  # scoring may have taken hours
    except (OSError, SafetensorError) as error:
        raise MulticourseError(f"Cannot write {out}: {first_line(error)}. Nothing was changed.") from error


def _require_free(out: Path, locations: Sequence[str], overwrite: bool) -> None:
    if out.resolve() == Path.cwd():
        raise InputError("--out is the current folder, which a soup would replace. Name a new one.")
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if not (out / RECIPE).is_file():
        raise InputError(f"--out {out} holds something other than a soup. Choose a new or empty folder.")
    if not overwrite:
        raise InputError(f"{out} already holds a soup. Choose another --out, or pass --overwrite.")
    for location in locations:
        if Path(location).expanduser().resolve().is_relative_to(out.resolve()):
            raise InputError(f"--overwrite would delete {location}, which is a member. Choose another --out.")
    written = {RECIPE, *read_versioned_json(out / RECIPE, FORMAT).get("files", [])}
    if others := sorted(own.name for own in out.iterdir() if own.name not in written):
        raise InputError(f"--overwrite would delete {out / others[0]}, which is no part of the soup. Move it first.")


def _require_loadable(folder: Path) -> None:
    """`load_model` refuses a model with a hole in it, or with values that are not finite."""
    for path in filter(Path.is_dir, (folder, folder / GENERATOR)):
        config = load_any_config(str(path))
        load_model(transformers.AutoModel, str(path), config=config, dtype=config.dtype)
