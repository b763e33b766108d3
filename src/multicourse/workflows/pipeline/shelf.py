"""The pipeline's folder: what each stage's run was made from, and the runs whose inputs have since changed."""

from pathlib import Path

import xxhash

from multicourse.core.console import say
from multicourse.core.files import checksum, remove_folder, write_json
from multicourse.core.run_folder import FORMAT, RECORD, RunFolder, is_run
from multicourse.pretrain.corpus.store import MANIFEST
from multicourse.soup.sources import RECIPE
from multicourse.workflows.pipeline.settings import STAGES

COMMAND, OUTDATED = "pipeline", "outdated"


class Shelf:
    def __init__(self, path: Path) -> None:
        record = RunFolder(path).record() if is_run(path) else {}
        self.path, self.members = path, record.get("members", [])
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

    def is_finished(self, stage: str) -> bool:
        path = self.path / stage
        return (path / MANIFEST).is_file() or (path / RECIPE).is_file() or bool(RunFolder(path).summary)

    def result_of(self, stage: str) -> str:
        """A digest of what a finished stage gives to the next."""
        path = self.path / stage
        patterns = {"prepare": MANIFEST, "pretrain": "encoder/*.safetensors", "ingredients": "*/encoder/*.safetensors"}
        files = sorted(path.glob(patterns.get(stage, "*.safetensors" if stage == "soup" else "model/*.safetensors")))
        return xxhash.xxh3_128_hexdigest(" ".join(map(checksum, files)).encode())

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
        self.save()
        if not path.exists() and self._aside(stage, key).exists():
            self._aside(stage, key).rename(path)

    def _aside(self, stage: str, key: str) -> Path:
        return self.path / OUTDATED / f"{stage}-{key[:12]}"
