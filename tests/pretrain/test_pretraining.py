import json
import math
import shutil
from statistics import fmean

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModel, AutoModelForMaskedLM, AutoTokenizer

from multicourse import MulticourseError, PretrainSettings, pretrain_encoder
from multicourse.cli import main
from multicourse.pretrain.stage import Pretraining
from tests.support import (
    assert_identical,
    assert_same_training,
    last_state,
    logged,
    small,
    small_flags,
    stage_of,
    stepper_of,
)

LOSSES = ["mlm", "slm", "rtd", "std", "itd", "re-mlm", "re-slm", "re-rtd", "re-std"]


def test_it_learns_all_three_courses(corpus, tmp_path):
    settings = small(corpus, width=32, steps=700, lr=6e-3, log_every=50, eval_sequences=40, start_at_priors=True)
    summary = pretrain_encoder(settings.replace(sharing="disentangled", out=tmp_path / "run"))
    assert min(summary["eval"][f"{course}/auc"] for course in ("rtd", "std", "itd")) > 0.65
    assert summary["eval"]["loss/mlm"] < summary["unigram_entropy"] - 1
    assert summary["alarms"] == []


def test_the_logs_hold_every_figure(finished_run):
    lines = logged(finished_run)
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    expected = {"loss", "mlm/accuracy", "slm/accuracy", *(f"loss/{name}" for name in LOSSES)}
    expected |= {
        f"{c}/{score}"
        for c in ("rtd", "std", "itd")
        for score in ("positive_rate", "precision", "recall", "auc", "logit_std")
    }
    expected |= {f"{course}/pos{cell}" for course in ("rtd", "std") for cell in (1, 2, 3, 4)}
    last = lines[-1]
    assert last.keys() == expected | {f"eval/{name}" for name in expected} | {"step", "grad_norm", "lr", "tokens"}
    assert last["loss"] == pytest.approx(sum(last[f"loss/{name}"] * (50 if "td" in name else 1) for name in LOSSES))
    assert sum(last[f"rtd/pos{cell}"] for cell in (1, 2, 3, 4)) == pytest.approx(1)

    board = EventAccumulator(str(finished_run / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("loss/itd")] == pytest.approx([line["loss/itd"] for line in lines])
    assert json.loads((finished_run / "summary.json").read_text())["eval"]["rtd/auc"] == last["eval/rtd/auc"]


def test_the_rate_rises_and_falls_linearly(corpus, tmp_path):
    pretrain_encoder(small(corpus, steps=5, warmup=0.4, lr=0.012, out=tmp_path / "run"))
    assert [line["lr"] for line in logged(tmp_path / "run")] == pytest.approx([0.003, 0.009, 0.01, 0.006, 0.002])


@pytest.mark.parametrize("architecture", ["modernbert", "electra", "mpnet"])
@pytest.mark.parametrize("sharing", ["tied", "disentangled"])
def test_stock_transformers_loads_the_trained_weights(corpus, tmp_path, architecture, sharing):
    run = tmp_path / "run"
    pretrain_encoder(small(corpus, architecture=architecture, sharing=sharing, steps=2, out=run))
    encoder, report = AutoModel.from_pretrained(run / "encoder", output_loading_info=True)
    assert not any(report.values())
    generator, report = AutoModelForMaskedLM.from_pretrained(run / "generator", output_loading_info=True)
    assert not any(report.values())
    inputs = AutoTokenizer.from_pretrained(run / "encoder")(
        ["the chef", "a sailor cooked"], padding=True, return_tensors="pt"
    )
    assert encoder(**inputs).last_hidden_state.isfinite().all()

    words = generator.get_input_embeddings().weight
    deltas = [
        value for name, value in last_state(run).items() if name.endswith("delta.weight") and len(value) == len(words)
    ]
    assert [bool(delta.any()) for delta in deltas] == [True] * (sharing == "disentangled")
    torch.testing.assert_close(encoder.get_input_embeddings().weight, words + sum(deltas))


def test_the_micro_batch_size_does_not_change_the_result(corpus, finished_run, tmp_path):
    pretrain_encoder(small(corpus, micro_batch_size=2, out=tmp_path / "run"))
    assert_same_training(tmp_path / "run", finished_run)


def test_recomputing_activations_repeats_the_same_dropout(corpus, tmp_path):
    for name, recompute in (("kept", False), ("recomputed", True)):
        pretrain_encoder(small(corpus, dropout=0.2, steps=2, recompute_activations=recompute, out=tmp_path / name))
    assert_identical(tmp_path / "kept", tmp_path / "recomputed")


def test_the_held_out_evaluation_is_fixed(corpus):
    stepper = stepper_of(small(corpus, dropout=0.3))
    first = stepper.evaluate()
    stepper.step(1, progress=0)  # at rate 0
    assert stepper.evaluate() == first


@pytest.mark.parametrize(("steps", "rows"), [(1, 32), (5, 40)])
def test_a_smoke_test_evaluates_about_as_much_as_it_trains(corpus, steps, rows):
    stage = stage_of(small(corpus, seq_len=8, steps=steps, eval_sequences=None))
    assert len(list(stage.held_out_batches(1, 0, 1))) == rows


@pytest.mark.parametrize(("steps", "eval_every"), [(50, None), (200, None), (100, 20), (20, 10**9)])
def test_a_run_by_the_clock_evaluates_a_small_fixed_share_of_what_it_trains_on(corpus, steps, eval_every):
    stage = stage_of(small(corpus, seq_len=8, train_minutes=2, eval_every=eval_every, eval_sequences=None))
    interval, sizes = min(eval_every or steps // 5, steps), []
    for step, slowdown in ((interval, 1), (steps, 1.5)):
        stage.batch(range(8 * (step - 1), 8 * step), slowdown * (step - 1) / steps)
        sizes.append(len(list(stage.held_out_batches(1, 0, 1))))
    assert sizes[0] == sizes[1] == pytest.approx(8 * interval / 16, abs=1)


def test_its_config_repeats_a_run(finished_run, tmp_path):
    pretrain_encoder(PretrainSettings.load(finished_run / "config.yaml", out=tmp_path / "again"))
    assert_identical(finished_run, tmp_path / "again")


def test_train_minutes_fits_the_schedule_to_the_clock(corpus, tmp_path, ticking_clock):
    summary = pretrain_encoder(small(corpus, train_minutes=0.5, out=tmp_path / "run"))
    rates = [line["lr"] for line in logged(tmp_path / "run")]
    assert summary["finished"]
    assert summary["steps"] > 6
    assert 30 <= summary["seconds"] < 35
    assert rates[0] < max(rates) / 10 > rates[-1]


@pytest.mark.parametrize(("batch_size", "deepspeed"), [(8, None), (1 << 20, None), (1 << 20, "zero2")])
def test_a_dry_run_measures_and_writes_nothing(corpus, tmp_path, batch_size, deepspeed, capfd):
    settings = small(corpus, steps=1000, batch_size=batch_size, micro_batch_size=4, deepspeed=deepspeed)
    summary = pretrain_encoder(settings.replace(dry_run=True, out=tmp_path / "run"))
    assert summary["tokens"] == pytest.approx(1000 * batch_size * 24, rel=0.03)
    assert summary["expected_seconds"] == pytest.approx(summary["tokens"] / summary["tokens_per_second"], rel=1e-3)
    assert summary["parameters"] > summary["encoder_parameters"] > 120 * 16
    assert summary["peak_memory_bytes"] > 1e8
    assert ("each batch repeats some" in capfd.readouterr().err) == (batch_size > 8)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--corpus", "missing.txt"], "missing.txt"),
        (["--corpus", "empty.txt"], "empty.txt"),
        (["--batchsize", "4"], "Did you mean --batch-size?"),
        (["--batch-size", "0"], "--batch-size '0'"),
        (["--seq-len", "513"], "--seq-len 513 is longer than the 512 positions"),
        (["--courses", "rtd,re-std"], "re-std needs std"),
        (["--config", "huge"], "The presets are demo, electra-base, electra-small, mcl-base, modern-base, "),
        (["--deepspeed", "zero4"], "no preset or file zero4"),
        (["--width", "100", "--heads", "3"], "multiple of --heads"),
        (["--lr", "nan"], "--lr 'nan'"),
        (["--init-from", "./nowhere"], "no such model folder"),
        (["--freeze-generator"], "give --generator"),
    ],
)
@pytest.mark.parametrize("out", [[], ["--out", "deep/run"]])
def test_bad_input_gets_a_short_error_and_leaves_nothing(flags, message, out, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").write_text("\n\n")
    assert main(["pretrain", *flags, *out]) == 2
    output, errors = capfd.readouterr()
    assert message in errors
    assert len(errors) < 400
    assert not output
    assert [path.name for path in tmp_path.iterdir()] == ["empty.txt"]


def test_json_is_all_that_goes_to_standard_output(corpus, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    assert main(["pretrain", *small_flags(corpus, steps=1), "--json"]) == 0
    summary = json.loads(capfd.readouterr().out)
    [run] = (tmp_path / "runs").iterdir()
    assert summary == json.loads((run / "summary.json").read_text())
    assert (summary["steps"], summary["world_size"], summary["zero_stage"]) == (1, 1, None)
    assert summary["tokens_per_second"] > 0


def poison(monkeypatch, steps):
    """Make the loss NaN in these steps."""
    forward, calls = Pretraining.forward, iter(range(1, 1000))

    def poisoned(self, batch, measure):
        outcome = forward(self, batch, measure)
        if self.model.training and next(calls) in steps:
            outcome.losses["rtd"] = outcome.losses["rtd"] * math.nan
        return outcome

    monkeypatch.setattr(Pretraining, "forward", poisoned)


@pytest.mark.parametrize("deepspeed", [None, "zero2", "zero3"])
def test_a_step_that_is_not_finite_changes_nothing_and_is_logged(corpus, tmp_path, monkeypatch, deepspeed):
    poison(monkeypatch, {1, 4})
    run = tmp_path / "run"
    summary = pretrain_encoder(
        small(corpus, save_every=1, keep_checkpoints=9, log_every=5, deepspeed=deepspeed, out=run)
    )
    assert summary["skipped_steps"] == 2
    assert [(line["step"], line["grad_norm"]) for line in logged(run) if line.get("skipped")] == [(1, None), (4, None)]
    for name in ("model.safetensors", "optimizer.safetensors"):
        before, skipped, after = ((run / f"checkpoints/step-0000000{step}" / name).read_bytes() for step in (3, 4, 5))
        assert before == skipped != after
    assert all(tensor.isfinite().all() for tensor in last_state(run).values())


def test_several_such_steps_in_a_row_stop_the_run(corpus, tmp_path, monkeypatch):
    poison(monkeypatch, range(3, 100))
    with pytest.raises(MulticourseError, match=r"step 10: 8 gradients in a row.*lower --lr"):
        pretrain_encoder(small(corpus, steps=50, save_every=1, out=tmp_path / "run"))
    assert not (tmp_path / "run/encoder").exists()


def test_a_collapsed_discriminator_stops_the_run_and_a_short_one_at_chance_does_not(corpus, tmp_path, capfd):
    flags = small_flags(corpus, courses="rtd,std,itd", architecture="electra", steps=40)
    assert main(["pretrain", *flags, "--lr", "0.5", "--out", str(tmp_path / "collapsed")]) == 1
    assert "has collapsed" in capfd.readouterr().err
    assert last_state(tmp_path / "collapsed")
    assert not (tmp_path / "collapsed/encoder").exists()

    assert main(["pretrain", *flags, "--lr", "0.02", "--out", str(tmp_path / "short")]) == 0
    assert fmean(line["rtd/auc"] for line in logged(tmp_path / "short")[-20:]) < 0.53


def test_a_collapse_is_noticed_under_dropout_and_with_few_logged_steps(corpus, tmp_path):
    changes = {"courses": "rtd", "architecture": "mpnet", "dropout": 0.1, "log_every": 100, "steps": 120, "lr": 0.3}
    with pytest.raises(MulticourseError, match="has collapsed"):
        pretrain_encoder(small(corpus, **changes, out=tmp_path / "run"))
    assert not (tmp_path / "run/encoder").exists()


def test_running_out_of_memory_names_the_option(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(Pretraining, "forward", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(MulticourseError, match=r"Out of memory\. Lower --micro-batch-size"):
        pretrain_encoder(small(corpus, out=tmp_path / "run"))


def test_a_finished_run_is_kept_unless_overwritten(corpus, finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    (run / "notes.txt").write_text("mine")
    written = (run / "encoder/model.safetensors").stat().st_mtime_ns
    assert pretrain_encoder(small(corpus, out=run))["steps"] == 6
    assert main(["pretrain", *small_flags(corpus, steps=2, out=run)]) == 2
    assert main(["pretrain", *small_flags("other.txt", out=run)]) == 2
    assert main(["pretrain", "--corpus", "missing.txt", "--out", str(run), "--overwrite"]) == 2
    assert main(["pretrain", *small_flags(corpus, init_from=run, out=run, overwrite=True)]) == 2
    assert (run / "encoder/model.safetensors").stat().st_mtime_ns == written

    pretrain_encoder(small(corpus, steps=2, out=run, overwrite=True))
    assert [line["step"] for line in logged(run)] == [1, 2]
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-00000002"]
    assert (run / "notes.txt").read_text() == "mine"


def test_a_folder_of_other_files_is_never_taken(corpus, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    assert main(["pretrain", *small_flags(corpus, out=tmp_path, overwrite=True)]) == 2
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("config.yaml", "mine")]
