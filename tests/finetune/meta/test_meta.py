"""`meta` and `fewshot`, as their users run them."""

import json
import random
from collections import Counter
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from scipy import stats
from transformers import AutoModel

from multicourse import (
    EvaluateSettings,
    FewshotSettings,
    InputError,
    MetaSettings,
    MultitaskSettings,
    PredictSettings,
    evaluate_model,
    finetune_model,
    learn_fewshot,
    predict_file,
    train_meta,
    train_multitask,
)
from multicourse.cli import main
from multicourse.finetune.data.settings import ReadingSettings
from multicourse.finetune.meta.episodes import Classes, draw_episode, mean_and_interval
from multicourse.finetune.meta.job import TasksJob
from multicourse.finetune.task.leakage import TrainedOn
from tests.finetune.toys import DATA, flags, intents, json_lines, quick, reviews, toy_tokenizer, write_rows, write_tasks
from tests.support import assert_identical, logged, stop_after

SHAPE = {"ways": 3, "shots": 2, "queries": 3, "precision": "fp32"}


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("intents") / "intents.csv", intents(240))


@pytest.fixture(scope="module")
def meta_trained(tmp_path_factory, encoder, labelled):
    @cache
    def run(algorithm):
        options = {"steps": 24, "tasks_per_step": 2, "lr": 1e-2, "episodes": 6, "eval_every": 24, "dropout": 0}
        options |= {"inner_steps": 2, "learned_rates": True} if algorithm in ("maml", "anil") else {}
        out = tmp_path_factory.mktemp(algorithm)
        return train_meta(MetaSettings(model=encoder, data=labelled, algorithm=algorithm, **SHAPE, **options, out=out))

    return run


def scored(model, data, **changes):
    return learn_fewshot(FewshotSettings(**SHAPE | {"model": model, "data": data, "episodes": 12} | changes))


@given(
    st.lists(st.integers(3, 9), min_size=3, max_size=8), st.integers(2, 3), st.integers(1, 2), st.integers(0, 2**64 - 1)
)
def test_an_episode_never_tests_on_what_it_shows(sizes, ways, shots, key):
    support, query = draw_episode(sizes, ways, shots, 4, key)
    examples = [*support, *query]
    assert len({(own, row) for own, row, _ in examples}) == len(examples)
    assert all(row < sizes[own] for own, row, _ in examples)
    assert len({(own, way) for own, _, way in examples}) == len({own for own, *_ in examples}) == ways
    assert Counter(way for *_, way in support) == dict.fromkeys(range(ways), shots)
    assert Counter(own for own, *_ in query) == {own: min(4, sizes[own] - shots) for own, *_ in support}


def test_classes_do_not_depend_on_the_files_order_layout_or_repeats(labelled, tmp_path):
    rows = intents(240)
    shuffled = write_rows(tmp_path / "shuffled.jsonl", random.Random(0).sample(rows + rows[:9], 249))
    splits = {"train": rows[:100], "oos_test": [{"text": "why", "label": "oos"}], "test": rows[100:]}
    (tmp_path / "clinc.json").write_text(
        json.dumps({name: [list(row.values()) for row in own] for name, own in splits.items()}, indent=1)
    )
    found = [Classes.read([str(path)], ReadingSettings()) for path in (labelled, shuffled, tmp_path / "clinc.json")]
    assert len({classes.fingerprint for classes in found}) == 1
    assert len(found[0].members) == 12


def test_the_interval_is_students():
    accuracies = [0.2, 0.9, 0.6, 0.75]
    low, high = stats.ttest_1samp(accuracies, 0).confidence_interval(0.95)
    assert mean_and_interval(accuracies) == pytest.approx({"accuracy": (low + high) / 2, "ci95": (high - low) / 2})


@pytest.mark.parametrize("algorithm", ["maml", "anil", "multiclass", "multitask"])
def test_training_on_episodes_helps_with_its_own_classes_and_keeps_the_others_apart(
    meta_trained, encoder, labelled, tmp_path, algorithm
):
    summary = meta_trained(algorithm)
    train, dev, test = map(set, summary["classes"].values())
    assert (len(train), len(dev), len(test), len(train | dev | test)) == (6, 3, 3, 12)
    assert (
        scored(summary["out"], labelled)["classes"]
        == scored(encoder, labelled, unseen_by=summary["out"])["classes"]
        == 3
    )
    assert scored(encoder, labelled)["classes"] == 12

    # Its classes under new names, which it cannot know.
    rows = [row | {"label": row["label"] + "!?x"} for row in intents(240, seed=1) if row["label"] in train]
    before, after = (
        scored(model, write_rows(tmp_path / "own.csv", rows), method="nil")["accuracy"]
        for model in (encoder, summary["out"])
    )
    assert after > before + 0.1


