"""The pipeline's folder: what each stage's run was made from, and the runs whose inputs have since changed."""

from pathlib import Path

import xxhash

from multicourse.console import say
from multicourse.io.atomic import checksum, remove_folder, write_json
from multicourse.pretrain.corpus.store import MANIFEST
from multicourse.runs.folder import FORMAT, RECORD, RunFolder, is_run
from multicourse.soup.sources import RECIPE
from multicourse.workflows.pipeline.plan import Step
from multicourse.workflows.pipeline.settings import STAGES

COMMAND, OUTDATED = "pipeline", "outdated"
GIVEN = (MANIFEST, "*.safetensors", "encoder/*.safetensors", "model/*.safetensors")


class StageCache:
    def __init__(self, path: Path) -> None:
        record = RunFolder(path).record() if is_run(path) else {}
        self.path = path
        self.members: list[str] = []  # the stages reached. The folders of later ones may be out of date
        self.keys: dict[str, str] = record.get("keys", {})
        self.checksums: dict[str, str] = record.get("checksums", {})

    def save(self) -> None:
        record = {"stage": COMMAND, "members": self.members, "keys": self.keys, "checksums": self.checksums}
        write_json(self.path / RECORD, {"format": FORMAT, **record})

    def clear(self) -> None:
        for name in (*self.keys, OUTDATED):
            if name in (*STAGES, OUTDATED):
                remove_folder(self.path / name)
        self.keys = {}

    def has_aside(self, stage: str, key: str) -> bool:
        return self._aside(stage, key).exists()

    def make_room(self, stage: str, key: str) -> None:
        """A run that was made from something else is kept aside, and comes back if the inputs do."""
        path, before = self.path / stage, self.keys.get(stage)
        if before != key and path.exists():
            aside = self._aside(stage, before or "unknown")
            aside.parent.mkdir(exist_ok=True)
            while aside.exists():
                aside = aside.with_name(f"{aside.name}+")
            say(f"The inputs of {stage} have changed. Its run is kept as {path.rename(aside)}")
        self.keys[stage] = key
        self.members.append(stage)
        self.save()
        if not path.exists() and self.has_aside(stage, key):
            self._aside(stage, key).rename(path)

    def _aside(self, stage: str, key: str) -> Path:
        return self.path / OUTDATED / f"{stage}-{key[:12]}"


def is_finished(step: Step) -> bool:
    return all((own / MANIFEST).is_file() or (own / RECIPE).is_file() or RunFolder(own).summary for own in step.results)


def whole_key(step: Step, own: str) -> str:
    """With the content of what the finished stages before it give."""
    folders = [folder for earlier in step.reads for folder in earlier.results]
    files = [file for folder in folders for pattern in GIVEN for file in sorted(folder.glob(pattern))]
    return xxhash.xxh3_128_hexdigest(" ".join([own, *map(checksum, files)]).encode())
