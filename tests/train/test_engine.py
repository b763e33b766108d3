"""Each engine in this one process, against gradients from autograd alone."""

import gc
import json
import math
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from multicourse import InputError
from multicourse.train.cluster import TIMEOUT, Cluster, join_cluster
from multicourse.train.layout import Layout
from tests.train.toy import Regression, plain_gradients, toy_stepper

ZERO = ["zero1", "zero2", "zero3"]


@pytest.fixture
def cluster():
    with join_cluster(even_alone=True) as joined:
        yield joined


def gradients_of(stepper, **options):
    batches = stepper.stage.batches(stepper.layout.positions(1, 0), 0)
    stepper.engine.accumulate(batches, **options)
    return stepper.engine.gradients()


@pytest.mark.parametrize("deepspeed", [None, *ZERO])
def test_uneven_micro_batches_and_padding_give_the_whole_batchs_gradient(cluster, deepspeed):
    stepper = toy_stepper(cluster, deepspeed=deepspeed, batch_size=11, micro_batch_size=4)
    found = gradients_of(stepper, padding=[stepper.stage.batch(range(50, 51), 0)])
    torch.testing.assert_close(found, plain_gradients(11))


@pytest.mark.parametrize("deepspeed", [None, *ZERO, "offloaded"])
def test_many_micro_batches_in_bf16_are_summed_without_drift(cluster, deepspeed, tmp_path):
    """All have the same row, so the sum is known. In bf16 it would stall, at 256 times one term or sooner."""
    if deepspeed == "offloaded":
        deepspeed = tmp_path / "offloaded.json"
        deepspeed.write_text(json.dumps({"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}))
    stepper = toy_stepper(cluster, deepspeed=deepspeed, precision="bf16", batch_size=300, micro_batch_size=1)
    stepper.engine.accumulate([stepper.stage.batch(range(1), 0)] * 300)
    found = stepper.engine.gradients()
    assert max((found[name] - true).norm() / true.norm() for name, true in plain_gradients(1).items()) < 0.02


@pytest.mark.parametrize("deepspeed", ["zero1", "zero2"])
def test_weights_start_at_the_aligned_addresses_that_compiled_kernels_assume(cluster, deepspeed):
    stepper = toy_stepper(cluster, deepspeed=deepspeed, precision="bf16")
    stepper.step(1, 0.5)
    assert {weight.data_ptr() % 16 for weight in stepper.stage.model.parameters()} == {0}


@pytest.mark.parametrize("deepspeed", [None, *ZERO])
def test_a_closed_engine_frees_its_optimiser(cluster, deepspeed):
    stepper = toy_stepper(cluster, deepspeed=deepspeed)
    stepper.step(1, 0.5)
    optimizer = weakref.ref(stepper.engine.optimizer)
    stepper.engine.close()
    del stepper
    gc.collect()
    assert optimizer() is None


@pytest.mark.parametrize("deepspeed", [None, *ZERO])
def test_a_step_that_is_not_finite_changes_nothing(cluster, deepspeed):
    stepper = toy_stepper(cluster, deepspeed=deepspeed, precision="bf16")
    stepper.step(1, 0.5)
    before, batch = stepper.engine.snapshot(), stepper.stage.batch(range(4), 0)
    batch.targets[0] = math.inf
    stepper.engine.accumulate([batch])
    assert not stepper.engine.update(0.1, 2, 0.5).isfinite()
    after = stepper.engine.snapshot()
    torch.testing.assert_close((after.weights, after.moments), (before.weights, before.moments), rtol=0, atol=0)
    assert after.notes["updates"] == 1


@pytest.mark.parametrize("deepspeed", ZERO)
def test_ranks_sum_their_gradients_in_fp32(cluster, deepspeed):
    engine = toy_stepper(cluster, deepspeed=deepspeed, precision="bf16").engine
    assert engine._zero.communication_data_type == torch.float32


def test_the_internals_of_deepspeed_that_we_override_exist():
    from deepspeed import DeepSpeedEngine
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler

    assert callable(DeepSpeedEngine._do_optimizer_sanity_check)
    assert {"cur_scale", "cur_iter", "last_overflow_iter"} <= set(DynamicLossScaler.update_scale.__code__.co_names)


@pytest.mark.parametrize("version", ["0.20.2", "0.21.0"])
def test_a_release_of_deepspeed_that_is_not_tested_is_refused(monkeypatch, version):
    monkeypatch.setattr("multicourse.train.layout.metadata.version", lambda _: version)
    with pytest.raises(InputError, match="tested release of DeepSpeed"):
        Layout.of_batch(1, deepspeed="zero2")


def test_deepspeed_waits_for_a_slow_rank_as_long_as_we_do(cluster):
    group = toy_stepper(cluster, deepspeed="zero2").engine._deepspeed.data_parallel_group
    assert group._get_backend(torch.device("cpu")).options._timeout == TIMEOUT


@pytest.mark.parametrize("measure", [False, True])
def test_a_step_waits_for_its_device_once(measure):
    """The meta device has no values, so any other read would fail. The one copy to the host gets ones."""
    copies = []

    class Host(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._to_copy.default and args[0].is_meta and str(kwargs.get("device")) == "cpu":
                copies.append(args[0].shape)
                return torch.ones(args[0].shape, dtype=args[0].dtype)
            return func(*args, **kwargs or {})

    stepper = toy_stepper(Cluster(torch.device("meta")), Regression(), micro_batch_size=4)
    stepper.engine.optimizer.step = lambda: None  # fused AdamW has no meta kernel
    with Host():
        result = stepper.step(1, 0.5, measure=measure, poll=lambda: {"stop": False})
    assert (len(copies), result.polled, bool(result.metrics)) == (1, {"stop": 1}, measure)
