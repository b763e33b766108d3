"""The domains of the robust recipe: each one's questions to learn from, to choose on, and to report on."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import xxhash

from multicourse.console import hushed, say, warn
from multicourse.errors import InputError
from multicourse.finetune.data.labelled import LabelledReader, name_of_file
from multicourse.finetune.data.settings import ReadingSettings
from multicourse.finetune.data.squad import exactly_placed, write_squad
from multicourse.finetune.task.examples import Example
from multicourse.finetune.task.findings import text_key
from multicourse.finetune.task.subsets import hold_out, passage_key, sample
from multicourse.io.atomic import checksum
from multicourse.workflows.settings import RobustSettings

REHEARSED = 100


@dataclass(frozen=True)
class Domain:
    name: str
    fitting: list[Example]
    choosing: list[Example]  # held out of the training file, passage by passage
    test: list[Example]
    shared_passages: int  # that the test file has in common with the training file

    @property
    def fingerprint(self) -> str:
        parts = [[(own.texts, own.target) for own in part] for part in (self.fitting, self.choosing, self.test)]
        return xxhash.xxh3_128_hexdigest(repr(parts).encode())

    @property
    def has_unanswerable(self) -> bool:
        return any(not example.target for example in (*self.fitting, *self.choosing))


def read_domains(settings: RobustSettings) -> list[Domain]:
    train, test = files_in(settings.train), files_in(settings.test)
    if len(train) != len(test):
        raise InputError(f"--train has {len(train)} files and --test {len(test)}. Each domain needs one of each.")
    by_name = {name_of_file(path): path for path in test}
    names = list(map(name_of_file, train))
    if set(names) == by_name.keys() and len(by_name) == len(test):
        test = [by_name[name] for name in names]
    elif any(Path(place).expanduser().is_dir() for place in (*settings.train, *settings.test)):
        raise InputError(
            "The files in the folders of --train and --test should have the same names, one for each domain."
        )
    if len(set(names)) < len(names):  # as in duorc/train.json and race/train.json
        names = [name_of_file(path.resolve().parent) for path in train]
    if len({name.casefold() for name in names}) < len(names):
        raise InputError("Two files of --train have the same name, in folders of the same name. Rename one.")
    return [_domain(*parts, settings) for parts in zip(names, train, test, strict=True)]


def checked_sources(settings: RobustSettings, domains: Sequence[Domain], samples: Path) -> list[str]:
    """Their checksums. A few questions of each go to `samples`, to rehearse the first stage on."""
    files = files_in(settings.sources)
    names = [*map(name_of_file, files), *(domain.name for domain in domains if settings.mix_in)]
    if len(set(names)) < len(names):
        raise InputError("Two files of the first stage have the same name. Rename one.")
    for name in settings.source_weights.keys() - names:
        raise InputError(f"--source-weights: {name} is not among the first stage's files: {', '.join(names)}.")
    for path in files:
        with hushed():
            questions = read_questions(path, settings.replace(text_field=[], label_field=None, encoding=None))
        known = set(map(text_key, questions))
        for domain in domains:
            if shared := sum(text_key(question) in known for question in domain.test):
                raise InputError(
                    f"{shared:,} questions of {path} are also in --test for {domain.name}, so its scores would mean "
                    "nothing."
                )
            if any(text_key(question) in known for question in domain.choosing):
                warn(f"{path} has questions that choose the rate of {domain.name}. --mix-in leaves those out.")
        write_squad(samples / f"{name_of_file(path)}.json", map(exactly_placed, sample(questions, "qa", 0, REHEARSED)))
    return list(map(checksum, files))


def files_in(locations: Sequence[str]) -> list[Path]:
    files = []
    for path in (Path(location).expanduser() for location in locations):
        inside = sorted(own for own in path.glob("[!.]*") if own.is_file()) if path.is_dir() else [path]
        if not inside:
            raise InputError(f"{path} holds no files.")
        files += inside
    return files


def read_questions(path: Path, settings: RobustSettings) -> list[Example]:
    options = settings.model_dump(include=set(ReadingSettings.model_fields))
    reader = LabelledReader(ReadingSettings(**options).replace(kind="qa"), None)
    return reader.read(reader.open([str(path)]))


def _domain(name: str, train: Path, test: Path, settings: RobustSettings) -> Domain:
    if train.resolve() == test.resolve():
        raise InputError(f"{train} is both --train and --test, so its scores would mean nothing.")
    known, asked = read_questions(train, settings), read_questions(test, settings)
    fitting, choosing = hold_out(known, "qa", settings.choosing_share)
    say(f"{name}: {len(known):,} questions, of which {len(choosing):,} choose the rate. {len(asked):,} in {test}.")
    if shared := len(set(map(passage_key, known)) & set(map(passage_key, asked))):
        warn(f"{name}: {shared:,} passages of {test} are also in {train}, which may flatter its scores.")
    return Domain(name, fitting, choosing, asked, shared)
