"""The comparison of a continued encoder with its start."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForMaskedLM

from multicourse import ExportSettings, export_checkpoint, pretrain_encoder
from multicourse.cli import main
from multicourse.pretrain.check import Check
from multicourse.pretrain.guard import _worse
from multicourse.report.health import verdict
from multicourse.report.runs import read_runs
from tests.pretrain.starts import changed, weights_of, write_labelled
from tests.support import small, small_flags, stage_of


@pytest.fixture(scope="module")
def trained(corpus, tmp_path_factory):
    """A masked language model that has something to lose."""
    run = tmp_path_factory.mktemp("trained") / "run"
    pretrain_encoder(small(corpus, courses="mlm", architecture="electra", steps=60, lr=0.01, log_every=60, out=run))
    return run


@torch.no_grad()
def stock_loss(folder, settings):
    """At the masks of all the held-out text, a document at a time."""
    (batch,) = stage_of(settings.replace(eval_sequences=1000)).held_out_batches(1000, 0, 1)
    each, model, total = batch.views["mlm"].corruption, AutoModelForMaskedLM.from_pretrained(folder), 0
    for row, documents in enumerate(each.text.documents):
        for here in (documents == number for number in range(1, int(documents.max()) + 1)):
            labels = each.original.masked_fill(~each.chosen, -100)[row, here]
            total += model(each.text.ids[row, here][None], labels=labels[None]).loss * (labels >= 0).sum()
    return float(total / each.chosen.sum())


def test_a_gain_is_exported_whole_with_its_before_and_after(corpus, trained, tmp_path, capfd):
    options = {"init_from": trained, "courses": "mlm", "steps": 20, "lr": 0.003, "out": tmp_path / "run"}
    assert main(["pretrain", *small_flags(corpus, **options), "--json"]) == 0
    printed = capfd.readouterr()
    comparison, settings = json.loads(printed.out)["comparison"], small(corpus, **options)
    before, after = (stock_loss(run / "generator", settings) for run in (trained, tmp_path / "run"))
    assert [comparison[when]["masked_loss"] for when in ("before", "after")] == pytest.approx([before, after], rel=1e-4)
    assert (after < before, comparison["share"], comparison["worse"]) == (True, 1, [])
    assert f"held-out loss at masks {before:.3f} {after:.3f}" in " ".join(printed.err.split())


def test_a_wrecked_encoder_is_not_handed_over(corpus, trained, tmp_path, capfd):
    run = tmp_path / "run"
    comparison = pretrain_encoder(small(corpus, init_from=trained, courses="mlm", lr=3, out=run))["comparison"]
    assert (comparison["share"], comparison["worse"]) == (0, ["masked_loss"])
    assert (
        comparison["trained"]["masked_loss"] > comparison["before"]["masked_loss"] == comparison["after"]["masked_loss"]
    )
    assert not changed(weights_of(trained / "encoder"), weights_of(run / "encoder"))
    assert "gained nothing" in capfd.readouterr().err
    assert verdict(read_runs([str(run)])[0]).level == "failed"


def test_the_largest_share_that_is_no_worse_is_exported(corpus, saved, tmp_path, monkeypatch):
    scores = iter([0.6, 0.4, 0.6, 0.4, 0.59, 0.6])  # the start and the end of the run, the start again, and the shares
    monkeypatch.setattr(Check, "score", lambda *_: next(scores))
    start, run = saved(), tmp_path / "run"
    write_labelled(tmp_path / "check.csv")
    summary = pretrain_encoder(small(corpus, init_from=start, check=tmp_path / "check.csv", lr=0.001, out=run))
    assert (summary["comparison"]["share"], summary["comparison"]["after"]["check"]) == (0.5, 0.6)

    export_checkpoint(ExportSettings(run=run, out=tmp_path / "whole"))
    before, whole = weights_of(start), weights_of(tmp_path / "whole/encoder")
    assert len(changed(before, whole)) > 0.9 * len(before)
    torch.testing.assert_close(weights_of(run / "encoder"), {name: (before[name] + whole[name]) / 2 for name in whole})
    heads = [(folder / "encoder/detection_heads.safetensors").read_bytes() for folder in (run, tmp_path / "whole")]
    assert heads[0] == heads[1]
    assert "keeps 50% of the change" in (run / "encoder/README.md").read_text()


def test_what_counts_as_worse():
    ranks = np.random.default_rng(0).random(400)
    noise = np.random.default_rng(1).normal(0, 0.1, 400)
    noise -= noise.mean()  # its standard error is 0.005
    assert _worse({"matching": ranks + noise - 0.005}, {"matching": ranks}) == []
    assert _worse({"matching": ranks + noise - 0.02}, {"matching": ranks}) == ["matching"]
    assert _worse({"masked_loss": np.array(np.nan)}, {"masked_loss": np.array(3.0)}) == ["masked_loss"]
    before, after = {"neighbours_kept": np.ones(9)}, {"neighbours_kept": np.full(9, 0.5)}
    assert _worse(after, before) == ["neighbours_kept"]
    assert _worse(after | {"check": np.array(0.8)}, before | {"check": np.array(0.7)}) == []