@pytest.mark.parametrize("algorithm", ["maml", "anil"])
def test_fewshot_adapts_as_the_run_learned_to(meta_trained, labelled, tmp_path, monkeypatch, algorithm):
    summary = meta_trained(algorithm)
    rates = load_file(f"{summary['out']}/model/heads.safetensors")["episodes/rates/heads.0.classifier.weight"]
    assert rates.shape == (2,)
    assert not torch.allclose(rates, torch.full((2,), 0.006), rtol=1e-3)
    # On the very episodes of the run's own evaluation.
    rows = [row for row in intents(240) if row["label"] in summary["classes"]["dev"]]
    monkeypatch.setattr("multicourse.finetune.meta.fewshot.read_trained_on", lambda _: TrainedOn())
    monkeypatch.setattr("multicourse.finetune.meta.fewshot.SERIES", "dev")
    found = scored(summary["out"], write_rows(tmp_path / "dev.csv", rows), method=algorithm, episodes=6)
    assert (found["accuracy"], found["ci95"]) == pytest.approx((summary["accuracy"], summary["ci95"]))


def test_nil_weights_the_labels_by_cosine(encoder, tmp_path):
    shown, asked = reviews(7), reviews(9, seed=1)
    learn_fewshot(
        FewshotSettings(
            model=encoder,
            method="nil",
            train=write_rows(tmp_path / "few.csv", shown),
            precision="fp32",
            out=tmp_path / "run",
        )
    )
    options = {"input": write_rows(tmp_path / "new.csv", asked), "out": tmp_path / "out.jsonl", "precision": "fp32"}
    predict_file(PredictSettings(model=tmp_path / "run", **options))

    body = AutoModel.from_pretrained(tmp_path / "run/model")
    means = {
        row["text"]: body(**toy_tokenizer()(row["text"], return_tensors="pt"))[0][0].mean(0) for row in shown + asked
    }
    for row, found in zip(asked, json_lines(tmp_path / "out.jsonl"), strict=True):
        cosines = {
            label: np.mean(
                [
                    torch.cosine_similarity(means[row["text"]], means[own["text"]], 0).item()
                    for own in shown
                    if own["label"] == label
                ]
            )
            for label in ("good", "bad", "fair")
        }
        assert found["prediction"] == max(cosines, key=cosines.get)
        assert found["confidence"] == pytest.approx(
            (10 * torch.tensor([*cosines.values()])).softmax(0).max().item(), abs=1e-4
        )


@pytest.mark.parametrize("method", ["anil", "maml"])
def test_a_classifier_fits_uneven_classes_and_can_be_fine_tuned(encoder, tmp_path, capsys, method):
    rows = [row for at, row in enumerate(reviews(24)) if row["label"] == "good" or (row["label"] == "bad" and at < 9)]
    few = write_rows(tmp_path / "few.csv", rows)
    assert main(["fewshot", *flags(model=encoder, train=few, method=method, out=tmp_path / "run")]) == 0
    assert "2 classes, from 11 examples" in capsys.readouterr().out
    with pytest.raises(InputError, match="--dev"):
        finetune_model(quick(tmp_path / "run", train=few, out=tmp_path / "tuned"))
    like = write_rows(tmp_path / "like.csv", [row | {"text": f"{row['text']} ."} for row in rows])
    assert evaluate_model(EvaluateSettings(model=tmp_path / "run", data=like))["metrics"]["accuracy"] > 0.8
    tuned = finetune_model(quick(tmp_path / "run", train=few, dev=like, steps=1, lr=1e-9, out=tmp_path / "tuned"))
    assert tuned["metrics"]["accuracy"] > 0.8


@pytest.mark.parametrize("algorithm", ["fomaml", "reptile"])
def test_data_sets_are_learned_and_the_encoder_is_fine_tuned(encoder, tmp_path, algorithm):
    files = write_tasks(tmp_path, 100, classification=None, tagging=None)
    options = {
        "steps": 50,
        "tasks_per_step": 2,
        "inner_lr": 0.1,
        "eval_every": 50,
        "inner_steps": 2,
        "batch_size": 8,
        "lr": 1e-2,
        "dropout": 0,
    }
    summary = train_meta(MetaSettings(model=encoder, tasks=files, algorithm=algorithm, **options, out=tmp_path / "run"))
    assert min(task["metrics"][task["metric"]] for task in summary["tasks"].values()) > 0.8
    tuned, plain = (
        finetune_model(quick(model, train=files[0], steps=6, out=tmp_path / name))["metrics"]["accuracy"]
        for name, model in (("tuned", tmp_path / "run"), ("plain", encoder))
    )
    assert tuned > plain + 0.2


def test_a_stabilised_run_on_every_kind_resumes_exactly_and_ends_on_its_target(encoder, tmp_path):
    options = {"model": encoder, "tasks": write_tasks(tmp_path, 9, **dict.fromkeys(DATA)), "sampling": "mixed"}
    options |= {"target": "qa", "target_share": 0.4, "steps": 5, "tasks_per_step": 3, "inner_steps": 2, "log_every": 1}
    whole, parts = (MetaSettings.load("stabilised", **options, out=tmp_path / name) for name in ("whole", "parts"))
    train_meta(whole)
    with stop_after(2):
        train_meta(parts)
    train_meta(parts)
    assert_identical(tmp_path / "whole", tmp_path / "parts")
    tasks = [{key for key in line if key.startswith("loss/")} - {"loss/task"} for line in logged(tmp_path / "whole")]
    assert tasks[3:] == [{"loss/qa"}] * 2
    assert len(set().union(*tasks[:3])) > 2


