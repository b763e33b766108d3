"""`multicourse soup`: check the members, choose their weights, and write the soup.

The scorers are imported only when needed, since that takes longer than a plain merge.
"""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import transformers
from safetensors import SafetensorError

from multicourse.console import say
from multicourse.errors import InputError, MulticourseError, first_line
from multicourse.finetune.data.settings import ReadingSettings
from multicourse.finetune.predict.settings import EvaluateSettings
from multicourse.finetune.settings import FinetuneSettings
from multicourse.io.atomic import locked, new_folder, read_versioned_json, removed_if_empty, unused_run_path, write_json
from multicourse.io.hub import FILE_ENDING
from multicourse.models.loading import load_any_config, load_model
from multicourse.models.names import short_names
from multicourse.runs.folder import stage_of
from multicourse.soup.members import GENERATOR, RECIPE, RECIPE_FORMAT, Member, member_locations, open_member
from multicourse.soup.merger import ModelMerger
from multicourse.soup.report import PLOT, model_card, plot_scores
from multicourse.soup.scorers.base import Scorer
from multicourse.soup.search import WeightSearch, in_proportion
from multicourse.soup.settings import SoupSettings
from multicourse.train.cluster import world_size
from multicourse.train.hardware import DTYPES, choose_precision, explaining_memory_errors, local_device

# The options that may be paths, which a shared soup should not give away.
PLACES = {"models", "out", "overwrite", "corpus", "task", "data", "train"}
TASK_OPTIONS = {*ReadingSettings.model_fields, "task", "data", "seed", "precision"}
CORPUS_OPTIONS = {"corpus", "text_field", "encoding", "skip_bad_lines"}
NOT_FOR_FINETUNE = {"model", "task", "data", "train", "dev", "test", "out", "seeds", "max_minutes", "dry_run"}


def make_soup(settings: SoupSettings) -> dict[str, Any]:
    """Merge models into a Hugging Face folder, and return its recipe and scores."""
    if world_size() > 1:
        raise InputError("A soup is made by one process. Run it without the launcher.")
    choose_precision(settings.precision, local_device())
    for file in filter(None, [*settings.train, settings.data]):
        if FILE_ENDING.search(file) and not Path(file).expanduser().exists():
            raise InputError(f"{file}: no such file.")
    with explaining_memory_errors("A soup needs room for one model, and for its gradient too if it is learned."):
        return _merge(settings)


def _merge(settings: SoupSettings) -> dict[str, Any]:
    locations = member_locations(settings.models)
    names = short_names(locations)
    if settings.weights and len(settings.weights) != len(names):
        raise InputError(f"--weights has {len(settings.weights)} numbers for {len(names)} members: {', '.join(names)}.")
    weights = in_proportion(settings.weights or [1] * len(names))
    out = Path(settings.out).expanduser() if settings.out else unused_run_path("soup")

    with _writing(out, locations, settings.overwrite) as (folder, scratch):
        members = [
            open_member(location, name, scratch / f"member-{number}")
            for number, (location, name) in enumerate(zip(locations, names, strict=True))
        ]
        merger, search = ModelMerger(members, encoder_only=settings.encoder_only), None
        say(f"Merging {len(members)} members.")
        if settings.is_scored:
            scorer = _make_scorer(settings, merger, scratch / "uniform")
            say(f"Scoring by {scorer.measure}.")
            search = WeightSearch(merger, scorer, scratch / "trial", scratch / "trials.json")
            weights = search.weights(settings) if settings.chooses_by_score else weights
        else:
            merger.check_unused(weights)
        merger.write(folder, weights, DTYPES.get(settings.dtype))
        _require_loadable(folder)
        recipe = _recipe(settings, merger, weights, search, folder)
        if search:
            plot_scores(recipe, folder / PLOT)
        (folder / "README.md").write_text(model_card(recipe, load_any_config(str(folder))), encoding="utf-8")
        shutil.rmtree(scratch)
        files = sorted(path.name for path in folder.iterdir())
        write_json(folder / RECIPE, {"format": RECIPE_FORMAT, **recipe, "files": files})
    return recipe | {"out": str(out)}


