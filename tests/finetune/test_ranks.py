"""Real ranks on the CPU, over gloo."""

import json

import pytest
import torch
from safetensors.torch import load_file

from multicourse import EvaluateSettings, evaluate_model, finetune_model
from multicourse.cli import main
from tests.finetune.toys import DATA, QUICK, flags, intents, json_lines, pairs, quick, write_rows, write_tasks
from tests.support import assert_same_training, on_two_ranks

pytestmark = pytest.mark.launch


@pytest.mark.parametrize(
    ("kind", "stage"), [("classification", None), ("regression", 1), ("ranking", 2), ("tagging", 3), ("qa", 3)]
)
def test_two_ranks_train_as_one_does(encoder, tmp_path, kind, stage):
    # Three examples leave one rank with none in a step, and one leaves it with none in an evaluation.
    train = write_rows(tmp_path / "train.jsonl", DATA[kind](3 if kind == "tagging" else 13))
    dev = write_rows(tmp_path / "dev.jsonl", DATA[kind](1 if kind == "tagging" else 11, seed=1))
    options = QUICK | {"train": train, "dev": dev, "kind": kind, "steps": 4, "lr": 1e-3, "log_every": 1}
    options["batch_size"] = 7  # which two ranks do not divide
    one = finetune_model(quick(encoder, **options, out=tmp_path / "one"))
    engine = flags(deepspeed=f"zero{stage}") if stage else []
    command = ["finetune", *flags(**options, model=encoder, out=tmp_path / "two"), *engine]
    stopped, two = on_two_ranks((command, 3), command)

    assert (stopped["finished"], two["finished"], two["zero_stage"]) == (False, True, stage)
    assert (two["world_size"], two["examples"]) == (2, one["examples"])
    assert two["metrics"] == pytest.approx(one["metrics"], rel=1e-3, abs=1e-3)
    assert_same_training(tmp_path / "two", tmp_path / "one")
    saved = (load_file(tmp_path / name / "model/model.safetensors") for name in ("two", "one"))
    torch.testing.assert_close(*saved, rtol=1e-2, atol=1e-3)


def test_two_ranks_take_every_part_of_the_recipe_as_one_does(encoder, tmp_path):
    train, texts = (write_rows(tmp_path / f"{seed}.csv", DATA["classification"](45, seed)) for seed in (0, 2))
    options = QUICK | {"train": train, "unlabelled": texts, "epochs": 3, "lr": 3e-3}
    one = finetune_model(quick(encoder, **options, out=tmp_path / "one"))
    (two,) = on_two_ranks(["finetune", *flags(**options, model=encoder, deepspeed="zero3", out=tmp_path / "two")])
    assert list(two["further"]) == list(one["further"]) == ["unlabelled", "all-rows", "all-rows-unlabelled"]
    saved = (load_file(tmp_path / name / "model/model.safetensors") for name in ("two", "one"))
    torch.testing.assert_close(*saved, rtol=1e-2, atol=1e-1)  # the export multiplies the head by 256


def test_two_ranks_run_one_seed_after_another_under_zero(encoder, tmp_path):
    train, dev = (write_rows(tmp_path / f"{seed}.jsonl", DATA["qa"](12, seed)) for seed in (0, 1))
    options = QUICK | {"train": train, "dev": dev, "steps": 2, "precision": "bf16", "deepspeed": "zero2"}
    (swept,) = on_two_ranks(["finetune", *flags(**options, model=encoder, seeds=2, out=tmp_path / "sweep")])
    assert swept["seeds"] == [0, 1]


def test_two_ranks_evaluate_and_predict_exactly_as_one_does(trained, tmp_path):
    cases = [
        {"model": trained(kind).run, "data": trained(kind).dev, "precision": "fp32", "batch_size": 4} | part
        for kind in ("regression", "qa")
        for part in ({}, {"sample": 1})
    ]
    run = trained("classification")
    predicting = [
        "predict",
        *flags(model=run.run, input=run.dev, precision="fp32", batch_size=4, out=tmp_path / "out.jsonl"),
    ]
    *results, _ = on_two_ranks(*(["evaluate", *flags(**case)] for case in cases), predicting)
    for case, result in zip(cases, results, strict=True):
        assert result == evaluate_model(EvaluateSettings(**case)) | {"world_size": 2}
    found, expected = (json_lines(path) for path in (tmp_path / "out.jsonl", run.run / "predictions/dev.jsonl"))
    assert found == [pytest.approx(row, abs=1e-5) for row in expected]


def as_on_one_rank(tmp_path, capsys, command, deepspeed=None):
    """Runs a command alone, and on two ranks, where it is stopped and resumed."""
    command = [*command, *flags(precision="fp32", dropout=0, lr=1e-3, log_every=1)]
    assert main([*command, "--out", str(tmp_path / "one"), "--json"]) == 0
    one = json.loads(capsys.readouterr().out)
    job = [*command, *flags(out=tmp_path / "two"), *(flags(deepspeed=deepspeed) if deepspeed else [])]
    _, two = on_two_ranks((job, 2), job)
    assert (two["world_size"], two["zero_stage"] is None) == (2, deepspeed is None)
    assert two["eval"] == pytest.approx(one["eval"], rel=1e-3, abs=1e-3)
    assert_same_training(tmp_path / "two", tmp_path / "one")


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_multitask_on_two_ranks_equals_one(encoder, tmp_path, capsys, stage):
    files = write_tasks(tmp_path, 13, **dict.fromkeys(DATA), nli=pairs)
    sharded = tmp_path / "sharded.json"
    sharded.write_text(json.dumps({"zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0}}))
    # So many candidates make micro-batches of one query, which the other tasks join.
    options = flags(model=encoder, pair_head="san", optimizer="adamax", steps=10, batch_size=7, candidates=200)
    command = ["multitask", *options, "--tasks", *map(str, files), "--eval-every", "10"]
    as_on_one_rank(tmp_path, capsys, command, sharded if stage else None)


@pytest.mark.parametrize("deepspeed", [None, "zero2"])
def test_meta_on_two_ranks_equals_one(encoder, tmp_path, capsys, deepspeed):
    files = write_tasks(tmp_path, 9, ranking=None, tagging=None, nli=pairs)
    options = flags(config="stabilised", model=encoder, steps=4, tasks_per_step=3, inner_steps=2, inner_lr=0.1)
    as_on_one_rank(tmp_path, capsys, ["meta", *options, "--tasks", *map(str, files), "--eval-every", "4"], deepspeed)


def test_episodes_on_two_ranks_equal_one(encoder, tmp_path, capsys):
    shape = flags(model=encoder, data=write_rows(tmp_path / "intents.csv", intents(96)), ways=3, shots=2, episodes=3)
    as_on_one_rank(tmp_path, capsys, ["meta", *shape, *flags(algorithm="anil", steps=3, tasks_per_step=4)])
    scoring = ["fewshot", *shape, "--method", "maml", "--precision", "fp32"]
    assert main([*scoring, "--json"]) == 0
    one, (two,) = json.loads(capsys.readouterr().out), on_two_ranks(scoring)
    assert (two["accuracy"], two["ci95"]) == (one["accuracy"], one["ci95"])
