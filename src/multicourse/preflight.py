"""Refusing a mistyped path before torch takes seconds to import. Whatever is not sure is left to the command."""

import re
from pathlib import Path

from multicourse.config.settings import Settings, flag
from multicourse.finetune.task.task import task_file, task_names
from multicourse.io.hub import FILE_ENDING
from multicourse.io.text import no_such_path
from multicourse.models.folder import locate
from multicourse.runs.folder import is_run

DATA = (
    *("train", "dev", "test", "unlabelled", "input", "data", "corpus", "check", "tasks", "sources", "predictions"),
    *("beside", "from_", "deepspeed"),
)
MODELS = ("model", "models", "teacher", "init_from", "generator", "unseen_by", "run")
NOT_ONLY_A_PATH = re.compile(r"[*?\[:@,]")  # a glob, a list, or a hub data set with its parts


def check_paths(settings: Settings) -> None:
    if (out := getattr(settings, "out", None)) and is_run(Path(out).expanduser()):
        return  # a run may resume without the files that it began with
    asked = getattr(settings, "task", None) or []
    for task in task_names(asked) if isinstance(asked, list) else [asked]:
        if task != "blimp":  # which only `evaluate` knows
            task_file(task)
    texts = () if settings.positional == "text" else ("text",)  # `detect` takes the text itself
    for name in (*DATA, *texts, *MODELS):
        given = getattr(settings, name, None)
        for location in given if isinstance(given, list) else [given]:
            if (
                not isinstance(location, str)
                or NOT_ONLY_A_PATH.search(location)
                or Path(location).expanduser().exists()
            ):
                continue
            if name in MODELS and not FILE_ENDING.search(location):
                locate(location)
            elif FILE_ENDING.search(location) or location.startswith(("/", ".", "~")):
                raise no_such_path(location, "" if name == settings.positional else flag(name))
