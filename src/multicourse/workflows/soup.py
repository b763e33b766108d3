"""`multicourse soup`: give the merge a judge from pretraining or from fine-tuning.

Each stage is imported only when it is needed, since a plain merge takes less time than importing them.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from multicourse.errors import InputError
from multicourse.finetune.data.settings import ReadingSettings
from multicourse.finetune.predict.settings import EvaluateSettings
from multicourse.finetune.settings import FinetuneSettings
from multicourse.io.hub import FILE_ENDING
from multicourse.runs.folder import stage_of
from multicourse.soup.command import merge_into_folder
from multicourse.soup.members import Member
from multicourse.soup.scorers.base import Scorer
from multicourse.train.cluster import world_size
from multicourse.train.hardware import choose_precision, explaining_memory_errors, local_device
from multicourse.workflows.settings import SoupSettings

FOR_A_TASK = {*ReadingSettings.model_fields, "task", "data", "seed", "precision"}
NOT_FOR_FINETUNE = {"model", "task", "data", "train", "dev", "out", "seeds", "max_minutes", "dry_run"}


def make_soup(settings: SoupSettings) -> dict[str, Any]:
    """Merge models into a Hugging Face folder, and return its recipe and scores."""
    if world_size() > 1:
        raise InputError("A soup is made by one process. Run it without the launcher.")
    choose_precision(settings.precision, local_device())
    for file in filter(None, [*settings.train, settings.data]):
        if FILE_ENDING.search(file) and not Path(file).expanduser().exists():
            raise InputError(f"{file}: no such file.")
    scorer = partial(_task_scorer if settings.names_a_task else _corpus_scorer, settings)
    with explaining_memory_errors("A soup needs room for one model, and for its gradient too if it is learned."):
        return merge_into_folder(settings, _export, scorer if settings.is_scored else None)


def _export(run: Path, step: int, out: Path) -> None:
    from multicourse.pretrain.export import export_models

    export_models(run, step, out)


def _corpus_scorer(settings: SoupSettings, uniform: Path, members: Sequence[Member]) -> Scorer:
    from multicourse.soup.scorers.corpus import corpus_scorer

    run = members[0].run if members[0].run and stage_of(members[0].run.path) == "pretrain" else None
    if not (run or settings.corpus):
        raise InputError(
            "This soup needs scores. Give --data with a labelled file, a --task, or a --corpus"
            + ", or else --weights" * (settings.method == "weighted")
            + "."
        )
    text = settings.model_dump(include={"corpus", "text_field", "encoding", "skip_bad_lines"}, exclude_defaults=True)
    options = settings.model_dump(include={"metric", "sample", "precision", "unseen"})
    return corpus_scorer(uniform, run, text, 1 - settings.report_share, **options)


def _task_scorer(settings: SoupSettings, uniform: Path, members: Sequence[Member]) -> Scorer:
    from multicourse.soup.scorers.task import FinetuningScorer, TaskScorer, has_task_head

    if has_task_head(uniform) and not (settings.train or settings.finetune):
        eval_set = EvaluateSettings(
            **settings.model_dump(include=FOR_A_TASK), model=str(uniform), sample=settings.sample
        )
        return TaskScorer(eval_set, settings.metric, 1 - settings.report_share)
    return FinetuningScorer(finetuning_for(settings, uniform), settings.sample, 1 - settings.report_share)


def finetuning_for(settings: SoupSettings, model: Path) -> FinetuneSettings:
    """How a member without a head is trained before it is scored."""
    options = {name.replace("-", "_"): value for name, value in settings.finetune.items()}
    if fixed := sorted(options.keys() & NOT_FOR_FINETUNE):
        raise InputError(f"--finetune cannot set {fixed[0]}.")
    shared = settings.model_dump(include=FOR_A_TASK) | {"model": model}
    shared |= {"task": [settings.task] if settings.task else [], "train": settings.train, "metric": settings.metric}
    if settings.data and Path(settings.data).expanduser().is_file():
        shared |= {"data": None, "dev" if settings.train else "train": settings.data}
    return FinetuneSettings.load(**shared | options)
