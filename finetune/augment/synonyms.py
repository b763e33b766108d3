"""Where synonyms come from: WordNet's database files, or a masked model. The user names the source."""

import os
import re
import zipfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from multicourse.errors import InputError, first_line
from multicourse.finetune.augment.edits import Span, Synonyms

PARTS_OF_SPEECH = ("noun", "verb", "adj", "adv")
SENSES = 2  # the commonest of each part of speech. Rare senses change the meaning
DEBIAN_WORDNET = "/usr/share/wordnet"


def load_synonyms(source: str) -> Synonyms | None:
    """`source` is the value of --synonyms."""
    if source == "none":
        return None
    if source == "auto":
        raise InputError("--synonyms should name its source: wordnet, a folder, a masked model, or none.")
    if source == "wordnet":
        if not _is_wordnet(path := installed_wordnet()):
            raise InputError(
                f"--synonyms wordnet: it is not at {path}. Install Debian's wordnet-base, or set WNSEARCHDIR to "
                "WordNet's dict folder or to NLTK's corpora/wordnet.zip."
            )
        return wordnet_at(path)
    if _is_wordnet(path := Path(source).expanduser()):
        return wordnet_at(path)
    from multicourse.finetune.augment.masked import MaskedModel  # only this source needs torch

    return MaskedModel(source)


def installed_wordnet() -> Path:
    """WNSEARCHDIR is the variable that WordNet's own programs read."""
    return Path(os.environ.get("WNSEARCHDIR") or DEBIAN_WORDNET).expanduser()


def _is_wordnet(path: Path) -> bool:
    return (path / "index.noun").is_file() or (path.suffix == ".zip" and path.is_file())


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
            senses = {line[0]: line[4 : 4 + 2 * int(line[3], 16) : 2] for line in _entries(folder / f"data.{part}")}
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
