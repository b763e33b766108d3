"""From --tasks and --data to each task's examples."""

import random
from dataclasses import replace
from pathlib import Path

from multicourse.console import hushed, say
from multicourse.errors import InputError
from multicourse.finetune.data.settings import ReadingSettings
from multicourse.finetune.data.sources import find_splits
from multicourse.finetune.data.training_data import TrainingData, read_training_data
from multicourse.finetune.multitask.importance import importance_weights, resampled
from multicourse.finetune.multitask.settings import MixSettings
from multicourse.finetune.settings import FinetuneSettings
from multicourse.finetune.task.subsets import sample
from multicourse.finetune.task.task import is_built_in, load_task, task_file, task_names

MOST_TASKS = 500
# These describe the user's plain files. A task knows its own columns.
COLUMN_OPTIONS = {"text_field", "label_field", "kind"}


def read_mix(settings: MixSettings) -> dict[str, TrainingData]:
    items = task_names(settings.tasks)
    if len(items) > MOST_TASKS:
        raise InputError(f"--tasks names {len(items):,} tasks, and a run takes {MOST_TASKS} at most.")
    sources = {item: _source(item, settings) for item in items}  # a slip in the last is found before any is read
    tasks: dict[str, TrainingData] = {}
    for item, source in sources.items():
        data = read_training_data(source, item if source.task else None)
        for name, other in tasks.items():
            if name == data.task.name:
                raise InputError(f"--tasks has two tasks called {name}. Rename a file, or name it in a task file.")
            if other.train[0].source == data.train[0].source and other.fingerprint == data.fingerprint:
                raise InputError(f"{name} and {data.task.name} would both be read from {data.train[0].source}.")
        if settings.dev_rows:
            dev = {name: sample(rows, data.task.kind, 0, settings.dev_rows) for name, rows in data.dev.items()}
            data = replace(data, dev=dev, sampled=[name for name in dev if len(dev[name]) < len(data.dev[name])])
        tasks[data.task.name] = data
    for name in settings.task_weights:
        if name not in tasks:
            raise InputError(f"--task-weights: {name} is not one of the tasks, which are called {', '.join(tasks)}.")
    return _resembling(tasks, settings) if settings.resemble else tasks


def _resembling(tasks: dict[str, TrainingData], settings: MixSettings) -> dict[str, TrainingData]:
    """The examples of all tasks, drawn anew by their importance. A task that is itself a target stays as it is."""
    with hushed():
        read = [(item, _source(item, settings)) for item in settings.resemble]
        wanted = [read_training_data(source, item if source.task else None) for item, source in read]
    others = {name: data for name, data in tasks.items() if not any(data.train == own.train for own in wanted)}
    if not others or any(data.task.kind == "ranking" for data in others.values()):
        raise InputError("--resemble needs other tasks to draw from, and cannot draw a ranking's candidates apart.")
    weights = importance_weights(
        [example for data in others.values() for example in data.train], [row for data in wanted for row in data.train]
    )
    say(f"Importance sampling: the weights leave an effective {1 / (weights**2).mean():.0%} of the examples.")
    counts = iter(resampled(weights, random.Random(settings.seed).random()))
    for name, data in others.items():
        drawn = [example for example in data.train for _ in range(next(counts))]
        say(f"{name}: {len(drawn):,} draws from {len(data.train):,} examples.")
        others[name] = replace(data, train=drawn if len(drawn) > 1 else data.train[:2])
    return tasks | others


def _source(item: str, settings: MixSettings) -> FinetuneSettings:
    """How `finetune` would be told to read this task."""
    shared, path = {"model", "dev_share", *ReadingSettings.model_fields}, Path(item).expanduser()
    if not is_built_in(item) and path.exists() and path.suffix.lower() not in (".yaml", ".yml"):
        where = {"data": item} if path.is_dir() else {"train": [item]}
        return FinetuneSettings(**settings.model_dump(include=shared), **where)
    options = settings.model_dump(include=shared - COLUMN_OPTIONS)
    return FinetuneSettings(**options, task=[item], data=_folder(item, settings))


def _folder(item: str, settings: MixSettings) -> str | None:
    """The folder that has the task's training set: for a task file its own, or else one of --data."""
    task, own = load_task(item), [] if is_built_in(item) else [str(task_file(item).parent)]
    places = [*own, *settings.data] if task.files else [*settings.data, *own]
    found = {place: splits for place in places if "train" in (splits := find_splits(task, place, settings)).openers}
    # Any train.tsv would pass for the task's, so a folder with the task's name comes first.
    named = [place for place, splits in found.items() if splits.is_named_for(task)]
    return next(iter([*named, *found, *settings.data]), None)
