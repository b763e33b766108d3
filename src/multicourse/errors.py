"""The errors that users are meant to read. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable
from importlib import import_module
from typing import Any


class MulticourseError(Exception):
    """A run that cannot go on. The message gives the cause and the remedy."""

    exit_status = 1


class InputError(MulticourseError, ValueError):
    """A bad option, file or model. The message names it and the remedy."""

    exit_status = 2


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence offering the nearest known word, with a leading space, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """A library's error, cut to what fits in one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def import_optional(module: str, package: str) -> Any:
    """A library that is not installed with us, and comes with `package`."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(f"This needs {module} ({first_line(error)}). Run: pip install '{package}'") from None
