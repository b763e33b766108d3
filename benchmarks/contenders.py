"""The turns that step.py times."""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import baselines
import torch
from torch import Tensor
from torch.autograd import DeviceType

from multicourse import PrepareSettings, PretrainSettings, prepare_corpus, pretrain_encoder
from multicourse.pretrain.batch import CourseBatch, Decisions
from multicourse.pretrain.corpus.packing import PackedRows
from multicourse.pretrain.corpus.prepare import open_corpus
from multicourse.pretrain.corpus.settings import TOKENIZER_RECIPE
from multicourse.pretrain.corpus.store import Corpus
from multicourse.pretrain.cost import operations_per_token
from multicourse.pretrain.estimates import plan_layout
from multicourse.pretrain.model.blueprint import Blueprint
from multicourse.pretrain.stage import Pretraining
from multicourse.pretrain.start import StartModels, blueprint_of
from multicourse.train.hardware import DTYPES, emulated_matmul, local_device, peak_memory, tensor_float_32
from multicourse.train.layout import Layout
from multicourse.train.stepper import WARM_UP_STEPS, Stepper

MOST_TOKENS = {"cpu": 2048, "cuda": 32768}  # in a step, unless --batch-size says otherwise
SQUARE = {"cpu": 2048, "cuda": 8192}  # the side of matrices that are multiplied at the device's full rate
SMALL = {"layers": 2, "generator_layers": 1, "width": 16, "heads": 2, "seq_len": 32, "batch_size": 4, "vocab_size": 512}
PROFILED_OPERATIONS = 10

_usual_batch, _usual_step = Pretraining.batch, Stepper.step


class WithFullNotebook(Pretraining):
    """With a trained model's decisions. A new one soon flags nothing, which leaves self-correction less to do."""

    def batch(self, positions: range, progress: float) -> CourseBatch:
        batch = _usual_batch(self, positions, progress)
        if not any(loss.startswith("re-") for loss in self.loss_weights):
            return batch
        flagged = {name: baselines.trained_flags(view.corruption.chosen) for name, view in batch.views.items()}
        return replace(batch, replay=Decisions(flagged=flagged))


def prepare(options: argparse.Namespace) -> dict[str, Any]:
    """Unused tokens fill a vocabulary that the text is too short for, so that the networks have the preset's size."""
    settings, folder = _settings(options), options.scratch / "corpus"
    recipe = settings.model_dump(include=TOKENIZER_RECIPE)
    prepare_corpus(PrepareSettings(corpus=options.corpus, out=folder, **recipe))
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    vocabulary = tokenizer["model"]["vocab"]
    if len(vocabulary) < settings.vocab_size:
        vocabulary |= {f"[unused{index}]": index for index in range(len(vocabulary), settings.vocab_size)}
        short = folder.rename(options.scratch / "short")
        (short / "tokenizer.json").write_text(json.dumps(tokenizer), encoding="utf-8")
        prepare_corpus(PrepareSettings(corpus=options.corpus, out=folder, tokenizer=short))

    device, precision = local_device(), Layout.plan(settings).precision
    hardware = (
        torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, threads: {torch.get_num_threads()}"
    )
    shape = f"{settings.batch_size} x {settings.seq_len}"
    return {
        "description": ", ".join([shape, "+".join(settings.courses), precision, hardware]),
        "has_sdpa": settings.architecture != "mpnet",
    }


def our_turn(options: argparse.Namespace) -> dict[str, Any]:
    steps = WARM_UP_STEPS + options.steps
    settings = _settings(options, steps=steps + options.profile, out=tempfile.mkdtemp(dir=options.scratch))
    started = time.perf_counter()
    with mock.patch.object(Pretraining, "batch", WithFullNotebook.batch), _watching(steps) as figures:
        summary = pretrain_encoder(settings)
    seconds, speed = time.perf_counter() - started, figures["tokens_per_second"]
    peak, (_, blueprint) = peak_memory(local_device()) or 0, _corpus_and_blueprint(settings)
    return figures | {
        "operations_per_second": operations_per_token(blueprint, settings) * speed,
        "peak_bytes": peak,
        "command_seconds": seconds,
        "command_tokens_per_second": summary["tokens"] / seconds,
        "fixed_seconds": seconds - summary["tokens"] / speed,
        "matmul_rate": _matmul_rate(summary["precision"], 256 if options.small else SQUARE[local_device().type]),
    }