def finetuning_for(settings: SoupSettings, model: Path) -> FinetuneSettings:
    """How a member without a head is trained before it is scored."""
    options = {name.replace("-", "_"): value for name, value in settings.finetune.items()}
    if fixed := sorted(options.keys() & NOT_FOR_FINETUNE):
        raise InputError(f"--finetune cannot set {fixed[0]}.")
    shared = settings.model_dump(include=TASK_OPTIONS) | {"model": model}
    shared |= {"task": [settings.task] if settings.task else [], "train": settings.train, "metric": settings.metric}
    if settings.data and Path(settings.data).expanduser().is_file():
        shared |= {"data": None, "dev" if settings.train else "train": settings.data}
    return FinetuneSettings.load(**shared | options)


def _make_scorer(settings: SoupSettings, merger: ModelMerger, uniform: Path) -> Scorer:
    """The uniform soup is written first, and shows the scorer what kind of model the trials will be."""
    merger.write(uniform, in_proportion([1] * len(merger.members)), DTYPES["fp32"])
    try:
        if settings.names_a_task:
            return _task_scorer(settings, uniform)
        return _corpus_scorer(settings, uniform, merger.members[0])
    except InputError as error:  # the user has never heard of that folder
        raise InputError(str(error).replace(str(uniform), "Each member")) from error


def _task_scorer(settings: SoupSettings, uniform: Path) -> Scorer:
    from multicourse.soup.scorers.task import FinetuningScorer, TaskScorer, can_predict

    if can_predict(uniform) and not (settings.train or settings.finetune):
        options = settings.model_dump(include=TASK_OPTIONS)
        evaluation = EvaluateSettings(**options, model=str(uniform), sample=settings.sample)
        return TaskScorer(evaluation, settings.metric, settings.report_share)
    return FinetuningScorer(finetuning_for(settings, uniform), settings.sample, settings.report_share)


def _corpus_scorer(settings: SoupSettings, uniform: Path, first: Member) -> Scorer:
    from multicourse.soup.scorers.corpus import corpus_scorer

    run = first.run if first.run and stage_of(first.run.path) == "pretrain" else None
    if not (run or settings.corpus):
        or_weights = ", or else --weights" if settings.method == "weighted" else ""
        raise InputError(
            f"This soup needs scores. Give --data with a labelled file, a --task, or a --corpus{or_weights}."
        )
    text = settings.model_dump(include=CORPUS_OPTIONS, exclude_defaults=True)
    options = settings.model_dump(include={"metric", "sample", "precision", "unseen", "report_share"})
    return corpus_scorer(uniform, run, text, **options)


def _recipe(
    settings: SoupSettings, merger: ModelMerger, weights: Sequence[float], search: WeightSearch | None, soup: Path
) -> dict[str, Any]:
    members = [
        {"name": member.name, "weight": weight, **member.lineage}
        for member, weight in zip(merger.members, weights, strict=True)
    ]
    if search:
        members = [member | {"scores": scores} for member, scores in zip(members, search.member_scores, strict=True)]
    return {
        "method": settings.method,
        "options": settings.model_dump(exclude={"method", "weights", *PLACES}, exclude_defaults=True),
        "members": members,
        "generator": merger.generator is not None,
        "detection_heads": merger.detection_heads is not None,
        "warnings": merger.warnings,
        "scores": search.comparison(soup) if search else None,
    }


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
    written = {RECIPE, *read_versioned_json(out / RECIPE, RECIPE_FORMAT).get("files", [])}
    if others := sorted(path.name for path in out.iterdir() if path.name not in written):
        raise InputError(f"--overwrite would delete {out / others[0]}, which is no part of the soup. Move it first.")


def _require_loadable(folder: Path) -> None:
    """`load_model` refuses a model with a hole in it, or with values that are not finite."""
    for path in filter(Path.is_dir, (folder, folder / GENERATOR)):
        config = load_any_config(str(path))
        load_model(transformers.AutoModel, str(path), config=config, dtype=config.dtype)
