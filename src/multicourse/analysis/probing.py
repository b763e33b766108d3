"""`multicourse probe`: a classifier on every layer of frozen encoders. Finished pairs of model and task are kept."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from multicourse.analysis.building import BUILDERS, built_tasks
from multicourse.analysis.classifiers import fit_probe, majority_accuracy
from multicourse.analysis.display import HEAT_MAP, draw_heat_map
from multicourse.analysis.layers import Encoder, encoded_layers
from multicourse.analysis.settings import ProbeSettings
from multicourse.analysis.tasks import TEST, TRAIN, ProbingTask, read_task, task_files
from multicourse.console import progress_bar, say
from multicourse.errors import InputError, did_you_mean
from multicourse.finetune.folders import Work
from multicourse.io.atomic import write_json
from multicourse.models.names import short_names
from multicourse.models.tokenization import tokenizer_fingerprint
from multicourse.runs.folder import claim_run_folder, protect_inputs
from multicourse.train.cluster import Cluster, world_size
from multicourse.train.hardware import choose_precision, explaining_memory_errors, local_device

COMMAND = "probe"
PARTS = TASKS, SCORES = "tasks", "scores"
DESIGN = ("model_type", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")


class ProbedModel(NamedTuple):
    encoder: Encoder
    is_random: bool


def probe_layers(settings: ProbeSettings) -> dict[str, Any]:
    """Probe every layer of each model on each task, or resume doing so, and return the test accuracies."""
    if world_size() > 1:
        raise InputError("Probing takes one process. Run it without the launcher.")
    choose_precision(settings.precision, local_device())
    protect_inputs(settings, *settings.model, *settings.data, *settings.corpus)
    with claim_run_folder(settings, COMMAND) as folder, explaining_memory_errors("Lower --rows."):
        encoders = [Encoder.open(location, settings) for location in settings.model]
        given, built = _tasks(settings)
        tasks, probed = [*given, *built], _probed_models(encoders, settings.random_weights)
        for encoder in encoders:
            encoder.require_disk_space(max(len(task.rows) for task in tasks), folder.path)

        def work(_: object) -> dict[str, Any]:
            for task in built:
                task.write(folder.path / TASKS)
            results = {
                task.name: _facts(task) | {"built": task in built} | _scores(task, probed, settings, folder.path)
                for task in tasks
            }
            summary = {"finished": True, "tasks": results} | settings.model_dump(include={"classifier", "pooling"})
            if encoders:
                draw_heat_map(summary, folder.path / HEAT_MAP)
            return summary

        models = " ".join(encoder.source.fingerprint for encoder in encoders)
        identity = Work(COMMAND, settings, models, [[task.name, task.fingerprint] for task in tasks], parts=PARTS)
        return identity.done_in(folder.path, Cluster(local_device()), work, overwrite=settings.overwrite)


def chosen_tasks(settings: ProbeSettings) -> tuple[dict[str, Path], list[str]]:
    """Those to read, and those to build. A file stands in for the task of its name."""
    files, asked = task_files(settings.data), [name.lower().replace("-", "_") for name in settings.tasks]
    known = list(dict.fromkeys([*files, *(BUILDERS if settings.corpus else ())]))
    for name in asked:
        if name not in known:
            raise InputError(f"--tasks {name}: the tasks are {', '.join(known)}.{did_you_mean(name, known)}")
    names = [name for name in known if name in (asked or known)]
    return {name: files[name] for name in names if name in files}, [name for name in names if name not in files]


def _tasks(settings: ProbeSettings) -> tuple[list[ProbingTask], list[ProbingTask]]:
    files, lacking = chosen_tasks(settings)
    given = [read_task(name, path, settings) for name, path in files.items()]
    built = built_tasks(settings, lacking) if lacking else []
    if not (given or built):
        raise InputError("--corpus has too little text to build any task from.")
    return given, built


def _probed_models(encoders: Sequence[Encoder], with_random: bool) -> dict[str, ProbedModel]:
    """Models of one design and tokenizer share their random baseline."""
    names = short_names([encoder.source.location for encoder in encoders])
    probed, designs = {}, dict[object, tuple[str, Encoder]]()
    for name, encoder in zip(names, encoders, strict=True):
        probed[name] = ProbedModel(encoder, is_random=False)
        shape = [getattr(encoder.source.config, key, None) for key in DESIGN]
        designs.setdefault((*shape, tokenizer_fingerprint(encoder.source.tokenizer)), (name, encoder))
    for name, encoder in designs.values() if with_random else ():
        probed[f"random weights of {name}" if len(designs) > 1 else "random weights"] = ProbedModel(
            encoder, is_random=True
        )
    return probed


def _facts(task: ProbingTask) -> dict[str, Any]:
    train, test = ([row.label for row in task.rows if row.part == part] for part in (TRAIN, TEST))
    return {
        "rows": task.sizes,
        "subset": task.is_subset,
        "left_out": task.left_out,
        "classes": len(set(train)),
        "majority": majority_accuracy(train, test),
    }


def _scores(task: ProbingTask, probed: Mapping[str, ProbedModel], settings: ProbeSettings, out: Path) -> Any:
    (out / SCORES).mkdir(exist_ok=True)
    models = {}
    for name, model in probed.items():
        key = xxhash.xxh3_64_hexdigest(f"{model.encoder.source.fingerprint} {model.is_random}".encode())
        if not (kept := out / SCORES / f"{task.name}-{key}.json").exists():
            say(f"{task.name}, {len(task.rows):,} rows: {name}.")
            write_json(kept, _by_layer(task, model, settings, out))
        models[name] = json.loads(kept.read_text(encoding="utf-8"))
    return {"models": models}


def _by_layer(task: ProbingTask, model: ProbedModel, settings: ProbeSettings, out: Path) -> list[dict[str, float]]:
    encoder, sizes = model.encoder, list(task.sizes.values())
    features = encoder.features([row.sentence for row in task.rows])
    labels = np.unique([row.label for row in task.rows], return_inverse=True)[1]
    body, scores = encoder.load_body(random_seed=settings.seed if model.is_random else None), []
    with encoded_layers(body, encoder.featurizer, features, settings, out) as layers, progress_bar("probing") as show:
        del body, features
        for layer in range(len(layers)):
            show(layer / len(layers), f"layer {layer}")
            scores.append(
                {"layer": layer} | fit_probe(layers.read(layer), labels, sizes, settings.classifier, settings.seed)
            )
    return scores
