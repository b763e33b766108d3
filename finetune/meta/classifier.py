"""A classifier from a handful of examples, saved so that `predict`, `evaluate` and `finetune` take it."""

from dataclasses import replace

import torch

from multicourse.errors import InputError
from multicourse.finetune.folders import Work
from multicourse.finetune.meta import episodes as episodic
from multicourse.finetune.meta.adapter import Adapter, finite
from multicourse.finetune.meta.classes import Classes
from multicourse.finetune.meta.learner import inner_precision
from multicourse.finetune.meta.settings import FewshotSettings
from multicourse.finetune.model.export import OWN_LOADING, SourceModel, export_encoder
from multicourse.finetune.model.heads import Head, SavedHeads
from multicourse.finetune.summaries import Summary
from multicourse.models.loading import TASK_MODEL
from multicourse.runs.folder import RunFolder, claim_run_folder, protect_inputs
from multicourse.train.cluster import join_cluster
from multicourse.train.hardware import emulated_matmul

COMMAND = "fewshot"
CARD = """\
---
library_name: transformers
tags: [multicourse]
---

# A few-shot classifier

{parent}, fitted by `{method}` to {examples:,} examples of {classes:,} classes. It has not been tested on any.

{loading} `multicourse predict --model FOLDER --input FILE --out FILE` runs it on a file.
"""


def make_classifier(settings: FewshotSettings) -> Summary:
    protect_inputs(settings, settings.model)
    with claim_run_folder(settings, COMMAND) as claimed:
        classes = Classes.read(settings.train, settings, keep_copies=True)
        if len(classes.members) < 2:
            raise InputError(f"{settings.train[0]} has examples of fewer than two classes.")
        origin = SourceModel.load(settings.model)
        with join_cluster() as cluster:
            work = Work(COMMAND, settings, origin.fingerprint, classes.fingerprint)
            return work.done_in(
                cluster.on_main(lambda: claimed.path),
                cluster,
                lambda folder: cluster.on_main(lambda: _fit(settings, classes, origin, folder, cluster.device)),
                overwrite=settings.overwrite,
            )


def _fit(
    settings: FewshotSettings, classes: Classes, origin: SourceModel, folder: RunFolder, device: torch.device
) -> Summary:
    labels = [label for label in classes.task.labels if label in classes.members]
    kind, precision = episodic.episode_kind(classes, origin, settings.seq_len), inner_precision(settings.precision)
    members = episodic.encoded(classes, labels, kind)
    features = [replace(feature, target=way) for way, own in enumerate(members) for feature in own]
    adapter = Adapter(settings, origin, kind, list(map(len, members)), precision, device)
    with emulated_matmul(precision, device):
        if adapter.learner.adapts_body:
            _, weights = adapter.fitted([[feature] for feature in features])
        else:
            weights = adapter.fitted_head(adapter.embedded(features), episodic.targets_of(features, device))
    with torch.no_grad():
        for name, weight in weights.items():
            adapter.model.get_parameter(name).copy_(finite(weight))

    facts = {"method": settings.method, "examples": len(features), "labels": labels, "data": classes.findings}
    head = Head.from_network(adapter.model.heads[0], classes.task.replace(labels=labels), kind.usage)
    card = CARD.format(**facts, classes=len(labels), parent=origin.quoted_name, loading=OWN_LOADING)
    export_encoder(folder.path / TASK_MODEL, adapter.model.base_model, SavedHeads({head.task.name: head}), origin, card)
    return {"finished": True} | facts
