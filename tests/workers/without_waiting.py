"""A few steps on the given corpus, in whose forward and backward passes CUDA treats any wait as an error."""

import sys
from itertools import count

import torch

from multicourse import PretrainSettings, pretrain_encoder
from multicourse.train import graphs
from multicourse.train.engine import Engine

accumulate, steps = Engine.accumulate, count()


def watched(engine, batches, **options):
    assert all(batch.groups["rtd"].uniforms.is_pinned() for batch in batches)
    torch.cuda.set_sync_debug_mode("error" if next(steps) else "default")  # the first step sets up libraries
    try:
        return accumulate(engine, batches, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")


Engine.accumulate = watched
graphs.MOST_GRAPHS = 0  # recording one waits, once
pretrain_encoder(PretrainSettings(corpus=sys.argv[1], dropout=0.1, dry_run=True))
