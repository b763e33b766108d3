"""Synonyms from WordNet's own database files, as Debian's wordnet-base and NLTK's data have them."""

import os
import re
import sys
import zipfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from multicourse.errors import InputError, first_line
from multicourse.finetune.augment.edits import Span

PARTS_OF_SPEECH = ("noun", "verb", "adj", "adv")
SENSES = 2  # the commonest of each part of speech. Rare senses change the meaning
NLTK_HOMES = ("~/nltk_data", f"{sys.prefix}/nltk_data", f"{sys.prefix}/share/nltk_data", "/usr/share/nltk_data")
SYSTEM_PLACES = ("/usr/share/wordnet", "/usr/share/wordnet-3.0/dict", "/usr/local/WordNet-3.0/dict")


def is_wordnet(path: Path) -> bool:
    return (path / "index.noun").is_file() or (path.suffix == ".zip" and path.is_file())


def installed_wordnet() -> Path | None:
    homes = [*filter(None, os.environ.get("NLTK_DATA", "").split(os.pathsep)), *NLTK_HOMES]
    places = [os.environ.get("WNSEARCHDIR"), *SYSTEM_PLACES]
    places += [f"{home}/corpora/wordnet{ending}" for home in homes for ending in ("", ".zip")]
    return next(filter(is_wordnet, (Path(place).expanduser() for place in places if place)), None)


@cache
def wordnet_at(path: Path) -> "WordNet":
    try:
        if path.is_dir():
            return WordNet(path)
        with zipfile.ZipFile(path) as archive:
            return WordNet(zipfile.Path(archive, "wordnet/"))
    except (OSError, ValueError, IndexError, KeyError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} does not hold WordNet's files whole ({first_line(error)}).") from None


class WordNet:
    """Only a word in its dictionary form has synonyms, so that no plural or past tense is lost."""

    def __init__(self, folder: Path | zipfile.Path) -> None:
        self._synonyms: dict[str, list[str]] = {}
        for part in PARTS_OF_SPEECH:
            # A line of data: offset, file, type, a count in hex, and so many words, each with a number.
            senses = {own[0]: own[4 : 4 + 2 * int(own[3], 16) : 2] for own in _entries(folder / f"data.{part}")}
            # A line of the index: the word, its type, a count of senses, ..., and their offsets, commonest first.
            for word, _, count, *rest in _entries(folder / f"index.{part}"):
                names = (name for sense in rest[-int(count) :][:SENSES] for name in senses[sense])
                plain = (re.sub(r"\(\w+\)$", "", name).replace("_", " ") for name in names if name.islower())
                if others := [name for name in plain if name != word]:
                    self._synonyms[word] = list(dict.fromkeys([*self._synonyms.get(word, []), *others]))

    def __call__(self, text: str, words: Sequence[Span]) -> list[list[str]]:
        return [self._synonyms.get(text[start:end].lower(), []) for start, end in words]


def _entries(file: Path | zipfile.Path) -> list[list[str]]:
    """The licence at the top is indented, and a gloss follows a bar."""
    lines = file.read_bytes().decode("latin-1").splitlines()
    return [line.partition("|")[0].split() for line in lines if line[:1].strip()]
