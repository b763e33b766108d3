"""Until the pipeline imports RECIPE from members.py."""

from multicourse.soup.members import RECIPE

__all__ = ["RECIPE"]
