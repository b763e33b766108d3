"""The last lines of a command: what its result shows, and what to run next on the user's own files."""

import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from multicourse.config.settings import flag
from multicourse.finetune.data.settings import ReadingSettings
from multicourse.finetune.meta.settings import BASELINES, FewshotSettings, MetaSettings
from multicourse.finetune.multitask.settings import MixSettings
from multicourse.finetune.settings import FinetuneSettings
from multicourse.finetune.task.task import is_built_in, task_names
from multicourse.models.loading import load_any_config
from multicourse.report.health import task_finding
from multicourse.soup.settings import SoupSettings

Result = Mapping[str, Any]

ENOUGH_TO_HOLD_OUT = 5  # rows of a class
SENTENCE_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def after_finetune(settings: FinetuneSettings, summary: Result) -> Iterator[str]:
    yield from ()


def after_multitask(settings: MixSettings, summary: Result) -> Iterator[str]:
    tasks = [task for task in summary["tasks"].values() if "baseline" in task]
    if doubts := [found.text for found in map(task_finding, tasks) if found.level != "healthy"]:
        yield from doubts
    elif tasks:
        yield f"Better than a constant answer: {', '.join(task['task'] for task in tasks)}."
    yield "To see whether the encoder is now a better start for a task, compare:"
    for model in (summary["out"], settings.model):
        yield _command("finetune", "--model", model, *_one_task(settings))


def after_meta(settings: MetaSettings, summary: Result) -> Iterator[str]:
    if settings.tasks:
        yield from after_multitask(settings, summary)
        return
    yield _beside_chance(summary)
    if not summary["classes"]["test"]:
        yield "No class was kept unseen, so test the encoder on other data:"
        yield _command("fewshot", "--model", summary["out"], "--data", "OTHER_CLASSES")
        return
    episodes = ["--data", *settings.data, "--ways", settings.ways, "--shots", settings.shots, *_reading(settings)]
    episodes += ["--method", "nil"] if settings.algorithm in BASELINES else []
    yield "To see whether the encoder got better, score it and its start on the same episodes of unseen classes:"
    yield _command("fewshot", "--model", summary["out"], *episodes)
    yield _command("fewshot", "--model", settings.model, "--unseen-by", summary["out"], *episodes)


def after_fewshot(settings: FewshotSettings, result: Result) -> Iterator[str]:
    if settings.data:
        yield f"{_beside_chance(result)} To make a classifier with this encoder:"
        yield _command("fewshot", "--model", settings.model, "--train", "YOUR_EXAMPLES")
        return
    yield "It learned from every row, so it has no score yet. To test it:"
    yield _command("evaluate", "--model", result["out"], "--data", "OTHER_LABELLED_ROWS")
    if result["examples"] >= ENOUGH_TO_HOLD_OUT * len(result["labels"]):
        yield "There are also enough rows to hold some out, and to compare a model with baselines:"
        yield _command("finetune", "--model", settings.model, "--train", *settings.train, *_reading(settings))


def after_soup(settings: SoupSettings, recipe: Result) -> Iterator[str]:
    architecture = (load_any_config(recipe["out"]).architectures or [""])[0]
    is_task_model = architecture.endswith(("Classification", "QuestionAnswering"))
    if not recipe["scores"]:
        labelled = f"{'--data' if is_task_model else '--train'} YOUR_LABELLED_FILE"
        data = "--corpus YOUR_TEXT" if recipe["detection_heads"] else labelled
        yield f"It was not scored. To compare it with its members, add {data} and --overwrite."
    yield "Next:"
    if is_task_model:
        yield _command("predict", "--model", recipe["out"], "--input", "YOUR_FILE", "--out", "labelled.csv")
    else:
        yield _command("finetune", "--model", recipe["out"], "--train", *(settings.train or ["YOUR_LABELLED_FILE"]))


def _beside_chance(result: Result) -> str:
    chance = 1 / result["ways"]
    is_above = (result["accuracy"] or 0) - (result["ci95"] or 0) > chance
    return f"That is {'better' if is_above else 'not clearly better'} than guessing, which gives {chance:.4f}."


def _one_task(settings: MixSettings) -> list[Any]:
    """The options of `finetune` for the user's first own task, or else for the first built-in one."""
    item = min(task_names(settings.tasks), key=is_built_in)
    path = Path(item).expanduser()
    if is_built_in(item) or path.suffix.lower() in (".yaml", ".yml"):
        folders = settings.data if len(settings.data) < 2 else ["ITS_FOLDER"]
        return ["--task", item, *(["--data", *folders] if folders else [])]
    return ["--data" if path.is_dir() else "--train", item, *_reading(settings)]


def _reading(settings: ReadingSettings) -> Iterator[Any]:
    """The options that the user's files needed."""
    for name, value in settings.model_dump(include=set(ReadingSettings.model_fields), exclude_defaults=True).items():
        yield flag(name)
        if value is not True:
            yield from value if isinstance(value, list) else [value]


def _command(*words: Any) -> str:
    return "  " + shlex.join(["multicourse", *map(str, words)])
