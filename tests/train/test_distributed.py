"""Real ranks on the CPU, over gloo."""

import json
import sys

import pytest
import torch
import yaml

from multicourse import MulticourseError, SelfcheckSettings, check_gradients, pretrain_encoder
from multicourse.train.engine import ReplicatedEngine
from tests.support import (
    BIN,
    assert_identical,
    assert_same_training,
    free_port,
    on_two_ranks,
    output_of,
    small,
    small_flags,
    start,
    stop_after,
)

pytestmark = pytest.mark.launch
STAGES = {None: None, "zero1": 1, "zero2": 2, "zero3": 3, "zero3-offload": 3, "sharded": 3}
LATE = {"courses": "rtd,std,itd,re-rtd,re-std,clm,rep", "correction_share": 0.4, "correction_start": 0.3}


@pytest.fixture
def engine_flags(engine, tmp_path):
    """ZeRO-3's preset would leave so small a model whole on each rank, and `sharded` does not."""
    sharded = tmp_path / "sharded.json"
    sharded.write_text(json.dumps({"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}))
    return ["--deepspeed", str(sharded) if engine == "sharded" else engine] if engine else []


@pytest.mark.parametrize(
    ("engine", "options"),
    [
        (None, "--precision fp32 --architecture electra --sharing disentangled --recompute-activations"),
        (None, "--precision bf16"),
        ("zero1", "--precision bf16 --architecture electra"),
        ("zero2", "--precision fp32"),
        ("zero2", "--precision bf16 --architecture mpnet --recompute-activations"),
        ("zero3", "--precision fp32 --architecture electra --sharing disentangled --recompute-activations"),
        ("zero3-offload", "--precision bf16"),
    ],
)
def test_two_ranks_have_one_processs_gradients(engine, engine_flags, options):
    (result,) = on_two_ranks(["selfcheck", *options.split(), *engine_flags])
    assert (result["world_size"], result["zero_stage"]) == (2, STAGES[engine])
    assert result["relative_error"] < (2e-5 if result["precision"] == "fp32" else 0.04)


@pytest.mark.parametrize("engine", [None, "zero1", "zero2", "zero3-offload"])
def test_two_ranks_resume_exactly(engine, engine_flags, corpus, tmp_path):
    options = {"dropout": 0.1, "precision": "bf16", "architecture": "mpnet", "micro_batch_size": 2, "steps": 3}
    whole, parts = (["pretrain", *small_flags(corpus, **options, out=tmp_path / out), *engine_flags] for out in "ab")
    assert [result["steps"] for result in on_two_ranks(whole, (parts, 2), parts)] == [3, 2, 3]
    assert_identical(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize(
    ("engine", "changes"),
    [
        ("sharded", {"schedule": "split", "sharing": "disentangled", **LATE}),
        ("zero2", {"schedule": "mixed", "start_at_word_vectors": True, **LATE}),
        (None, {"schedule": "split", **LATE}),
        ("zero1", {"courses": "mlm"}),
    ],
    ids=str,
)
def test_two_ranks_that_do_not_divide_the_batch_train_as_one_does(engine, engine_flags, changes, corpus, tmp_path):
    """With one row at a time, most courses have none in a micro-batch, and one rank's last is only padding."""
    changes = changes | {"batch_size": 5, "steps": 3}
    on_two_ranks(["pretrain", *small_flags(corpus, **changes, micro_batch_size=1, out=tmp_path / "two"), *engine_flags])
    pretrain_encoder(small(corpus, **changes, out=tmp_path / "one"))
    assert_same_training(tmp_path / "two", tmp_path / "one")


@pytest.mark.parametrize("engine", ["sharded"])
def test_a_run_goes_from_zero3_to_one_process_to_accelerates_zero2(
    engine, engine_flags, corpus, finished_run, tmp_path
):
    run, config = tmp_path / "run", tmp_path / "accelerate.yaml"
    on_two_ranks((["pretrain", *small_flags(corpus, out=run), *engine_flags], 2))
    with stop_after(4) as steps:
        pretrain_encoder(small(corpus, out=run))
    assert steps == [3, 4]

    # As `accelerate config` writes it.
    options = {"zero_stage": 2, "gradient_accumulation_steps": "auto", "offload_optimizer_device": "cpu"}
    machine = {"compute_environment": "LOCAL_MACHINE", "num_machines": 1, "num_processes": 2, "mixed_precision": "no"}
    config.write_text(yaml.safe_dump(machine | {"distributed_type": "DEEPSPEED", "deepspeed_config": options}))
    launcher = [BIN / "accelerate", "launch", "--config_file", config, "--main_process_port", free_port()]
    summary = json.loads(output_of(start([*launcher, "pretrain/run.py", *small_flags(corpus, out=run), "--json"])))
    assert (summary["world_size"], summary["zero_stage"]) == (2, 2)
    assert_same_training(run, finished_run)


def test_two_nodes_on_loopback(corpus, finished_run, tmp_path):
    meeting = ["--nnodes", 2, "--nproc-per-node", 1, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    job = ["pretrain/run.py", *small_flags(corpus, out=tmp_path / "run"), "--json"]
    nodes = [start([BIN / "torchrun", *meeting, "--node-rank", node, *job]) for node in (0, 1)]
    first, second = map(output_of, nodes)
    assert (json.loads(first)["world_size"], second) == (2, "")
    assert_same_training(tmp_path / "run", finished_run)


def test_machines_of_different_speeds_size_the_run_for_the_slower(corpus, tmp_path):
    script = "from multicourse import cli; from multicourse.pretrain import sizes; "
    script += "sizes.seconds_an_operation = lambda *_: 1 / {}; raise SystemExit(cli.main())"
    job = ["pretrain", "--corpus", corpus, "--train-minutes", 1, "--max-minutes", 1e-9, "--out", tmp_path]
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    machines = [
        start([sys.executable, "-c", script.format(speed), *job], env=meeting | {"RANK": str(rank)})
        for rank, speed in enumerate((1e9, 1e13))
    ]
    try:
        errors = "".join(machine.communicate(timeout=300)[1] for machine in machines)
    finally:
        for machine in machines:
            machine.terminate()
    assert not any(machine.returncode for machine in machines), errors
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["batch_size"] == 16  # the faster alone would take 256


def test_selfcheck_fails_on_wrongly_scaled_gradients(monkeypatch):
    monkeypatch.setattr(ReplicatedEngine, "_backward", lambda self, loss: (loss * 1.01).backward())
    with pytest.raises(MulticourseError, match=r"pretraining .* relative error is 1\.0e-02"):
        check_gradients(SelfcheckSettings(precision="fp32"))


def test_selfcheck_fails_on_a_mask_that_is_wrong_only_in_fine_tuning_and_past_the_first_tile(monkeypatch):
    def leaking(model, **options):
        model.register_forward_pre_hook(lambda _, arguments, inputs: (arguments, leaked(inputs)), with_kwargs=True)

    def leaked(inputs):
        return inputs | {"attention_mask": inputs["attention_mask"].index_fill(1, torch.arange(128, 320), 1)}

    monkeypatch.setattr("multicourse.selfcheck.check.speed_up", leaking)
    with pytest.raises(MulticourseError, match="gradients of fine-tuning differ"):
        check_gradients(SelfcheckSettings(precision="fp32"))
