"""What a CPU can check of the path that a GPU takes. test_step.py compares its results with the reference."""

import math
import os
import threading
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from multicourse import InputError, MulticourseError, pretrain_encoder
from multicourse.pretrain.stage import compiles
from multicourse.train import compiling, zero
from multicourse.train.cluster import Cluster
from multicourse.train.hardware import tensor_float_32
from multicourse.train.layout import Layout
from multicourse.train.stepper import Stepper
from tests.support import assert_same_training, compiling_with, small, stage_of, stepper_of, stop_after

META, CUDA = torch.device("meta"), torch.device("cuda")


class OnOneDevice(TorchDispatchMode):
    """Records the operations and their shapes. Only a copy to the device may touch a tensor that is elsewhere."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        if threading.current_thread() is threading.main_thread() and any(each.device == META for each in tensors):
            assert func is torch.ops.aten._to_copy.default or all(each.device == META for each in tensors), func
            self.calls.append((func, [each.shape for each in tensors]))
        return result


@pytest.mark.parametrize(
    "changes",
    [
        *({"architecture": architecture} for architecture in ("modernbert", "electra", "mpnet")),
        {"schedule": "split", "correction_share": 0.3, "courses": "rtd,std,itd,re-rtd,re-std,clm,rep"},
        {"schedule": "mixed"},
    ],
    ids=str,
)
def test_a_step_reads_nothing_back_keeps_its_shapes_and_follows_its_device(corpus, monkeypatch, changes):
    """Meta tensors have no values, so asking for one fails, as does a shape that depends on one."""
    monkeypatch.setattr("multicourse.pretrain.stage.local_device", lambda: META)
    settings = small(corpus, **changes, dropout=0.1, sharing="disentangled", seq_len=64)
    stage = stage_of(settings)
    engine, steps = Stepper(stage, settings, Cluster(META), Layout.plan(settings)).engine, []
    for first in (0, 8):
        batch = stage.batch(range(first, first + 8), 0)
        stage.model.zero_grad()
        with OnOneDevice() as watch:
            engine.accumulate([batch], measure=True)
        steps.append(watch.calls)
    assert {weight.grad.device for weight in stage.model.parameters() if weight.grad is not None} == {META}
    assert steps[0] == steps[1]
    assert len(steps[0]) > 1000


def test_the_update_is_queued_before_anything_is_read_and_a_bad_one_changes_nothing(corpus):
    stepper = stepper_of(small(corpus))
    engine, calls = stepper.engine, []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls.append(func.overloadpacket.__name__)
            return func(*args, **kwargs or {})

    stepper.step(1, 0.5)
    before = engine.snapshot()
    engine.accumulate([stepper.stage.batch(range(8), 0)])
    next(iter(engine.trained.values())).grad.fill_(math.inf)
    with Watch():
        assert not math.isfinite(engine.update(0.1, 2, 0.5))
    assert (calls.index("_local_scalar_dense"), "_fused_adamw_" in calls) == (len(calls) - 1, True)
    after = engine.snapshot()
    torch.testing.assert_close((after.weights, after.moments), (before.weights, before.moments), rtol=0, atol=0)
    assert {int(state["step"]) for state in engine.optimizer.state.values()} == {1}


@pytest.mark.parametrize("architecture", ["modernbert", "electra"])
def test_layers_share_whole_graphs_that_later_steps_reuse(corpus, architecture):
    """A graph break would be an error, since `compiled` asks for whole graphs."""
    counter, graphs = CompileCounterWithBackend("eager"), []
    shape = {"architecture": architecture, "layers": 6, "generator_layers": 1, "global_every": 1, "seq_len": 64}
    with compiling_with(counter):
        stepper = stepper_of(small(corpus, **shape, dropout=0.1, compile=True))
        for step in range(1, 7):
            stepper.step(step, step / 10, measure=step % 2 == 0)
            graphs.append(counter.frame_count)
        stepper.evaluate()
    layers = [graph for graph in counter.graphs if "layer_norm" in graph.code]
    assert 4 <= len(layers) <= 9  # of the 15 calls of a layer
    assert len(layers) < graphs[0]  # the others are the vocabulary losses
    assert {*graphs, counter.frame_count} == {graphs[0]}


def test_a_run_may_resume_compiled(corpus, finished_run, tmp_path):
    with stop_after(3):
        pretrain_encoder(small(corpus, out=tmp_path / "run"))
    with compiling_with(counter := CompileCounterWithBackend("eager")):
        pretrain_encoder(small(corpus, out=tmp_path / "run", compile=True))
    assert counter.frame_count
    assert_same_training(tmp_path / "run", finished_run)


def test_compiling_is_chosen_for_long_runs_on_a_gpu_that_can(corpus, monkeypatch, capfd):
    short, long = small(corpus), small(corpus, steps=10**6)
    layout = Layout.plan(short)
    assert not compiles(long, layout)
    monkeypatch.setattr(compiling, "_obstacle_to_compiling", lambda _: None)
    with mock.patch.dict(os.environ, ACCELERATE_DYNAMO_BACKEND="INDUCTOR"):
        assert [compiles(short, layout), compiles(short.replace(compile=False), layout)] == [True, False]
    monkeypatch.setattr(compiling, "local_device", lambda: CUDA)
    runs = [short, long, long.replace(compile=False), short.replace(train_minutes=5), short.replace(train_minutes=60)]
    assert [compiles(run, layout) for run in runs] == [False, True, False, False, True]
    assert not compiles(long, replace(layout, deepspeed={"zero_optimization": {"stage": 3}}))
    monkeypatch.setattr(compiling, "_obstacle_to_compiling", lambda _: "no Triton")
    assert not compiles(long, layout)
    assert "not compiled, and will be slower: no Triton" in capfd.readouterr().err


def test_compiling_that_cannot_work_is_explained(corpus, tmp_path):
    def broken(*_):
        raise OSError("no compiler")

    with pytest.raises(InputError, match="--compile cannot work: ZeRO-3"):
        pretrain_encoder(small(corpus, compile=True, deepspeed="zero3", out=tmp_path / "run"))
    with compiling_with(broken):
        with pytest.raises(InputError, match=r"--compile cannot work: .*no compiler"):
            pretrain_encoder(small(corpus, compile=True, out=tmp_path / "run"))
        assert not (tmp_path / "run").exists()
        with (
            mock.patch.object(compiling, "_obstacle_to_compiling", return_value=None),
            pytest.raises(MulticourseError, match=r"Compiling failed: .*no compiler.*--no-compile"),
        ):
            pretrain_encoder(small(corpus, compile=True, out=tmp_path / "run"))


def test_tf32_is_on_for_a_gpus_step_alone():
    with tensor_float_32(torch.device("cpu")):
        assert not torch.backends.cuda.matmul.allow_tf32
    with tensor_float_32(CUDA):
        assert torch.backends.cuda.matmul.allow_tf32
    assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize(("given", "expected"), [({}, True), ({"overlap_comm": False}, False)])
def test_zero_overlaps_its_communication_on_a_gpu_unless_told_not_to(corpus, given, expected):
    layout = replace(Layout.plan(small(corpus)), deepspeed={"zero_optimization": {"stage": 2, **given}})
    assert zero._completed(layout, small(corpus), Cluster(CUDA))["zero_optimization"]["overlap_comm"] is expected
