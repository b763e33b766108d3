"""`multicourse selfcheck`: do this cluster's gradients equal those of one process on the whole batch?

Gradients, not losses: a wrong scale leaves the loss right, and Adam hides it.
"""

from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from multicourse.console import say
from multicourse.errors import MulticourseError
from multicourse.pretrain.settings import PretrainSettings
from multicourse.pretrain.stage import compiles
from multicourse.selfcheck.cases import LENGTH, Case, FinetuningCase, PretrainingCase
from multicourse.selfcheck.settings import SelfcheckSettings
from multicourse.train.cluster import Cluster, join_cluster
from multicourse.train.launcher import world_size
from multicourse.train.layout import Layout
from multicourse.train.stepper import Stepper

MICRO_BATCH, MICRO_BATCHES = 2, 2
TOLERANCE = {"fp32": 1e-4, "fp16": 0.02, "bf16": 0.06}  # the relative error of the worst tensor
SAFE_LOSS_SCALE = 64.0
# DeepSpeed's defaults would leave so small a model unsharded, and all its gradients in one bucket.
SMALL_BUCKETS = {
    "reduce_bucket_size": 5000,
    "stage3_param_persistence_threshold": 0,
    "stage3_prefetch_bucket_size": 5000,
}


def check_gradients(settings: SelfcheckSettings) -> dict[str, Any]:
    """Compare a step of pretraining and one of fine-tuning, both with accumulation and long rows of uneven lengths.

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
    compiled = compiles(run, layout)

    with join_cluster(even_alone=layout.deepspeed is not None) as cluster:
        say(f"Checking {layout.describe()}{', compiled' if compiled else ''}.")
        cases: dict[str, Case] = {
            "pretraining": PretrainingCase(run, layout, cluster, compile=compiled),
            "fine-tuning": FinetuningCase(run),
        }
        errors = {name: _check(name, case, run, layout, cluster) for name, case in cases.items()}
    return {
        "passed": True,
        "world_size": cluster.size,
        "zero_stage": layout.zero_stage,
        "precision": layout.precision,
        "relative_error": max(errors.values()),
        "relative_errors": errors,
        "tolerance": TOLERANCE[layout.precision],
    }


def _check(name: str, case: Case, run: PretrainSettings, layout: Layout, cluster: Cluster) -> float:
    """The largest relative error of any gradient."""
    batches = [case.batch(rows) for rows in layout.positions(1, cluster.rank)]
    with closing(Stepper(case.stage, run, cluster, layout).engine) as engine:
        if layout.precision == "fp16":  # training skips steps until the scale fits, but this is the only step
            engine.set_loss_scale(SAFE_LOSS_SCALE, good_steps=0)
        engine.accumulate(batches)
        found = engine.gradients()
        norm = float(engine.update(lr=0, step=1, progress=0))
    errors = cluster.on_main(partial(_relative_errors, case, found, norm))

    worst = max(errors, key=lambda key: np.nan_to_num(errors[key], nan=np.inf))
    finding = f"{len(errors) - 1} gradients compared; the largest relative error is {errors[worst]:.1e}, in {worst}"
    if not errors[worst] <= TOLERANCE[layout.precision]:
        raise MulticourseError(
            f"The gradients of {name} differ from one process's: {finding}. Do not train with this set-up. "
            "Try the versions in requirements.txt, another --deepspeed stage, or --precision fp32."
        )
    say(f"Passed for {name}: {finding}.")
    return errors[worst]


def _relative_errors(case: Case, found: dict[str, Tensor], norm: float) -> dict[str, float]:
    model, loss = case.reference()
    loss.backward()
    expected = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    whole = float(torch.nn.utils.get_total_norm(list(expected.values())))
    floor = 1e-2 * whole / len(expected)  # a key's bias has no true gradient, and so only rounding
    errors = {
        name: float((found[name] - true).norm()) / max(float(true.norm()), floor) for name, true in expected.items()
    }
    return errors | {"the norm that is clipped": abs(norm - whole) / whole}
