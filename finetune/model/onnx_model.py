"""A task model that `export` wrote as ONNX. onnxruntime runs it on the CPU, without torch or transformers."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from multicourse.errors import InputError, first_line, import_optional
from multicourse.finetune.kinds.base import InferenceConfig, kind_class
from multicourse.finetune.kinds.features import Feature, Featurizer
from multicourse.finetune.model.base import LoadedModel, StoredModel, shared_task, task_of_kind
from multicourse.finetune.model.batching import BATCH_TOKENS, shared_out
from multicourse.finetune.task.kind import KindName, kind_spec
from multicourse.finetune.task.leakage import TrainedOn, read_record
from multicourse.finetune.task.task import Task
from multicourse.io.atomic import DamagedFileError, read_versioned_json, write_json
from multicourse.models.tokenization import described_encoder
from multicourse.train.launcher import world_size

GRAPH, TOKENIZER, RECORD, FORMAT = "model.onnx", "tokenizer.json", "onnx.json", 1
SLOWER_FUSIONS = ["SkipLayerNormFusion"]  # on a CPU, than the two operators that it replaces


class OneProcess:
    """In place of a `Cluster`, which needs torch."""

    is_main, size = True, 1

    def merged(self, results: Any) -> Any:
        return results

    def on_main(self, work: Callable[[], Any]) -> Any:
        return work()


@dataclass(frozen=True)
class OnnxModel(LoadedModel):
    def batches(self, features: Sequence[Feature], batch_size: int | None) -> list[list[int]]:
        """int8 rounds a batch's activations on one scale, so a row's answer would depend on its neighbours."""
        return shared_out(features, batch_size or (1 if self.precision == "int8" else None), BATCH_TOKENS["cpu"], 0, 1)

    def logits(self, features: Sequence[Feature]) -> np.ndarray:
        return self.network.run(None, self.kind.featurizer.arrays(features))[0]


@dataclass(frozen=True)
class OnnxFolder(StoredModel):
    weights: str  # fp32 or int8
    pad_id: int

    @staticmethod
    def open(location: str, kind: KindName | None = None, head: str | None = None) -> "OnnxFolder":
        record = read_versioned_json(path := Path(location).expanduser() / RECORD, FORMAT)
        if "task" not in record:
            raise InputError(f"{location} is an encoder with no head for a task. Fine-tune the model, and export that.")
        try:
            task, inference_config = Task(**record["task"]), record["usage"] and InferenceConfig(**record["usage"])
            labels, kinds = list(map(str, record["labels"])), list(map(kind_spec, record["kinds"]))
            sizes = int(record["longest_input"]), record["weights"], int(record["pad_id"])
        except (ImportError, KeyError, TypeError, ValueError) as error:
            raise DamagedFileError(f"{path} is damaged ({first_line(error)}).") from None
        if head not in (None, task.name):
            raise InputError(f"--head {head}: {location} has only the head for {task.name}.")
        return OnnxFolder(location, task_of_kind(task, kind, location), inference_config, labels, kinds, *sizes)

    def trained_on(self) -> TrainedOn:
        return read_record(str(Path(self.location).expanduser()), is_ours=self.inference_config is not None)

    def load(self, inference_config: InferenceConfig, labels: Sequence[str], precision: str) -> OnnxModel:
        if precision not in ("auto", self.weights):
            raise InputError(f"{self.location} runs in {self.weights}, as it was exported. Leave out --precision.")
        session, featurizer = open_session(Path(self.location).expanduser(), inference_config.seq_len, self.pad_id)
        return OnnxModel(
            session, kind_class(self.task.kind)(featurizer, inference_config, list(labels)), self.weights, OneProcess()
        )

    def load_on_ranks(self, inference_config: InferenceConfig, labels: Sequence[str], precision: str) -> Any:
        if world_size() > 1:
            raise InputError(f"{self.location} is an ONNX model, which runs in one process. Leave out the launcher.")
        return super().load_on_ranks(inference_config, labels, precision)


def is_onnx_folder(location: str) -> bool:
    return (Path(location).expanduser() / RECORD).is_file()


def write_record(
    folder: Path, weights: str, pad_id: int, longest_input: int, model: StoredModel | None, head: str | None
) -> None:
    """An encoder has no `model`."""
    record = {"format": FORMAT, "weights": weights, "pad_id": pad_id, "longest_input": longest_input}
    if model:
        record |= {
            "task": shared_task(model.task, head),
            "usage": model.inference_config and asdict(model.inference_config),
        }
        record |= {"labels": model.labels, "kinds": [spec.name for spec in model.possible_kinds]}
    write_json(folder / RECORD, record)


def import_runtime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or it reports its use to its makers
    return import_optional("onnxruntime", "multicourse[onnx]")


def open_session(folder: Path, seq_len: int, pad_id: int) -> tuple[Any, Featurizer]:
    """The graph, and what makes its inputs."""
    runtime, threads = import_runtime(), os.environ.get("OMP_NUM_THREADS", "")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = int(threads) if threads.isdecimal() else 0  # as torch does. 0 is all cores
    options.log_severity_level = 4  # what it would log is also in the error
    try:
        session = runtime.InferenceSession(
            folder / GRAPH, options, providers=["CPUExecutionProvider"], disabled_optimizers=SLOWER_FUSIONS
        )
        backend = described_encoder(json.loads((folder / TOKENIZER).read_bytes()))
    except Exception as error:  # neither library's errors have a base class of their own
        raise DamagedFileError(f"Cannot load the model {folder}: {first_line(error)}. Export it again.") from error
    uses_types = any(argument.name == "token_type_ids" for argument in session.get_inputs())
    return session, Featurizer(backend, seq_len, pad_id, uses_types=uses_types)
