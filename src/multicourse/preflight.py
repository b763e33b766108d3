"""Refusing a mistyped path before torch takes seconds to import. Whatever is not sure is left to the command."""

import re
from pathlib import Path

from multicourse.config.settings import Settings, flag
from multicourse.io.hub import FILE_ENDING
from multicourse.io.text import no_such_path
from multicourse.models.folder import locate
from multicourse.runs.folder import is_run

DATA = ("train", "dev", "test", "unlabelled", "input", "data", "corpus", "check", "tasks", "sources", "predictions")
MODELS = ("model", "models", "teacher", "init_from", "generator", "unseen_by", "run")
NOT_ONLY_A_PATH = re.compile(r"[*?\[:@,]")  # a glob, a list, or a hub data set with its parts


def check_paths(settings: Settings) -> None:
    if (out := getattr(settings, "out", None)) and is_run(Path(out).expanduser()):
        return  # a run may resume without the files that it began with
    for name in (*DATA, *MODELS):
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
