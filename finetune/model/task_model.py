"""A fine-tuned model, ours or anyone's, with all that is needed to use it."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from multicourse.errors import InputError, MulticourseError, first_line
from multicourse.finetune.kinds.base import InferenceConfig, Kind, kind_class
from multicourse.finetune.kinds.features import Feature, Featurizer
from multicourse.finetune.model.heads import Head, SavedHeads, new_network
from multicourse.finetune.model.networks import (
    auto_class,
    has_head,
    keep_output_exact,
    labelled_config,
    longest_input,
    output_names,
    widened,
)
from multicourse.finetune.model.settings import WindowSettings
from multicourse.finetune.task.examples import Example, Prediction
from multicourse.finetune.task.kind import KindName, KindSpec, kind_spec, kind_specs
from multicourse.finetune.task.labels import shown
from multicourse.finetune.task.task import Task
from multicourse.io.atomic import DamagedFileError, read_versioned_json, write_json
from multicourse.models.loading import TASK_RECORD, load_model, load_stored_config, locate, model_file
from multicourse.models.tokenization import load_tokenizer
from multicourse.train.cluster import Cluster
from multicourse.train.hardware import autocast, emulated_matmul, keep_freed_memory, use_idle_cores
from multicourse.train.stage import moved

FORMAT = 1
BATCH_TOKENS = {"cpu": 2048, "cuda": 32768}


@dataclass(frozen=True)
class SavedModel:
    """What a model's folder says of it. Reading this is quick, so data is checked before the weights are loaded."""

    location: str
    config: Any
    tokenizer: Any
    task: Task  # for a model that is not ours, only its kind
    usage: InferenceConfig | None
    head: Head | None = None  # if it lies beside the encoder

    @staticmethod
    def open(
        location: str, kind: KindName | None = None, head: str | None = None, name: str | None = None
    ) -> "SavedModel":
        """`kind` is what the caller wants of the model, if it knows. `head`, or else a task's `name`, picks a head."""
        config, folder, beside = load_stored_config(location), locate(location), SavedHeads.read(location)
        usage: InferenceConfig | None
        if chosen := beside.chosen(location, head, name):
            task, usage = chosen.task, chosen.usage
            config = labelled_config(location, task.spec.head, task.outputs)
        elif beside.heads:
            raise InputError(f"{location} has heads for {shown(list(beside.heads))}. Choose one with --head.")
        else:
            task, usage = _saved(folder) or (Task(name="task", kind=_kinds_of(config, location)[-1].name), None)
        if kind and kind != task.kind:
            if not _have_same_outputs(kind_spec(kind), task.spec):
                raise InputError(f"{location} is a model for {task.kind}, and the task is {kind}.")
            task = Task(name=task.name, kind=kind)
        return SavedModel(location, config, load_tokenizer(folder), task, usage, chosen)

    @property
    def labels(self) -> list[str]:
        return output_names(self.config) if self.task.has_labels else []

    @property
    def possible_kinds(self) -> list[KindSpec]:
        """Someone else's model may serve several: one number may be a quantity, or a score to rank by."""
        return [self.task.spec] if self.usage else _kinds_of(self.config, self.location)

    def load(self, usage: InferenceConfig, labels: Sequence[str], precision: str, cluster: Cluster) -> "TaskModel":
        kind = kind_class(self.task.kind)(Featurizer(self.tokenizer, self.config, usage.seq_len), usage, list(labels))
        return TaskModel.ready(self._network(kind.head), kind, precision, cluster)

    def _network(self, head: str) -> Any:
        if self.head:
            network, _ = new_network(self.location, self.head.form, head, self.head.task.outputs, self.tokenizer)
            self.head.copy_into(network, self.head.task.outputs)
            return network
        network, new = load_model(auto_class(head), self.location, config=self.config)
        if new:
            raise InputError(f"{self.location} lacks the weights {min(new)}. Train it with `multicourse finetune`.")
        return network


