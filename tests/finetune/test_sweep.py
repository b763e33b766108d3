import json

import pytest

from multicourse import InputError, finetune_model
from tests.finetune.toys import quick, reviews, write_rows
from tests.support import stop_after


@pytest.fixture
def sweep(encoder, tmp_path):
    rows = write_rows(tmp_path / "rows.csv", reviews(30))

    def run(**options):
        with stop_after(None) as steps:
            summary = finetune_model(quick(encoder, **{"train": rows, "steps": 1, "out": tmp_path / "run"} | options))
        return summary, len(steps)

    return run


def test_seeds_and_then_learning_rates_are_added_without_repeating_a_run(sweep, tmp_path):
    assert [sweep(**options)[1] for options in ({"seeds": 2}, {"seeds": 3}, {"seeds": 3})] == [2, 1, 0]
    extended, steps = sweep(seeds=3, lr=[0.01, 0.001])
    assert steps == 3
    at_once, _ = sweep(seeds=3, lr=[0.01, 0.001], out=tmp_path / "at-once")
    assert [point["metrics"] for point in extended["grid"]] == [point["metrics"] for point in at_once["grid"]]
    records = tmp_path.glob("run/*seed-*/model/task.json")
    assert [json.loads(record.read_text())["parent"]["head_seed"] for record in records] == [0] * 6


@pytest.mark.parametrize(
    ("first", "then", "message"),
    [
        ({"seeds": [0, 1]}, {"seeds": [1, 2]}, "seed 0, which this command leaves out"),
        ({"seeds": 2}, {"seeds": 2, "lr": 0.5}, "--lr 0.01"),
        ({"seeds": 2}, {"seeds": 3, "warmup": 0.5}, "--warmup"),
        ({"seeds": 2}, {"seeds": 2, "lr": []}, "--lr 0.01"),
        ({"seeds": 2}, {}, "several runs"),
        ({}, {"seeds": 2}, "a single run"),
    ],
)
def test_finished_runs_are_never_dropped_or_mixed_with_others(sweep, first, then, message):
    before, _ = sweep(**first)
    with pytest.raises(InputError, match=message):
        sweep(**then)
    assert sweep(**first) == (before, 0)


def test_a_suite_takes_more_tasks_and_seeds(sweep, glue):
    suite = {"train": [], "data": glue}
    asked = [("cola,rte", 2), ("cola,rte,sst2", 2), ("cola,rte,sst2", 3), ("cola,rte,sst2", 3)]
    runs = [sweep(**suite, task=tasks, seeds=seeds) for tasks, seeds in asked]
    assert [steps for _, steps in runs] == [4, 2, 3, 0]
    assert [task["seeds"] for task in runs[-1][0]["tasks"].values()] == [[0, 1, 2]] * 3