@pytest.mark.parametrize("rows", [5, 30, 200])
def test_a_query_shares_no_example_with_its_support(encoder, tmp_path, rows):
    stage = (
        TasksJob(MetaSettings(model=encoder, tasks=write_tasks(tmp_path, rows, regression=None), batch_size=8))
        .training(resumed=False)
        .stage
    )
    for trial in (stage.batch(range(draw, draw + 1), 0) for draw in range(12)):
        shown = {id(feature) for batch in trial.support for (feature,) in batch}
        assert len(trial.support) == 5
        assert trial.query
        assert shown.isdisjoint(id(feature) for (feature,) in trial.query)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"deepspeed": "zero3"}, "needs them whole"),
        ({"recompute_activations": True}, "starting weights"),
        ({"precision": "fp16"}, "not scaled"),
        ({"algorithm": "reptile", "learned_rates": True}, "Reptile has none"),
        ({"first_order_share": 0.3}, "first order throughout"),
        ({"algorithm": "anil", "freeze": "1"}, "only the head"),
        ({"algorithm": "multiclass", "inner_steps": 3}, "needs an inner loop"),
        ({"freeze": "1-2"}, "layers 1 to 1"),
        ({"freeze": "top"}, "a layer's number"),
        ({"sampling": "uniform"}, "is for --tasks"),
        ({"tasks": "rte"}, "is for episodes"),
        ({"ways": 5}, "--test-classes 0"),
        ({"shots": 20}, "has 0 with enough examples"),
        ({"data": "."}, "is a folder"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(encoder, labelled, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        train_meta(MetaSettings(**SHAPE | {"model": encoder, "data": labelled, "out": tmp_path / "run"} | changes))
    assert not (tmp_path / "run").exists()


def test_fewshot_refuses_classes_that_the_model_has_seen(meta_trained, labelled):
    with pytest.raises(InputError, match="has seen the other 9"):
        scored(meta_trained("anil")["out"], labelled, ways=4)


def test_seen_classes_outlive_later_stages_and_a_heads_classes_count_as_seen(meta_trained, labelled, tmp_path):
    other = write_rows(tmp_path / "reviews.csv", reviews(12))
    learn_fewshot(FewshotSettings(model=meta_trained("anil")["out"], train=other, out=tmp_path / "few"))
    assert scored(tmp_path / "few", labelled)["classes"] == 3
    test = meta_trained("anil")["classes"]["test"]
    rest = write_rows(tmp_path / "rest.csv", [row for row in intents(240) if row["label"] in test])
    train_multitask(MultitaskSettings(model=tmp_path / "few", tasks=rest, steps=1, out=tmp_path / "mixed"))
    with pytest.raises(InputError, match="has seen the other 12"):
        scored(tmp_path / "mixed", labelled)


@pytest.mark.parametrize("ids", [["7", "7#copy1", "7#copy2"], ["7#copy1", "7#copy2"]])
def test_an_examples_copies_count_once_in_episodes(tmp_path, ids):
    rows = [{"id": own, "text": f"text {own}", "label": "a"} for own in [*reversed(ids), "8"]]
    file = [str(write_rows(tmp_path / "rows.csv", rows))]
    assert [own.id for own in Classes.read(file, ReadingSettings()).members["a"]] == [ids[0], "8"]
    assert len(Classes.read(file, ReadingSettings(), keep_copies=True).members["a"]) == len(rows)


def test_a_classifier_refuses_a_quantity_and_the_options_of_episodes(encoder, tmp_path):
    rows = write_rows(tmp_path / "prices.csv", DATA["regression"](9))
    with pytest.raises(InputError, match="look like a quantity"):
        learn_fewshot(FewshotSettings(model=encoder, train=rows, label_field="price", out=tmp_path / "run"))
    with pytest.raises(InputError, match="--shots is for episodes"):
        FewshotSettings(model=encoder, train=rows, shots=2)


def test_a_classifier_is_the_model_with_which_finetune_starts(encoder, tmp_path):
    train, dev = write_rows(tmp_path / "a.csv", intents(120)), write_rows(tmp_path / "b.csv", intents(48, 1))
    learn_fewshot(FewshotSettings(model=encoder, train=train, out=tmp_path / "few"))
    start = finetune_model(quick(encoder, train=train, dev=dev, steps=1, lr=1e-12, out=tmp_path / "tuned"))["trained"]
    found = evaluate_model(EvaluateSettings(model=tmp_path / "few", data=dev, precision="fp32"))
    assert found["metrics"] == pytest.approx(start["metrics"])
