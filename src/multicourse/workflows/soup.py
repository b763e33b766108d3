"""Until the callers import these from soup/command.py."""

from typing import Any

from multicourse.soup.command import finetuning_for
from multicourse.soup.command import make_soup as _make_soup

__all__ = ["finetuning_for", "make_soup"]


def make_soup(settings: Any) -> dict[str, Any]:
    return _make_soup(settings)
