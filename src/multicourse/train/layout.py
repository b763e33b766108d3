"""How a run is spread over devices. Worked out, and checked, before any long work."""

import math
from dataclasses import dataclass, replace
from importlib import metadata
from itertools import pairwise
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet

from multicourse.config.settings import packaged_files, read_mapping
from multicourse.config.training import TrainingSettings
from multicourse.errors import InputError
from multicourse.train import launcher
from multicourse.train.hardware import choose_precision, device_memory, local_device

# For a model of about base size, where the stage has no estimate of its own.
MICRO_BATCH_TOKENS = {"cpu": 2048, "cuda": 8192}
USUAL_GPU_MEMORY = 24e9  # other cards take more tokens, or fewer, in proportion

# Earlier ones give wrong ZeRO-2 gradients when an encoder runs twice in a step. Later ones may rename the internals
# that zero.py overrides, which would pass in silence.
DEEPSPEED_VERSIONS = ">=0.20.3,<0.21"
OUR_DEEPSPEED_KEYS = {
    "train_batch_size": "--batch-size",
    "train_micro_batch_size_per_gpu": "--micro-batch-size",
    "gradient_accumulation_steps": "--micro-batch-size",
    "gradient_clipping": "--clip",
    "optimizer": "--lr and the other optimisation options",
    "scheduler": "--warmup",
}


