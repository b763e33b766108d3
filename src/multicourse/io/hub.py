"""Data sets on the hub, and local folders in its layout or from `save_to_disk`. Imports nothing heavy."""

import re
from pathlib import Path
from typing import Any

from multicourse.errors import InputError

DATA_SET_CARD = re.compile(rb"---\s+(?:(?!---).*\n)*?(?:configs|dataset_info):")
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
FILE_ENDING = re.compile(r"\.(txt|md|raw|jsonl?|ndjson|[ct]sv|xlsx|parquet|arrow|gz|bz2|xz|zstd?)$", re.I)
HUB_SHARD = re.compile(r"(train|validation|test)-\d{5}-of-\d{5}")


def could_be_on_hub(name: str) -> bool:
    return bool(HUB_NAME.fullmatch(name)) and not FILE_ENDING.search(name) and not Path(name).parent.exists()


def has_hub_layout(folder: Path) -> bool:
    """Such a folder holds several splits or versions of its data, which `datasets` tells apart."""
    card = folder / "README.md"
    return (
        _is_saved(folder)
        or any(HUB_SHARD.match(path.name) for pattern in ("*-of-*", "data/*-of-*") for path in folder.glob(pattern))
        or (card.is_file() and bool(DATA_SET_CARD.match(card.read_bytes())))
    )


def load_splits(name: str, config: str | None, option: str, *, streaming: bool = False, lone: str) -> dict[str, Any]:
    """The splits by name. A saved data set that has none is called `lone`. Passes on the library's other errors."""
    import datasets

    if _is_saved(Path(name)):
        saved = datasets.load_from_disk(name)
        return saved if isinstance(saved, dict) else {lone: saved}
    try:
        return datasets.load_dataset(name, config, streaming=streaming)
    except ValueError as error:
        if "config" not in str(error).lower():
            raise
        reason = " ".join(str(error).partition("Example of usage")[0].split())[:400]
        raise InputError(f"{name}: {reason} Choose one with {option} {name}:CONFIG.") from error


def _is_saved(folder: Path) -> bool:
    layouts = (["dataset_dict.json"], ["dataset_info.json", "state.json"])
    return any(all((folder / name).is_file() for name in names) for names in layouts)