def baseline_turn(kind: str, attention: str, options: argparse.Namespace) -> dict[str, float]:
    """It gets its rows ready-made, and lets the documents of a row see each other."""
    settings, device = _settings(options), local_device()
    corpus, blueprint = _corpus_and_blueprint(settings)
    layout, batches = plan_layout(settings, blueprint), _batches(corpus, settings, WARM_UP_STEPS + options.steps)
    model = getattr(baselines, kind)(blueprint, settings, attention)
    step, rows = baselines.training_step(model, device, DTYPES[layout.precision]), layout.micro_batch_size
    # It too gets TF32, and our stand-in for a CPU's missing bf16 instructions.
    with emulated_matmul(layout.precision, device), tensor_float_32(device):
        while True:
            try:
                seconds = _seconds_each(lambda number, rows=rows: step(batches[number].split(rows)), options.steps)
                break
            except torch.OutOfMemoryError:  # it needs more memory than we do
                if not (rows := rows // 2):
                    raise
    tokens = (batches[WARM_UP_STEPS:] != corpus.tokenizer.pad_token_id).sum().item() / options.steps
    return {"tokens_per_second": tokens / seconds, "peak_bytes": peak_memory(device) or 0}


def _settings(options: argparse.Namespace, **more: Any) -> PretrainSettings:
    preset, device = PretrainSettings.load(options.preset), local_device()
    chosen = {
        "corpus": options.scratch / "corpus",
        "courses": options.courses or preset.courses,
        "precision": options.precision,
        "batch_size": options.batch_size or min(preset.batch_size, MOST_TOKENS[device.type] // preset.seq_len),
        "compile": device.type == "cuda" if options.compile is None else options.compile,
        "start_at_word_vectors": False,  # counting them would outlast the steps, and changes no step's work
    }
    if options.small:
        chosen |= SMALL | {"eval_sequences": 2, "eval_every": 1000}
        chosen |= {"generator_width": 8, "embedding_width": 8} if preset.architecture == "electra" else {}
    return PretrainSettings.load(options.preset, **chosen | more)


def _corpus_and_blueprint(settings: PretrainSettings) -> tuple[Corpus, Blueprint]:
    corpus = open_corpus(settings)
    return corpus, blueprint_of(settings, StartModels(), corpus.tokenizer)


def _batches(corpus: Corpus, settings: PretrainSettings, steps: int) -> Tensor:
    """[steps, rows, length], drawn at random from the first source."""
    tokenizer = corpus.tokenizer
    packed = PackedRows(corpus.sources[0].train, settings.seq_len, tokenizer.cls_token_id, tokenizer.sep_token_id)
    ids = torch.full((steps * settings.batch_size, settings.seq_len), tokenizer.pad_token_id)
    for row, place in zip(ids, torch.randint(len(packed), (len(ids),)).tolist(), strict=True):
        packed.fill(place, row.numpy(), torch.empty_like(row).numpy())
    return ids.view(steps, settings.batch_size, -1)


@contextmanager
def _watching(last_timed_step: int) -> Iterator[dict[str, Any]]:
    """Notes the command's own figure for its speed, and profiles any step after the timed ones."""
    figures: dict[str, Any] = {"profile": []}

    def step(stepper: Stepper, number: int, *arguments: Any, **options: Any) -> Any:
        if number <= last_timed_step:
            result = _usual_step(stepper, number, *arguments, **options)
            figures["tokens_per_second"] = stepper.tokens_per_second
            return result
        with torch.profiler.profile() as profiler:
            result = _usual_step(stepper, number, *arguments, **options)
        figures["profile"] = _costliest(profiler.key_averages())
        return result

    with mock.patch.object(Stepper, "step", step):
        yield figures


def _costliest(events: Any) -> list[dict[str, Any]]:
    """A GPU's kernels or, if there are none, the CPU's operations."""
    kernels = [event for event in events if event.device_type == DeviceType.CUDA and not event.is_user_annotation]
    times = {event.key: event.self_device_time_total for event in kernels}
    times = times or {event.key: event.self_cpu_time_total for event in events}
    names = sorted(times, key=lambda name: -times[name])[:PROFILED_OPERATIONS]
    return [{"name": name[:100], "share": times[name] / sum(times.values())} for name in names]


def _matmul_rate(precision: str, side: int) -> float:
    """Operations a second in one large matrix multiplication."""
    device = local_device()
    square = torch.randn(side, side, dtype=DTYPES[precision], device=device)
    with emulated_matmul(precision, device), tensor_float_32(device):
        return 2 * side**3 / _seconds_each(lambda _: square @ square, 10)


def _seconds_each(work: Callable[..., object], times: int) -> float:
    """The mean after a warm-up, as in the command's own figure."""
    for number in range(WARM_UP_STEPS):
        work(number)
    started = _time_when_idle()
    for number in range(WARM_UP_STEPS, WARM_UP_STEPS + times):
        work(number)
    return (_time_when_idle() - started) / times


def _time_when_idle() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
