import json
import random
import shutil

import numpy as np
import pytest
import yaml
from scipy import stats

from multicourse import ReportSettings, finetune_model, write_report
from multicourse.cli import main
from multicourse.report.contrasts import contrasts
from multicourse.report.runs import read_runs
from tests.finetune.toys import DATA, quick, reviews, write_rows


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def copied(run, to, **settings):
    shutil.copytree(run, to)
    config = yaml.safe_load((to / "config.yaml").read_text())
    (to / "config.yaml").write_text(yaml.safe_dump(config | settings))
    return to


def answering(run, rights, keeps_predictions=True):
    """Makes it a run that is right on just these rows."""
    summary = json.loads((run / "summary.json").read_text())
    summary["sets"]["dev"]["metrics"]["accuracy"] = np.mean(rights)
    (run / "summary.json").write_text(json.dumps(summary))
    labels = [("good", "bad")[at % 2] for at in range(len(rights))]
    rows = [
        {"text": f"row {at}", "label": label, "prediction": label if right else "fair"}
        for at, (label, right) in enumerate(zip(labels, rights, strict=True))
    ]
    write_rows(run / "predictions/dev.jsonl", rows) if keeps_predictions else shutil.rmtree(run / "predictions")
    return run


def compared(*runs):
    return list(contrasts(read_runs(list(map(str, runs)))))


@pytest.mark.parametrize("kind", DATA)
def test_every_kind_of_task_gets_the_noise_of_its_rows(trained, tmp_path, kind):
    run = trained(kind).run
    (found,) = compared(run, copied(run, tmp_path / "other", clip=7.0))
    assert (found.differences, found.interval, found.noise) == ({"--clip": (1, 7)}, (0, 0), ["the rows"])


def test_the_noise_of_the_rows_is_that_of_a_paired_test(trained, tmp_path):
    chance, run = random.Random(0), trained("classification").run
    first = [chance.random() < 0.6 for _ in range(1500)]
    second = [chance.random() < 0.8 if chance.random() < 0.1 else right for right in first]
    runs = answering(copied(run, tmp_path / "a"), first), answering(copied(run, tmp_path / "b", clip=7.0), second)
    (found,) = compared(*runs)
    low, high = stats.ttest_rel(np.array(second, float), np.array(first, float)).confidence_interval()
    assert np.mean(found.interval) == pytest.approx((low + high) / 2)
    assert np.ptp(found.interval) == pytest.approx(high - low, rel=0.3)  # an unpaired one would be 3 times as wide


def test_encoders_that_differ_in_a_course_are_compared_over_their_seeds(finished_run, trained, tmp_path, capfd):
    scores = {"rtd": [50, 53, 49], "rtd,std": [58, 61]}
    for courses, own in scores.items():
        for seed, score in enumerate(own):
            encoder = copied(finished_run, tmp_path / f"runs/{courses}-{seed}", courses=courses.split(","), seed=seed)
            for luck in (1, -1):  # two runs on one encoder are not two encoders
                to, model = tmp_path / f"runs/{encoder.name}-tuned{luck}", f"../runs/{encoder.name}/encoder"
                run = copied(trained("classification").run, to, model=model, seed=luck + 1, head_seed=seed)
                answering(run, [at < score + luck for at in range(100)], keeps_predictions=False)
    assert main(["report", "runs", "--out", "page.html", "--json"]) == 0
    (found,) = json.loads(capfd.readouterr().out)["differences"]
    assert found["settings"] in ({"pretrain --courses": order} for order in ([*scores], [*scores][::-1]))
    first, second = (np.array(scores[name]) / 100 for name in found["settings"]["pretrain --courses"])
    assert found["interval"] == pytest.approx(stats.ttest_ind(second, first).confidence_interval())
    assert found["verdict"] == f"It is beyond the noise of the encoders ({len(first)} and {len(second)})."
    assert f"{found['difference']:+.4f} ({found['interval'][0]:+.4f} to" in (tmp_path / "page.html").read_text()


def test_a_run_is_set_against_the_likest_one_that_was_scored_on_the_same_rows(trained, encoder, tmp_path):
    base = trained("classification")
    other_rows = write_rows(tmp_path / "dev.jsonl", reviews(30, seed=5))
    finetune_model(quick(encoder, train=base.train, dev=other_rows, steps=1, out=tmp_path / "elsewhere"))
    finetune_model(quick(encoder, train=base.train, dev=base.dev, steps=1, seeds=2, out=tmp_path / "seeds"))
    copied(base.run, tmp_path / "clipped", clip=7.0)
    copied(base.run, tmp_path / "both", clip=7.0, warmup=0.5)
    runs = [base.run, "elsewhere", "clipped", "both", "seeds"]
    found = write_report(ReportSettings(runs=runs, out="page.html"))["differences"]
    assert [each["runs"] for each in found] == [["run", "clipped"], ["clipped", "both"], ["run", "seeds"]]
    assert [each["settings"] for each in found[:2]] == [{"--clip": ["1", "7"]}, {"--warmup": ["0.1", "0.5"]}]
    assert "Another seed" in found[0]["verdict"]
    assert found[2]["verdict"].endswith("the noise of the seeds (1 and 2), and of the rows.")
