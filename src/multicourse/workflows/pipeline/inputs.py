"""Checking a stage before any runs, and naming all that decides its result but the stages before it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from multicourse.analysis.probing import chosen_tasks
from multicourse.analysis.tasks import read_task
from multicourse.config.training import RunSettings, TrainingSettings
from multicourse.courses.curriculum import Curriculum
from multicourse.errors import InputError
from multicourse.finetune.augment.augmenter import Augmenter, require_editable
from multicourse.finetune.data.training_data import read_training_data
from multicourse.finetune.meta.classes import Classes, split_classes
from multicourse.finetune.meta.learner import frozen_layers
from multicourse.finetune.meta.run import layout_of
from multicourse.finetune.model.export import SourceModel
from multicourse.finetune.model.networks import longest_input
from multicourse.finetune.multitask.mix import read_mix
from multicourse.finetune.task.task import task_names
from multicourse.io.atomic import checksum
from multicourse.models.tokenization import load_tokenizer, tokenizer_fingerprint
from multicourse.pretrain import start
from multicourse.pretrain.corpus.settings import TRAIN, CorpusSettings
from multicourse.pretrain.corpus.sources import DataSet, File, RawSource, find_sources
from multicourse.pretrain.corpus.store import MANIFEST
from multicourse.pretrain.tools.ingredient_settings import chosen, recipe
from multicourse.train.layout import Layout
from multicourse.workflows.pipeline.plan import TRAINING, Step, in_stage
from multicourse.workflows.pipeline.settings import PipelineSettings
from multicourse.workflows.soup import finetuning_for

# These count by their content, so they may move.
SOURCES = {"corpus", "tokenizer", "init_from", "generator", "from_", "model", "models"}
SOURCES |= {"task", "tasks", "data", "train", "dev", "resemble"}
ALSO_IGNORED = {
    "pretrain": {"eval_every", "eval_sequences", "courses", "skip_losses"},  # the last two count as sets
    "ingredients": {"eval_every", "only"},
}
INCIDENTAL = {*RunSettings.model_fields, "compile"} - {"precision", "eval_every"}


@dataclass
class Inputs:
    pipeline: PipelineSettings
    steps: Sequence[Step]
    known: dict[str, str]  # checksums, by a file's path, size and time, so that a corpus is not read each time
    used: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._start = SourceModel.load(self.pipeline.model) if self.pipeline.model else None
        self._pretraining: Any = next((step.settings for step in self.steps if step.name == "pretrain"), None)

    def key(self, step: Step) -> str:
        """Raises what the stage would, as far as that can be known now."""
        with in_stage(step.name):
            if step.name in TRAINING:
                self._check_devices(step)
            contents = getattr(self, f"_{step.name}")(step.settings, bool(step.reads))
        ignored = SOURCES | INCIDENTAL | ALSO_IGNORED.get(step.name, set())
        decisive = step.settings.model_dump(exclude=ignored, exclude_defaults=True)
        return xxhash.xxh3_128_hexdigest(json.dumps([decisive, contents], sort_keys=True).encode())

    def _prepare(self, settings: CorpusSettings, _: bool) -> Any:
        if any(isinstance(source, Path) for source in find_sources(settings)):
            raise InputError("--corpus is already prepared. Leave this stage out.")
        return self._text(settings)

    def _pretrain(self, settings: Any, is_fed: bool) -> Any:
        Curriculum.from_settings(settings, frozen_generator=settings.freeze_generator)
        start.StartModels.load(settings)
        models = [own and SourceModel.load(own).fingerprint for own in (settings.init_from, settings.generator)]
        return [
            models,
            sorted(set(settings.courses)),
            sorted(set(settings.skip_losses)),
            None if is_fed else self._text(settings),
        ]

    def _ingredients(self, settings: Any, _: bool) -> Any:
        for name in chosen(settings.only):
            recipe(name, settings, self._pretraining, 1)
        if len(chosen(settings.only)) < 2 and "soup" in self.pipeline.sections:
            raise InputError("A soup needs two or more.")
        return self._own_text("ingredients", settings)

    def _soup(self, settings: Any, _: bool) -> Any:
        if len(settings.weights) not in (0, members := len(settings.models)):
            raise InputError(f"--weights needs one number for each of the {members} ingredients.")
        if settings.names_a_task:
            return self._finetune(finetuning_for(settings, Path("soup")), is_fed=True)
        return self._own_text("soup", settings)

    def _multitask(self, settings: Any, is_fed: bool) -> Any:
        return [self._encoder(settings, is_fed), [[name, own.fingerprint] for name, own in read_mix(settings).items()]]

    def _meta(self, settings: Any, is_fed: bool) -> Any:
        layout_of(settings)
        frozen_layers(settings.freeze, self._shape()[0])
        if settings.tasks:
            return self._multitask(settings, is_fed)
        classes = Classes.read(settings.data, settings)
        split_classes(classes.large_enough(settings.shots), settings.ways, settings.dev_classes, settings.test_classes)
        return [self._encoder(settings, is_fed), classes.fingerprint]

    def _finetune(self, settings: Any, is_fed: bool) -> Any:
        names: Sequence[str | None] = task_names(settings.task)
        fingerprints = []
        for name in names or [None]:
            data = read_training_data(settings, name)
            if settings.augment:
                require_editable(data.task.kind)
            fingerprints.append([name and data.task.name, data.task.seq_len, data.task.epochs, data.fingerprint])
        if settings.augment:
            Augmenter.load(settings)
        return [self._encoder(settings, is_fed), fingerprints]

    def _probe(self, settings: Any, _: bool) -> Any:
        files, built = chosen_tasks(settings)
        tasks = [read_task(name, path, settings).fingerprint for name, path in files.items()]
        text = CorpusSettings(corpus=settings.corpus)
        return [
            self._encoder(settings, is_fed=False),
            list(files),
            tasks,
            built and [built, self._prepare(text, False)],
        ]

    def _check_devices(self, step: Step) -> None:
        options = step.settings.model_dump(include={"deepspeed", "precision", "batch_size", "micro_batch_size"})
        if self.pipeline.launcher:  # it may lead to other machines than this one
            options["precision"] = "auto"
        if step.name == "meta" or not options["batch_size"]:
            options |= {"batch_size": 1, "micro_batch_size": 1}
        Layout.plan(TrainingSettings.load(**options))

    def _shape(self) -> tuple[int, int]:
        """The encoder's layers, and its longest input."""
        new = self._pretraining
        if new and not new.init_from:
            return new.layers, new.max_positions
        origin = SourceModel.load(new.init_from) if new else self._start
        assert origin
        return origin.config.num_hidden_layers, longest_input(origin.config, origin.tokenizer)

    def _encoder(self, settings: Any, is_fed: bool) -> str | None:
        if (settings.seq_len or 0) > (limit := self._shape()[1]):
            raise InputError(f"--seq-len {settings.seq_len} is more than the {limit} tokens that the encoder takes.")
        return self._start.fingerprint if self._start and not is_fed else None

    def _own_text(self, stage: str, settings: Any) -> Any:
        is_own = "corpus" in self.pipeline.sections[stage]
        return self._text(CorpusSettings(corpus=settings.corpus)) if is_own else None

    def _text(self, settings: CorpusSettings) -> Any:
        is_given = settings.tokenizer not in (None, TRAIN)
        sources = [
            list(map(self._input, source.inputs)) if isinstance(source, RawSource) else self._content(source / MANIFEST)
            for source in find_sources(settings)
        ]
        return [sources, tokenizer_fingerprint(load_tokenizer(str(settings.tokenizer))) if is_given else None]

    def _input(self, origin: object) -> Any:
        if isinstance(origin, File):
            return self._content(origin.path)
        if isinstance(origin, DataSet):
            return [origin.config, origin.split, list(map(self._input, origin.files)) or origin.name]
        return repr(origin)

    def _content(self, path: Path) -> str:
        status = path.stat()
        stamp = xxhash.xxh3_64_hexdigest(repr((path.resolve(), status.st_size, status.st_mtime_ns)).encode())
        self.used[stamp] = self.used.get(stamp) or self.known.get(stamp) or checksum(path)
        return self.used[stamp]
