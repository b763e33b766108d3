"""The options of the pretraining commands. Imports nothing heavy, so `--help` is quick."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from multicourse.config.settings import Location, Settings, read_mapping
from multicourse.config.training import (
    TrainingSettings,
)
from multicourse.courses.settings import PAPERS_COURSES, CourseSettings
from multicourse.errors import InputError
from multicourse.pretrain.corpus.settings import TRAIN, CorpusSettings
from multicourse.pretrain.model.settings import Depth, ShapeSettings
from multicourse.train.gpus import known_gpu

# What a run gets that leaves the courses to us. It gave the best encoder for its time: see docs/performance.md.
RECIPE = {
    "courses": ["rtd", "std", "itd", "clm", "rep"],
    "schedule": "mixed",
    "discriminator_weight": 3.0,
    "global_every": 3,
    "start_at_word_vectors": True,
}
SELF_CORRECTION_OPTIONS = {"correction_share", "correction_start", "mask_swaps_again"}
# What --init-from changes in the defaults and presets, which are made for random weights.
CONTINUING = {"lr": 1e-4, "sharing": "auto", "generator_layers": None}


def _takes_the_recipe(values: Mapping[str, Any]) -> bool:
    named_losses = f"{values.get('loss_weights')} {values.get('skip_losses')}"
    if "re-" in named_losses or not values.keys().isdisjoint({"courses", *SELF_CORRECTION_OPTIONS}):
        return False
    if not values.get("out") or values.get("overwrite"):
        return True
    # The paper's courses were once the default, and the command that began such a run must still resume it.
    try:
        return read_mapping(Path(str(values["out"])).expanduser() / "config.yaml").get("courses") != PAPERS_COURSES
    except InputError:
        return True


class CompileSettings(Settings):
    """Compiling."""

    compile: bool | None = None
    """Run the layers through torch.compile, which takes minutes to start. Without it, only in a long run on a GPU."""


class EstimateSettings(Settings):
    """Estimates for other hardware."""

    gpu: Annotated[str, AfterValidator(known_gpu)] | None = None
    """With --dry-run: time nothing, and estimate memory and hours on this GPU: h200, h100, h100-pcie, a100,
    a100-40gb, l40s, a10 or v100."""
    gpu_count: Annotated[int, Field(gt=0, le=1 << 20)] = 1
    """How many of --gpu."""


class PretrainSettings(
    CourseSettings, CorpusSettings, ShapeSettings, TrainingSettings, CompileSettings, EstimateSettings
):
    """Starting weights and the generator."""

    preset_package: ClassVar[str | None] = "multicourse.configs.pretrain"

    init_from: Location | None = None
    """Continue this encoder: a hub name, a model folder or one of our runs. It lowers the default --lr to 1e-4."""
    generator: Location | None = None
    """A masked language model to use as the generator. Without it, a new one, or one cut from --init-from."""
    generator_layers: Depth | None = None
    """The depth of a new generator. Without it, a third of the encoder's."""
    freeze_generator: bool = False
    """Only sample from the generator, at a temperature that falls to 1."""
    temperature: PositiveFloat | None = None
    """The first sampling temperature, which decays to 1. Without it 2 for a frozen generator, and otherwise 1."""
    sharing: Literal["auto", "tied", "disentangled", "none"] = "auto"
    """How generator and encoder share embeddings. disentangled keeps the encoder's losses out of the generator's
    table. auto ties them, unless the generator brings its own."""
    shared_head: bool = False
    """One detection head for all courses, in place of one each."""
    start_at_priors: bool = True
    """Start new output layers at the corpus's token frequencies and the usual share of tampered tokens."""
    start_at_word_vectors: bool = False
    """Start a new encoder's embeddings from which tokens stand near which in the corpus. With --courses, the default
    is not to."""
    settle_steps: NonNegativeInt = 200
    """With --init-from, the steps in which only new heads and the generator learn; at most a tenth of the run."""
    eval_sequences: PositiveInt | None = None
    """The most held-out sequences to evaluate on. Without it 512, or fewer if the run trains on fewer."""

    @classmethod
    def implied_by(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return (RECIPE if _takes_the_recipe(values) else {}) | (CONTINUING if values.get("init_from") else {})

    @model_validator(mode="after")
    def _check_generator(self) -> Self:
        if self.freeze_generator and not (self.generator or self.init_from):
            raise ValueError("--freeze-generator needs a trained model: give --generator.")
        if self.tokenizer == TRAIN and (self.generator or self.init_from):
            raise ValueError("A trained model needs its own tokenizer. Leave out --tokenizer train.")
        return self

    @model_validator(mode="after")
    def _check_estimate(self) -> Self:
        if self.gpu and not self.dry_run:
            raise ValueError(
                "--gpu names hardware for an estimate, and needs --dry-run. A run takes the GPUs it finds."
            )
        if self.gpu_count > 1 and not self.gpu:
            raise ValueError("--gpu-count needs --gpu and --dry-run. For a run, give the launcher that number.")
        return self


class ExportSettings(Settings):
    """What to export."""

    positional: ClassVar[str | None] = "run"

    run: Location
    """A run folder, or one of its checkpoints."""
    step: PositiveInt | None = None
    """The checkpoint's step. Without it, the newest that is sound."""
    out: Location | None = None
    """The folder to write encoder/ and generator/ to. Without it, exports/step-N in the run folder."""
    overwrite: bool = False
    """Replace an export that is already in --out."""
