"""`multicourse selfcheck`: do this cluster's gradients equal those of one process on the whole batch?

Gradients, not losses: a wrong scale leaves the loss right, and Adam hides it.
"""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from multicourse.console import say
from multicourse.courses.sequences import Sequences
from multicourse.errors import MulticourseError
from multicourse.pretrain.batch import CourseBatch, Decisions
from multicourse.pretrain.corpus.vocabulary import SPECIAL_TOKENS, numbered_tokenizer
from multicourse.pretrain.settings import PretrainSettings
from multicourse.pretrain.stage import Pretraining, compiles
from multicourse.pretrain.start import StartModels, first_networks
from multicourse.pretrain.step import course_losses
from multicourse.selfcheck.settings import SelfcheckSettings
from multicourse.train.cluster import join_cluster, world_size
from multicourse.train.layout import Layout
from multicourse.train.order import Example
from multicourse.train.stepper import Stepper

VOCABULARY, LENGTH, MICRO_BATCH, MICRO_BATCHES = 101, 32, 3, 2
TOLERANCE = {"fp32": 1e-4, "fp16": 0.02, "bf16": 0.06}  # the relative error of the worst tensor
SAFE_LOSS_SCALE = 64.0
# DeepSpeed's defaults would leave so small a model unsharded, and all its gradients in one bucket.
SMALL_BUCKETS = {
    "reduce_bucket_size": 5000,
    "stage3_param_persistence_threshold": 0,
    "stage3_prefetch_bucket_size": 5000,
}


def check_gradients(settings: SelfcheckSettings) -> dict[str, Any]:
    """Compare one step of all five courses, with accumulation, uneven lengths and one rank's notebook empty.

    Raises MulticourseError if they differ by more than the precision's rounding. Every rank calls it.
    """
    run = PretrainSettings(
        **settings.model_dump(),
        recipe="paper",
        layers=2,
        width=32,
        heads=2,
        global_every=2,
        dropout=0,
        start_at_priors=False,
        seq_len=LENGTH,
        micro_batch_size=MICRO_BATCH,
        batch_size=MICRO_BATCH * MICRO_BATCHES * world_size(),
    )
    layout = Layout.plan(run)
    if layout.deepspeed:
        zero = layout.deepspeed["zero_optimization"] | SMALL_BUCKETS
        layout = replace(layout, deepspeed=layout.deepspeed | {"zero_optimization": zero})
    clean, compiled = _uneven_rows(run.batch_size), compiles(run, layout)

    with join_cluster(even_alone=layout.deepspeed is not None) as cluster:
        say(f"Checking {layout.describe()}{', compiled' * compiled}.")
        expected, decisions = cluster.on_main(lambda: _one_process(run, clean, layout))
        stage = _stage(run, compile=compiled)
        stepper = Stepper(stage, run, cluster, layout)
        batches = [_batch(stage, clean, rows, decisions) for rows in layout.positions(1, cluster.rank)]
        if layout.precision == "fp16":  # training skips steps until the scale fits, but this is the only step
            stepper.engine.set_loss_scale(SAFE_LOSS_SCALE, good_steps=0)
        stepper.engine.accumulate(batches)
        found = stepper.engine.gradients()
        norm = float(stepper.engine.update(lr=0, step=1, progress=0))
        errors = cluster.on_main(lambda: _relative_errors(found, norm, expected))

    worst = max(errors, key=lambda name: np.nan_to_num(errors[name], nan=np.inf))
    verdict = f"{len(expected)} gradients compared; the largest relative error is {errors[worst]:.1e}, in {worst}"
    if not errors[worst] <= TOLERANCE[layout.precision]:
        raise MulticourseError(
            f"The gradients differ from one process's: {verdict}. Do not train with this set-up. "
            "Try the versions in requirements.txt, another --deepspeed stage, or --precision fp32."
        )
    say(f"Passed: {verdict}.")
    return {
        "passed": True,
        "world_size": cluster.size,
        "zero_stage": stepper.engine.zero_stage,
        "precision": layout.precision,
        "relative_error": errors[worst],
        "tolerance": TOLERANCE[layout.precision],
    }


def _one_process(run: PretrainSettings, clean: Sequences, layout: Layout) -> tuple[dict[str, Tensor], Decisions]:
    """The whole batch at once, in fp32 on the CPU, with no engine. Its samples and verdicts are replayed by all."""
    stage, everything = _stage(run), range(len(clean))
    batch = _batch(stage, clean, everything, Decisions())
    with torch.no_grad():
        decisions = course_losses(stage.model, batch).decisions
    # In the last rank's rows, or alone in the last micro-batch, nothing is replaced or flagged: an empty notebook.
    quiet = layout.positions(1, layout.ranks - 1)[0 if layout.ranks > 1 else -1].start
    for name in ("rtd", "std"):
        decisions.filled[name][quiet:], decisions.flagged[name][quiet:] = clean.ids[quiet:], False

    losses = stage.forward(replace(batch, replay=decisions), measure=False).losses
    terms = [weight * losses[name] / batch.counts[name] for name, weight in stage.loss_weights.items()]
    torch.stack(terms).sum().backward()
    gradients = {name: weight.grad for name, weight in stage.model.named_parameters() if weight.grad is not None}
    return gradients, decisions


def _relative_errors(found: dict[str, Tensor], norm: float, expected: dict[str, Tensor]) -> dict[str, float]:
    whole = float(torch.nn.utils.get_total_norm(list(expected.values())))
    floor = 1e-2 * whole / len(expected)  # a key's bias has no true gradient, and so only rounding
    errors = {
        name: float((found[name] - true).norm()) / max(float(true.norm()), floor) for name, true in expected.items()
    }
    return errors | {"the norm that is clipped": abs(norm - whole) / whole}


def _stage(run: PretrainSettings, *, compile: bool = False) -> Pretraining:
    networks = first_networks(run, StartModels(), numbered_tokenizer(VOCABULARY), np.ones(VOCABULARY))
    return Pretraining(networks, [], run, compile=compile)


def _uneven_rows(rows: int) -> Sequences:
    """Random words in rows of random lengths, the longer of which hold two documents."""
    chance = torch.Generator().manual_seed(0)
    cls, pad, sep = 0, 1, 2
    ids = torch.randint(len(SPECIAL_TOKENS), VOCABULARY, (rows, LENGTH), generator=chance)
    documents = torch.zeros_like(ids)
    for row, length in enumerate(torch.randint(6, LENGTH + 1, (rows,), generator=chance).tolist()):
        bounds = [0, length // 3, length] if length > 20 else [0, length]
        for number, (start, end) in enumerate(pairwise(bounds), 1):
            ids[row, start], ids[row, end - 1], documents[row, start:end] = cls, sep, number
    return Sequences(ids.masked_fill(documents == 0, pad), documents)


def _batch(stage: Pretraining, clean: Sequences, rows: range, decisions: Decisions) -> CourseBatch:
    part = slice(rows.start, rows.stop)
    batch = stage.corrupted(clean[part], [Example(0, row, 0) for row in rows], 0, rows.start)
    filled, flagged = (
        {name: whole[part] for name, whole in kind.items()} for kind in (decisions.filled, decisions.flagged)
    )
    return replace(batch, replay=Decisions(filled, flagged))
