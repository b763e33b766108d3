"""The checkpoint from which ingredients go on: its weights, its Adam moments and its place in the text."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from multicourse.errors import InputError
from multicourse.io.atomic import new_folder
from multicourse.pretrain.corpus.prepare import open_corpus
from multicourse.pretrain.corpus.settings import CorpusSettings
from multicourse.pretrain.corpus.store import Corpus
from multicourse.pretrain.model import blueprint
from multicourse.runs.folder import CHECKPOINTS, CONFIG, RECORD, RunFolder
from multicourse.train.engine import Snapshot


@dataclass(frozen=True)
class Branch:
    run: RunFolder
    step: int
    name: str  # of the parent's folder. A model gets shared, and a local path should not go with it

    @property
    def sequences_read(self) -> int:
        record = self.run.record()
        return record.get("parent", {}).get("sequences_read", 0) + self.step * record["settings"]["batch_size"]

    def record(self) -> dict[str, Any]:
        place = {"step": self.step, "sequences_read": self.sequences_read}
        return {"name": self.name, "run": self.run.identity(), "root": self.run.root(), **place}

    def snapshot(self) -> Snapshot:
        self.run.checkpoints.verify(self.step)
        return self.run.checkpoints.load(self.step)

    def copy_to(self, path: Path) -> None:
        """A parent that is still training would delete the checkpoint before the last ingredient starts."""
        source, checkpoint = self.run.path, self.run.checkpoints.path(self.step)
        with new_folder(path) as copy:
            shutil.copytree(checkpoint, copy / CHECKPOINTS / checkpoint.name)
            shutil.copytree(source / blueprint.FOLDER, copy / blueprint.FOLDER)
            for name in (RECORD, CONFIG):
                shutil.copyfile(source / name, copy / name)


def corpus_of_run(settings: CorpusSettings, tokenizer: Any, run: RunFolder | None) -> Corpus:
    """Open the corpus. If it is `run` that named it, and not the user, it must still be the text that the run read."""
    if run is None:
        return open_corpus(settings, tokenizer=tokenizer)
    name, remedy = " ".join(settings.corpus) or "the demo corpus", "Say with --corpus which text to use."
    try:
        corpus = open_corpus(settings, tokenizer=tokenizer)
    except InputError as error:
        raise InputError(f"{run.path} read {name}, which cannot be opened now. {remedy} ({error})") from error
    if corpus.fingerprint != run.record()["data"]["corpus"]:
        raise InputError(f"{run.path} read {name}, which has changed since. {remedy}")
    return corpus