@dataclass(frozen=True)
class TaskModel:
    network: Any
    kind: Kind
    precision: str
    cluster: Cluster

    @staticmethod
    def ready(network: Any, kind: Kind, precision: str, cluster: Cluster) -> "TaskModel":
        keep_output_exact(network)
        if cluster.device.type == "cpu":
            keep_freed_memory()
            use_idle_cores()
        return TaskModel(network.to(cluster.device).eval(), kind, precision, cluster)

    @torch.no_grad()  # under inference_mode, `emulated_matmul` would not see the multiplications
    def predict(
        self, examples: Sequence[Example], batch_size: int | None = None, show: Any = None
    ) -> tuple[list[Prediction], int]:
        """A prediction for each example, on every rank, and how many examples were cut. All ranks call this."""
        cluster, features = self.cluster, self.kind.features(examples)
        batches = shared_out(features, batch_size, BATCH_TOKENS[cluster.device.type], cluster.rank, cluster.size)
        outputs: dict[int, Any] = {}
        work, done = sum(len(features[at].ids) for batch in batches for at in batch), 0
        for batch in filter(None, batches):
            rows = [features[at] for at in batch]
            with emulated_matmul(self.precision, cluster.device):
                logits = self._logits(rows)
            if not logits.isfinite().all():
                raise MulticourseError(f"The model's outputs are not finite in {self.precision}. Try --precision fp32.")
            outputs |= zip(batch, self.kind.outputs(logits, rows), strict=True)
            done += sum(len(row.ids) for row in rows)
            if show and done < work:
                show(done / work, f"{len(examples):,} examples")
        outputs = cluster.merged(outputs)
        predictions = self.kind.predictions(examples, features, [outputs[at] for at in range(len(features))])
        return predictions, cut_examples(features)

    def backward(self, examples: Sequence[Example], candidates: int = 32) -> float:
        """Add the gradient of the examples' mean loss to the network's, and return that loss. One process."""
        kind, device = self.kind, self.cluster.device
        units = [kind.drawn(unit, candidates, 0) for unit in kind.units(examples, kind.features(examples))]
        count, total = max(sum(map(kind.count, units)), 1), 0.0
        for features in unit_batches(units, None, BATCH_TOKENS[device.type] // 4):  # gradients need more memory
            with emulated_matmul(self.precision, device):
                loss = kind.loss(self._logits(features), features) / count
                loss.backward()
            total += loss.item()
        return total

    def _logits(self, features: Sequence[Feature]) -> Tensor:
        device = self.cluster.device
        with autocast(self.precision, device):
            return logits_of(self.network, self.kind, moved(self.kind.encoder.padded(features), device), features)


def logits_of(network: Any, kind: Kind, inputs: dict[str, Tensor], features: Sequence[Feature]) -> Tensor:
    return widened(kind.logits(network(**inputs))[: len(features)])


def cut_examples(features: Sequence[Feature]) -> int:
    return len({feature.example for feature in features if feature.is_cut})


def shared_out(features: Sequence[Feature], rows: int | None, tokens: int, rank: int, ranks: int) -> list[list[int]]:
    """A rank's batches of features of like length. The batches are the same for any number of ranks.

    Every rank gets equally many, so the last may be empty.
    """
    batches = list(by_length([len(feature.ids) for feature in features], rows, tokens))
    return [*batches, *[[]] * (-len(batches) % ranks)][rank::ranks]


def unit_batches(units: Sequence[Sequence[Feature]], rows: int | None, tokens: int) -> Iterator[list[Feature]]:
    """Batches that keep each unit's features together."""
    sizes = [len(unit) * max(len(feature.ids) for feature in unit) for unit in units]
    return ([feature for at in batch for feature in units[at]] for batch in by_length(sizes, rows, tokens))


def by_length(lengths: Sequence[int], rows: int | None, tokens: int) -> Iterator[list[int]]:
    """The longest come first, so that memory runs out at once or never."""
    order = sorted(range(len(lengths)), key=lambda at: -lengths[at])
    start = 0
    while start < len(order):
        size = rows or max(tokens // lengths[order[start]], 1)
        yield order[start : start + size]
        start += size


def inference_config(
    settings: WindowSettings, task: Task, saved: InferenceConfig | None, config: Any, tokenizer: Any
) -> InferenceConfig:
    """The user's options, over what was saved with the model, over the task's."""
    limit = longest_input(config, tokenizer)
    if settings.seq_len and settings.seq_len > limit:
        raise InputError(f"--seq-len {settings.seq_len} is more than the {limit} tokens that the model takes.")
    usual = task.seq_len or task.spec.seq_len
    asked = settings.model_dump(include=set(WindowSettings.model_fields), exclude_none=True)
    return replace(saved or InferenceConfig(min(usual, limit), long_texts=task.long_texts), **asked, bounds=task.bounds)


def write_record(folder: Path, task: Task, usage: InferenceConfig, parent: dict[str, Any]) -> None:
    described = task.model_dump(exclude_defaults=True)
    write_json(folder / TASK_RECORD, {"format": FORMAT, "task": described, "usage": asdict(usage), "parent": parent})


def _saved(folder: str) -> tuple[Task, InferenceConfig] | None:
    if not (found := model_file(folder, TASK_RECORD)):
        return None
    record = read_versioned_json(found, FORMAT)
    try:
        return Task(**record["task"]), InferenceConfig(**record["usage"])
    except (InputError, KeyError, TypeError) as error:
        raise DamagedFileError(f"{found} is damaged ({first_line(error)}).") from None


def has_task_head(config: Any) -> bool:
    return any(has_head(config, spec.head) for spec in kind_specs())


def _kinds_of(config: Any, location: str) -> list[KindSpec]:
    if not has_task_head(config):
        raise InputError(
            f"{location} has no head for a task. Train one with `multicourse finetune --model {location}`."
        )
    if found := [spec for spec in kind_specs() if has_head(config, spec.head) and spec.recognises_model(config)]:
        return found
    raise InputError(
        f"{location} is a model for {config.problem_type} with {config.num_labels} outputs, which no --kind is."
    )


def _have_same_outputs(one: KindSpec, other: KindSpec) -> bool:
    return (one.head, one.problem_type()) == (other.head, other.problem_type())
