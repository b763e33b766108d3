"""A task model or an encoder as an ONNX graph, in fp32 or with int8 weights."""

import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from multicourse.console import say
from multicourse.errors import InputError, first_line, import_optional
from multicourse.export.checks import Outputs, require_same_outputs, sample_batches
from multicourse.export.losses import int8_losses
from multicourse.export.source import Encoder, is_task_model
from multicourse.finetune.kinds.features import Featurizer
from multicourse.finetune.model.onnx_model import GRAPH, TOKENIZER, import_runtime, open_session, write_record
from multicourse.finetune.model.task_model import SavedModel
from multicourse.finetune.predict.inference import choose_inference_config
from multicourse.finetune.predict.settings import InferenceSettings
from multicourse.finetune.task.leakage import read_trained_on
from multicourse.models.folder import cache_record
from multicourse.models.tokenization import tokenizer_description
from multicourse.train.cluster import Cluster


class Graph(nn.Module):
    """A network with one output, which `pick` takes from all that it returns."""

    def __init__(self, network: Any, pick: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self.network, self.pick = network, pick

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        return self.pick(self.network(input_ids=input_ids, attention_mask=attention_mask, **types))


def export_onnx(location: str, head: str | None, folder: Path, *, is_int8: bool) -> dict[str, Any]:
    import_runtime()
    import_optional("onnxscript", "multicourse[onnx]")
    original: Outputs
    if head or is_task_model(location):
        stored = SavedModel.open(location, head=head)
        inference_config = choose_inference_config(InferenceSettings(model=location), stored, stored.task)
        model = stored.load(inference_config, stored.labels, "fp32", Cluster(torch.device("cpu")))
        graph, output, original = Graph(model.network, model.kind.logits), "logits", model.logits
        tokenizer = stored.tokenizer
        featurizer = Featurizer.for_model(tokenizer, stored.config, stored.longest_input)  # --seq-len may ask for that
    else:
        stored, encoder = None, Encoder.load(location)
        graph, output, original = Graph(encoder.network, encoder.pick), "last_hidden_state", encoder.states
        tokenizer, featurizer = encoder.tokenizer, encoder.featurizer

    tokenizer.save_pretrained(folder)
    description = tokenizer_description(tokenizer) | {"truncation": None, "padding": None}
    (folder / TOKENIZER).write_text(json.dumps(description, ensure_ascii=False), encoding="utf-8")
    write_record(folder, "int8" if is_int8 else "fp32", featurizer.pad_id, featurizer.seq_len, stored, head)

    def checked(weights: str) -> float:
        session, own = open_session(folder, featurizer.seq_len, featurizer.pad_id)
        return require_same_outputs(
            original, featurizer, lambda rows: session.run(None, own.arrays(rows))[0], own, weights
        )

    say(f"Tracing {location}.")
    body = _write_graph(graph, featurizer, output, folder / GRAPH)
    error = checked("fp32")
    if is_int8:
        _quantise(folder / GRAPH, body)
    cache_record(folder, read_trained_on(location))
    if not is_int8:
        return {"error": error}
    return {"error": checked("int8")} | ({"lost": int8_losses(stored, model, folder)} if stored else {})


def _write_graph(graph: Graph, featurizer: Featurizer, output: str, path: Path) -> list[str]:
    """Returns the names of the encoder's nodes, without the head's."""
    inputs = featurizer.padded(next(sample_batches(featurizer)))
    shapes = {name: {0: "batch", 1: "length"} for name in inputs}
    try:
        with _quiet():
            program: Any = torch.onnx.export(graph.eval(), kwargs=inputs, output_names=[output], dynamic_shapes=shapes)
    except torch.onnx.OnnxExporterError as error:
        name, cause = graph.network.config.model_type, first_line(error.__cause__ or error)
        raise InputError(f"A {name} model does not export to ONNX ({cause}). Serve it with load_predictor.") from error
    body = next(name for name, module in graph.named_modules() if module is graph.network.base_model)
    names = [node.name for node in program.model.graph if f"/{body}:" in node.metadata_props.get("namespace", "")]
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # they hold this machine's paths
    program.save(path)
    return names


def _quantise(path: Path, nodes: list[str]) -> None:
    """The range is reduced to seven bits, since the sums of eight overflow on CPUs without VNNI."""
    from onnxruntime.quantization import quantize_dynamic

    with _quiet():
        quantize_dynamic(path, path, ["MatMul", "Gather"], per_channel=True, reduce_range=True, nodes_to_quantize=nodes)
    path.with_suffix(".onnx.data").unlink(missing_ok=True)  # where a large model had its fp32 weights


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter prints, logs and warns of its own workings. We check what comes of them."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