@dataclass(frozen=True)
class Layout:
    ranks: int
    batch_size: int  # over all ranks
    micro_batches: int  # on each rank in each step
    precision: str
    deepspeed: dict[str, Any] | None

    @staticmethod
    def of_batch(batch_size: int, *, precision: str = "auto", deepspeed: str | None = None) -> "Layout":
        """The layout of this launch, in micro-batches of one."""
        launcher.require_supported()
        ranks = launcher.world_size()
        config, file_precision = _deepspeed_config(deepspeed)
        count = math.ceil(batch_size / ranks)
        return Layout(ranks, batch_size, count, choose_precision(precision, local_device(), file_precision), config)

    @staticmethod
    def plan(settings: TrainingSettings, scale: int = 1) -> "Layout":
        """`scale` multiplies the usual size of a micro-batch, for a stage that is lighter than pretraining."""
        layout = Layout.of_batch(settings.batch_size, precision=settings.precision, deepspeed=settings.deepspeed)
        device = local_device()
        tokens = scale * MICRO_BATCH_TOKENS[device.type]
        if device.type == "cuda":
            tokens = round(tokens * device_memory(device) / USUAL_GPU_MEMORY)
        return layout.fitted(tokens // settings.seq_len, settings.micro_batch_size)

    def fitted(self, fitting: int, asked: int | None = None) -> "Layout":
        """With micro-batches of at most the size that the user `asked`, or else of about as many as are `fitting`."""
        share, is_even = math.ceil(self.batch_size / self.ranks), self.batch_size % self.ranks == 0
        count = fewest = math.ceil(share / (asked or max(fitting, 1)))
        if is_even and not asked:  # micro-batches of one size are worth a few more, since each shape is compiled anew
            count = next((number for number in range(fewest, 2 * fewest) if share % number == 0), fewest)
        elif not asked:  # none may be empty, since a stage that joins them must do so alike on every rank
            count = min(fewest, max(self.batch_size // self.ranks, 1))
        return replace(self, micro_batches=count)

    @property
    def micro_batch_size(self) -> int:
        """The largest. Others are one smaller where the batch does not divide evenly."""
        return math.ceil(self.batch_size / (self.ranks * self.micro_batches))

    @property
    def zero_stage(self) -> int | None:
        return self.deepspeed["zero_optimization"]["stage"] if self.deepspeed else None

    def positions(self, step: int, rank: int) -> list[range]:
        """The positions in the data order of a rank's micro-batches, without any that are empty. Steps count from 1."""
        first, parts = (step - 1) * self.batch_size, self.ranks * self.micro_batches
        numbers = range(rank * self.micro_batches, (rank + 1) * self.micro_batches + 1)
        bounds = [first + number * self.batch_size // parts for number in numbers]
        return [range(start, stop) for start, stop in pairwise(bounds) if start < stop]

    def shortened(self, micro_batches: int) -> "Layout":
        """A step of at most this many micro-batches, of the same size."""
        if self.micro_batches <= micro_batches:
            return self
        return replace(self, batch_size=self.ranks * micro_batches * self.micro_batch_size, micro_batches=micro_batches)

    def describe(self, unit: str = "sequences") -> str:
        device, is_even = local_device().type, self.batch_size % (self.ranks * self.micro_batches) == 0
        batches = f"{self.micro_batches} x {'' if is_even else 'up to '}{self.micro_batch_size} {unit} a step"
        if self.ranks == 1:
            engine = f"ZeRO-{self.zero_stage}, " if self.deepspeed else ""
            return f"1 {device} process, {engine}{self.precision}, {batches}"
        engine = f"ZeRO-{self.zero_stage}" if self.deepspeed else "DDP"
        return f"{self.ranks} {device} processes, {engine}, {self.precision}, {batches} each"


def _deepspeed_config(asked: str | None) -> tuple[dict[str, Any] | None, str | None]:
    """From --deepspeed, or else from accelerate's DeepSpeed options. With the precision that the file turns on."""
    if not (name := asked or launcher.wanted_deepspeed()):
        return None, None
    presets = packaged_files("multicourse.ds_configs", ".json")
    if not (path := presets.get(name, Path(name))).is_file():
        raise InputError(f"DeepSpeed has no preset or file {name}. --deepspeed takes a file, or {', '.join(presets)}.")
    written = read_mapping(path)
    config = _without_auto(written)
    precisions = [key for key in ("bf16", "fp16") if _section(config, key, name).get("enabled") is True]
    for key, option in OUR_DEEPSPEED_KEYS.items():
        if config.pop(key, None) is not None:
            launcher.warn_once(f"{key} in {name} is ignored. It follows from {option}.")

    zero = ({} if asked else launcher.offloading()) | _section(config, "zero_optimization", name)
    if "zero_optimization" in written:
        zero.setdefault("stage", launcher.zero_stage())
    if zero.get("stage", 0) == 0:  # no sharding, which is DDP
        return None, next(iter(precisions), None)
    if zero["stage"] not in (1, 2, 3):
        raise InputError(f"{name}: zero_optimization.stage should be 0, 1, 2 or 3.")
    if any(_section(zero, part, name).get("device") == "nvme" for part in ("offload_optimizer", "offload_param")):
        raise InputError("Checkpoints cannot be saved when DeepSpeed offloads to NVMe. Offload to `cpu` instead.")
    _require_deepspeed()
    kept = {key: value for key, value in config.items() if key not in ("bf16", "fp16")}
    return kept | {"zero_optimization": zero}, next(iter(precisions), None)


def _section(config: dict[str, Any], key: str, file: str) -> dict[str, Any]:
    if not isinstance(section := config.get(key) or {}, dict):
        raise InputError(f"{file}: {key} should be an object of settings, not {section!r}.")
    return section


def _without_auto(config: dict[str, Any]) -> dict[str, Any]:
    """Files written for accelerate and transformers' Trainer say "auto" where the default will do."""
    kept = {key: _without_auto(value) if isinstance(value, dict) else value for key, value in config.items()}
    return {key: value for key, value in kept.items() if value not in ("auto", {})}


def _require_deepspeed() -> None:
    try:
        is_suitable = SpecifierSet(DEEPSPEED_VERSIONS).contains(metadata.version("deepspeed"), prereleases=True)
    except metadata.PackageNotFoundError:
        is_suitable = False
    if not is_suitable:
        raise InputError(f"ZeRO needs a tested release of DeepSpeed: pip install 'deepspeed{DEEPSPEED_VERSIONS}'")
