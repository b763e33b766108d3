"""How a run is spread over devices. Worked out, and checked, before any long work."""

import os
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.version import Version

from multicourse.config.settings import packaged_files, read_mapping
from multicourse.config.training import TrainingSettings
from multicourse.console import warn
from multicourse.errors import InputError
from multicourse.train.cluster import world_size
from multicourse.train.hardware import choose_precision, local_device

MICRO_BATCH_TOKENS = {"cpu": 2048, "cuda": 8192}
OLDEST_DEEPSPEED = "0.20.3"  # earlier ones give wrong ZeRO-2 gradients when an encoder runs twice in a step
OUR_DEEPSPEED_KEYS = {
    "train_batch_size": "--batch-size",
    "train_micro_batch_size_per_gpu": "--micro-batch-size",
    "gradient_accumulation_steps": "--micro-batch-size",
    "gradient_clipping": "--clip",
    "optimizer": "--lr and the other optimisation options",
    "scheduler": "--warmup",
    "fp16": "--precision",
    "bf16": "--precision",
}


@dataclass(frozen=True)
class Layout:
    ranks: int
    micro_batch_size: int
    micro_batches: int  # on each rank in each step
    precision: str
    deepspeed: dict[str, Any] | None

    @property
    def zero_stage(self) -> int | None:
        return self.deepspeed["zero_optimization"]["stage"] if self.deepspeed else None

    def positions(self, step: int, rank: int) -> list[range]:
        """The positions in the data order of a rank's micro-batches. Steps count from 1."""
        size = self.micro_batch_size
        first = ((step - 1) * self.ranks + rank) * self.micro_batches * size
        return [range(first + index * size, first + (index + 1) * size) for index in range(self.micro_batches)]

    def describe(self, unit: str = "sequences") -> str:
        engine = f"ZeRO-{self.zero_stage}" if self.deepspeed else "DDP" if self.ranks > 1 else None
        processes = f"{self.ranks} {local_device().type} process{'es' * (self.ranks > 1)}"
        batches = f"{self.micro_batches} x {self.micro_batch_size} {unit} a step{' each' * (self.ranks > 1)}"
        return ", ".join(filter(None, [processes, engine, self.precision, batches]))

    @staticmethod
    def plan(settings: TrainingSettings, room: int = 1) -> "Layout":
        """`room` multiplies the usual size of a micro-batch, for a stage that is lighter than pretraining."""
        ranks, device = world_size(), local_device()
        size, count = split_batch(settings, ranks, device.type, room)
        precision = choose_precision(settings.precision, device)
        return Layout(ranks, size, count, precision, _deepspeed_config(settings.deepspeed))


def split_batch(settings: TrainingSettings, ranks: int, device: str, room: int = 1) -> tuple[int, int]:
    """The size of a micro-batch, and how many of them a rank takes in a step."""
    share, left_over = divmod(settings.batch_size, ranks)
    if left_over:
        raise InputError(f"--batch-size {settings.batch_size} should be a multiple of the {ranks} processes.")
    fitting = min(share, max(room * MICRO_BATCH_TOKENS[device] // settings.seq_len, 1))
    micro = settings.micro_batch_size or next(size for size in range(fitting, 0, -1) if share % size == 0)
    if share % micro:
        raise InputError(
            f"--micro-batch-size {micro} should divide the {share} sequences that each process takes "
            f"of --batch-size {settings.batch_size}."
        )
    return micro, share // micro


def _deepspeed_config(name: str | None) -> dict[str, Any] | None:
    """From --deepspeed, or else from `accelerate launch --use_deepspeed` and its options."""
    presets = packaged_files("multicourse.ds_configs", ".json")
    if name is None:
        if os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() != "true":
            return None
        name = _launcher_option("CONFIG_FILE") or f"zero{_launcher_option('ZERO_STAGE') or 2}"
        offloaded = {
            part: _launcher_option(f"{part.upper()}_DEVICE") for part in ("offload_optimizer", "offload_param")
        }
    else:
        offloaded = {}
    path = presets.get(name, Path(name))
    if not path.is_file():
        raise InputError(f"--deepspeed {name}: no such preset or file. The presets are {', '.join(presets)}.")
    config = read_mapping(path)
    zero = config.get("zero_optimization")
    if not isinstance(zero, dict) or zero.get("stage") not in (1, 2, 3):
        raise InputError(f"--deepspeed {name}: zero_optimization.stage should be 1, 2 or 3.")
    config["zero_optimization"] = {part: {"device": where} for part, where in offloaded.items() if where} | zero
    for key, option in OUR_DEEPSPEED_KEYS.items():
        if config.pop(key, "auto") not in ("auto", {"enabled": "auto"}):
            warn(f"{key} in {name} is ignored. It follows from {option}.")
    _require_deepspeed()
    return _without_auto(config)


def _launcher_option(name: str) -> str | None:
    value = os.environ.get(f"ACCELERATE_DEEPSPEED_{name}", "none")
    return None if value.lower() == "none" else value


def _without_auto(config: dict[str, Any]) -> dict[str, Any]:
    """Files written for transformers' Trainer say "auto" where DeepSpeed's default will do."""
    kept = {key: value for key, value in config.items() if value != "auto"}
    return {key: _without_auto(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _require_deepspeed() -> None:
    try:
        recent = Version(metadata.version("deepspeed")) >= Version(OLDEST_DEEPSPEED)
    except metadata.PackageNotFoundError:
        recent = False
    if not recent:
        raise InputError(f"ZeRO needs DeepSpeed {OLDEST_DEEPSPEED} or later: pip install --upgrade deepspeed")
