"""To be removed with its last caller."""

from pathlib import Path


def guess_encoding(path: Path) -> str | None:
    return None
