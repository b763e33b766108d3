"""The options of the pretraining commands. Imports nothing heavy, so `--help` is quick."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from multicourse.config.settings import Location, Settings, packaged_files, read_mapping
from multicourse.config.training import TrainingSettings
from multicourse.courses.settings import SELF_CORRECTION_OPTIONS, CourseSettings
from multicourse.pretrain.corpus.settings import TRAIN, CorpusSettings
from multicourse.pretrain.model.settings import Depth, ShapeSettings
from multicourse.train.gpus import known_gpu

# What --init-from changes in the defaults and presets, which are made for random weights.
CONTINUING = {"lr": 1e-4, "sharing": "auto", "generator_layers": None}
FROM_THE_START = ("courses", "lr", "seq_len", "batch_size", "steps")  # with --init-from: see defaults.py
NARROW = 128  # the largest width at which the demo's attention window, initialisation and learning rate were tried
LR_TIMES_WIDTH = 0.128  # gives ELECTRA's 5e-4 at width 256, and about its 2e-4 at 768


@cache
def _recipes() -> dict[str, dict[str, Any]]:
    return {name: read_mapping(path) for name, path in packaged_files("multicourse.configs.recipes", ".yaml").items()}


def _recipe_defaults(name: str, presets: Sequence[str] = ()) -> dict[str, Any]:
    values = dict(_recipes().get(name, {}))  # an unknown name is reported when the settings are checked
    by_preset = values.pop("with_preset", {})
    for preset in presets:
        values |= by_preset.get(preset, {})
    return values


def _width_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """A wide encoder starts as the published ones do."""
    with suppress(TypeError, ValueError, OverflowError):  # a bad width is reported when the settings are checked
        if (width := float(values.get("width", NARROW))) > NARROW:
            window = {"local_window": 128} if values.get("architecture", "modernbert") == "modernbert" else {}
            return {"init_std": 0.02, "lr": float(f"{LR_TIMES_WIDTH / int(width):.1e}"), **window}
    return {}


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
    """The recipe, starting weights and the generator."""

    preset_package: ClassVar[str | None] = "multicourse.configs.pretrain"

    recipe: Literal["default", "paper"] = "default"
    """The defaults of the method. paper has --courses rtd,std,itd,re-rtd,re-std, --auxiliary-losses none, --schedule
    full, --discriminator-weight 50 and --no-start-at-word-vectors."""
    init_from: Location | None = None
    """Continue this encoder: a hub name, a model folder or one of our runs. The model and the corpus then give the
    defaults of --courses, --lr, --seq-len, --batch-size and --steps."""
    check: Location | None = None
    """A small labelled file, on which a probe scores the frozen encoder at the start and at each evaluation. With
    --init-from, what is exported never scores lower than the start."""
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
    start_at_word_vectors: bool = True
    """Start a new encoder's embeddings from word vectors that are counted from the corpus."""
    settle_steps: NonNegativeInt = 200
    """With --init-from, the steps in which only new heads and the generator learn; at most a tenth of the run."""
    eval_sequences: PositiveInt | None = None
    """The most held-out sequences to evaluate on. Without it 512, or fewer in a short run."""

    @property
    def self_correction_options(self) -> list[str]:
        """Those that differ from their defaults."""
        fields = CourseSettings.model_fields
        return [name for name in SELF_CORRECTION_OPTIONS if getattr(self, name) != fields[name].default]

    @property
    def left_open(self) -> list[str]:
        """With --init-from, the settings that are still to be taken from the model and the corpus."""
        stated = self.given | (self._given.values.keys() - CONTINUING.keys())
        stated |= {
            name
            for name, is_implied in (("courses", self.recipe != "default"), ("steps", self.train_minutes))
            if is_implied
        }
        return [name for name in FROM_THE_START if self.init_from and name not in stated]

    def settled(self) -> Self:
        """With the present values in place of any that were left open."""
        return self.replace(**self.model_dump(include=set(self.left_open)))

    @classmethod
    def defaults_for(cls, values: Mapping[str, Any], presets: Sequence[str]) -> dict[str, Any]:
        return _recipe_defaults(str(values.get("recipe", "default")), presets) | _width_defaults(values)

    @classmethod
    def implied_by(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return CONTINUING if values.get("init_from") else {}

    @classmethod
    def upgraded(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Format 1 had no recipe. Its `courses` held the auxiliary losses, and brought the paper's defaults with it."""
        if "recipe" in values or "courses" not in values:
            return dict(values)
        paper = _recipe_defaults("paper")
        values = paper | dict(values)
        lists = {name: values.get(name, []) for name in ("courses", "auxiliary_losses", "skip_losses")}
        canonical = CourseSettings(**lists).canonical_courses()
        default = CourseSettings(skip_losses=lists["skip_losses"])
        was_default = canonical == default.canonical_courses() and any(
            values[name] != paper[name] for name in paper.keys() - lists.keys()
        )
        if was_default:
            return values | {"recipe": "default"} | default.model_dump(include={"courses", "auxiliary_losses"})
        return values | {"recipe": "paper"}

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
