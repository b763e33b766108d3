"""Real ranks on the CPU, over gloo."""

import json

import pytest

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
STAGES = {"ddp": None, "zero1": 1, "zero2": 2, "zero3": 3, "zero3-offload": 3}


@pytest.mark.parametrize("engine", STAGES)
def test_two_ranks_have_one_processs_gradients_and_resume_exactly(engine, corpus, finished_run, tmp_path):
    flags = ["--deepspeed", engine] if STAGES[engine] else []
    checks = [
        ["--precision", "fp32"],
        ["--precision", "bf16"],
        ["--precision", "fp32", "--architecture", "electra", "--sharing", "disentangled", "--recompute-activations"],
        ["--precision", "bf16", "--architecture", "mpnet", "--recompute-activations"],
    ]
    rough = [*small_flags(corpus, dropout=0.1, precision="bf16", architecture="mpnet", micro_batch_size=2), *flags]
    results = on_two_ranks(
        *(["selfcheck", *check, *flags] for check in checks),
        ["pretrain", *small_flags(corpus, micro_batch_size=2, out=tmp_path / "plain"), *flags],
        ["pretrain", *rough, "--out", str(tmp_path / "whole")],
        (["pretrain", *rough, "--out", str(tmp_path / "parts")], 3),
        ["pretrain", *rough, "--out", str(tmp_path / "parts")],
    )
    assert {(result["world_size"], result["zero_stage"]) for result in results} == {(2, STAGES[engine])}
    for result in results[: len(checks)]:
        assert result["relative_error"] < (1e-5 if result["precision"] == "fp32" else 0.04)
    # Nothing is replayed here: the ranks draw the same corruptions and samples by themselves.
    assert_same_training(tmp_path / "plain", finished_run)
    assert results[-2]["steps"] == 3
    assert_identical(tmp_path / "whole", tmp_path / "parts")


def test_the_cheaper_schedules_and_the_baseline_train_alike_on_two_ranks(corpus, tmp_path):
    """With one row at a time, most courses have none in a micro-batch."""
    sharded = tmp_path / "sharded.json"
    sharded.write_text(json.dumps({"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}))
    late = {"courses": "rtd,std,itd,re-rtd,re-std,clm,rep", "correction_share": 0.4, "correction_start": 0.3}
    cases = [
        ({"schedule": "split", "sharing": "disentangled", **late}, {"deepspeed": sharded}),
        ({"schedule": "mixed", "start_at_word_vectors": True, **late}, {"deepspeed": "zero2"}),
        ({"schedule": "split", **late}, {}),
        ({"courses": "mlm"}, {"deepspeed": sharded}),
    ]
    jobs = []
    for number, (changes, engine) in enumerate(cases):
        flags = small_flags(corpus, **changes, **engine, micro_batch_size=1, out=tmp_path / f"ranks-{number}")
        jobs += [(["pretrain", *flags], 3), ["pretrain", *flags]]
    on_two_ranks(*jobs)
    for number, (changes, _) in enumerate(cases):
        pretrain_encoder(small(corpus, **changes, out=tmp_path / f"alone-{number}"))
        assert_same_training(tmp_path / f"ranks-{number}", tmp_path / f"alone-{number}")


def test_a_run_goes_from_zero3_to_one_process_to_zero2(corpus, finished_run, tmp_path):
    run = tmp_path / "run"
    sharded = tmp_path / "sharded.json"
    sharded.write_text(json.dumps({"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}))
    on_two_ranks((["pretrain", *small_flags(corpus, deepspeed=sharded, out=run)], 2))
    with stop_after(4) as steps:
        pretrain_encoder(small(corpus, out=run))
    assert steps == [3, 4]
    launcher = [BIN / "accelerate", "launch", "--use_deepspeed", "--zero_stage", 2, "--num_processes", 2]
    command = [
        *launcher,
        "--main_process_port",
        free_port(),
        "pretrain/run.py",
        *small_flags(corpus, out=run),
        "--json",
    ]
    summary = json.loads(output_of(start(command)))
    assert (summary["world_size"], summary["zero_stage"]) == (2, 2)
    assert_same_training(run, finished_run)


def test_two_nodes_on_loopback(corpus, finished_run, tmp_path):
    meeting = ["--nnodes", 2, "--nproc-per-node", 1, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    job = ["pretrain/run.py", *small_flags(corpus, deepspeed="zero2", out=tmp_path / "run"), "--json"]
    nodes = [start([BIN / "torchrun", *meeting, "--node-rank", node, *job]) for node in (0, 1)]
    first, second = map(output_of, nodes)
    assert (json.loads(first)["world_size"], second) == (2, "")
    assert_same_training(tmp_path / "run", finished_run)


def test_selfcheck_fails_on_wrongly_scaled_gradients(monkeypatch):
    monkeypatch.setattr(ReplicatedEngine, "_backward", lambda self, loss: (loss * 1.01).backward())
    with pytest.raises(MulticourseError, match=r"relative error is 1\.0e-02"):
        check_gradients(SelfcheckSettings(precision="fp32"))
