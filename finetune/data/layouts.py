"""What labelling tools and public sets write in place of a table, as rows with a "text" and a "label"."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import dropwhile
from pathlib import Path
from typing import Any

from multicourse.errors import InputError
from multicourse.finetune.data import label_studio
from multicourse.io.cells import as_list, is_blank
from multicourse.io.records import Record
from multicourse.io.tables import BINARY_SUFFIXES, TEXT_SUFFIXES
from multicourse.io.text import ABOUT_THE_DATA, BadLineError, BadLineHandler, InputFile, open_input

FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")
PRODIGY_ANSWERS = ("accept", "reject", "ignore")
PRODIGY_KEYS = {"accept", "label", "spans", "tokens", "_input_hash"}
DOCCANO_COLUMN = "Comments"
SHORTEST_UNFINISHED, LEAST_CHANCE = 10, 1e-6
UNLABELLED_FOLDERS = ("unsup", "unlabelled", "unlabeled")
SPLIT_FOLDERS = ("train", "training", "dev", "valid", "validation", "val", "test")


def from_labelling_tools(records: Iterable[Record]) -> Iterator[Record]:
    """Other records pass as they are. A label is a name, a list of names or a list of character spans."""
    for line, values in records:
        if label_studio.is_flat_export(*values):
            yield Record(line, {name: label_studio.plain_cell(cell) for name, cell in values.items()})
        elif values.get("answer") in PRODIGY_ANSWERS and not PRODIGY_KEYS.isdisjoint(values):
            yield Record(line, _prodigy(values))
        elif isinstance(values.get("cats"), dict) and "label" not in values:
            yield Record(line, _without(values, "cats") | {"label": _categories(values["cats"])})
        else:
            yield Record(line, values)


def require_finished(source: str, labels: Sequence[Any]) -> None:
    """doccano also exports the rows that its user has not reached, and they look like rows where nothing applies."""
    is_empty = [is_blank(cell) or as_list(cell) == [] for cell in labels]
    done = len(list(dropwhile(bool, reversed(is_empty))))
    tail, share = len(labels) - done, (sum(is_empty[:done]) + 1) / (done + 2)
    if done and tail >= SHORTEST_UNFINISHED and share**tail < LEAST_CHANCE:
        raise InputError(
            f"The last {tail:,} rows of {source} have no label, as doccano writes rows that nobody has labelled yet. "
            "Export only the approved rows. If these were checked and have none, shuffle the file."
        )


def inner_cells(values: Mapping[str, Any], levels: int = 3) -> dict[str, Any]:
    """What a row's objects hold, under names such as meta.label."""
    cells: dict[str, Any] = {}
    for outer, value in values.items():
        if levels and isinstance(value, dict):
            cells |= {f"{outer}.{name}": cell for name, cell in (value | inner_cells(value, levels - 1)).items()}
    return cells


def _prodigy(row: Mapping[str, Any]) -> dict[str, Any]:
    """A rejected row says only what its label is not. A text without entities has no "spans"."""
    label = row.get("spans") or row.get("accept", row.get("label", []))
    kept = _without(row, "accept", "answer", "options", "spans", "tokens")
    return kept | {"label": label if row["answer"] == "accept" else None}


def _categories(scores: Mapping[str, Any]) -> list[str]:
    """spaCy's. A single category is either there or not."""
    chosen = [name for name, score in scores.items() if isinstance(score, int | float) and score >= 0.5]
    return [f"not {name}" for name in scores] if len(scores) == 1 and not chosen else chosen


def _without(row: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name not in names}


def looks_like_fasttext(lines: list[str]) -> bool:
    return bool(FASTTEXT_LABEL.search(lines[0])) and 2 * sum("__label__" in line for line in lines) > len(lines)


def fasttext_row(line: str) -> dict[str, Any]:
    """doccano puts a row's comments after its text."""
    labels = FASTTEXT_LABEL.findall(line)
    return {
        "text": FASTTEXT_LABEL.sub("", line).partition(" __comment__")[0].strip(),
        "label": labels if len(labels) > 1 else "".join(labels),
    }


def class_folders(folder: Path) -> list[Path]:
    """The folders within one that has a folder of text files for each class. Empty if it is laid out otherwise."""
    found = [path for path in _visible(folder) if path.is_dir() and path.name.lower() not in UNLABELLED_FOLDERS]
    if len(found) < 2 or any(path.name.lower() in SPLIT_FOLDERS for path in found):
        return []
    tables = {*TEXT_SUFFIXES, *BINARY_SUFFIXES, ".xlsx"}
    return [] if any(tables.intersection(path.suffixes) for label in found for path in label.iterdir()) else found


def class_folder_records(folder: Path, encoding: str | None, on_bad_line: BadLineHandler) -> Iterator[Record]:
    for label in class_folders(folder):
        for path in _visible(label):
            name = f"{label.name}/{path.name}"
            if path.is_dir():
                on_bad_line(BadLineError(str(path), "is a folder, where a class's folder should hold text files"))
            elif not ABOUT_THE_DATA.fullmatch(path.name):
                try:
                    with open_input(path, encoding) as file:
                        yield Record(0, {"id": name, "text": _whole_text(file), "label": label.name})
                except BadLineError as error:
                    on_bad_line(error)


def _whole_text(file: InputFile) -> str:
    return "".join(fragment for _, fragment in file.checked_fragments()).strip()


def _visible(folder: Path) -> list[Path]:
    hidden = (".", "__MACOSX", "Thumbs.db", "desktop.ini")
    return sorted(path for path in folder.iterdir() if not path.name.startswith(hidden))
