"""--report-to, with a real MLflow store in a temporary folder, and a stand-in for W&B."""

import json
import shutil
import sys
from unittest import mock

import pytest
from accelerate import PartialState

from multicourse import InputError, pretrain_encoder
from multicourse.config.training import RunSettings
from multicourse.runs.trackers import require_trackers, tracking
from tests.support import ROOT, small, stop_after


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/store.db")
    require_trackers(["mlflow"])
    return sys.modules["mlflow"].MlflowClient()


@pytest.fixture
def wandb(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", library := mock.Mock())
    library.init.side_effect = lambda id, **_: library.run.configure_mock(id=id or "new") or library.run
    return library


def test_a_resumed_run_goes_on_in_its_mlflow_record_and_a_new_start_has_another(corpus, store, tmp_path, monkeypatch):
    def records():
        return store.search_runs([store.get_experiment_by_name("multicourse").experiment_id])

    settings = small(corpus, out=tmp_path / "run", report_to="mlflow", log_every=1)
    with stop_after(2):
        assert not pretrain_encoder(settings)["finished"]
    pretrain_encoder(settings)
    (record,), lines = records(), list(map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines()))
    logged = {(name, line["step"]): value for line in lines for name, value in line.items() if name != "step"}
    sent = [point for name in record.data.metrics for point in store.get_metric_history(record.info.run_id, name)]
    assert {(point.key, point.step): point.value for point in sent} == {
        key: value for key, value in logged.items() if value is not None
    }
    assert [point.step for point in sent if point.key == "loss"] == list(range(1, settings.steps + 1))
    assert (record.info.status, record.data.params["lr"]) == ("FINISHED", str(settings.lr))
    assert set(record.data.tags) == {"mlflow.runName"}
    assert not PartialState._shared_state

    monkeypatch.setenv("MLFLOW_RUN_ID", record.info.run_id)
    pretrain_encoder(settings.replace(overwrite=True, steps=1))
    assert [own.data.tags.get("mlflow.parentRunId") for own in records()] == [record.info.run_id, None]

    (tmp_path / "trackers.json").write_text(json.dumps({"format": 1, "mlflow": "0" * 32}))
    with pytest.raises(InputError, match=r"For a new record, remove .*trackers.json"), tracking(tmp_path, settings):
        pass


def test_a_stored_record_is_resumed(wandb, tmp_path):
    shutil.copy(ROOT / "tests/stored/trackers-1/trackers.json", tmp_path)
    with tracking(tmp_path, RunSettings(report_to="wandb")) as report:
        report(7, {"loss": 0.5})
    assert wandb.init.call_args.kwargs.items() >= {"id": "k3x9q2ab", "resume": "allow"}.items()
    assert wandb.init.call_args.kwargs["settings"].items() >= {"console": "off", "disable_git": True}.items()
    assert wandb.run.method_calls[-2:] == [mock.call.log({"loss": 0.5}, step=7), mock.call.finish()]


def test_training_outlives_a_tracker(corpus, wandb, tmp_path, capsys):
    wandb.run.log.side_effect = ConnectionError("the server has gone")
    assert pretrain_encoder(small(corpus, out=tmp_path / "run", report_to="wandb", log_every=1))["finished"]
    assert capsys.readouterr().err.count("wandb gets no more figures") == 1


def test_a_tracker_is_needed_only_when_it_is_asked_for(corpus, tmp_path, monkeypatch):
    for name in ("mlflow", "wandb"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(InputError, match="pip install 'wandb'"):
        pretrain_encoder(small(corpus, out=tmp_path / "run", report_to="wandb"))
    assert list(tmp_path.iterdir()) == []
    assert pretrain_encoder(small(corpus, out=tmp_path / "run", steps=1))["finished"]
    assert not (tmp_path / "run/trackers.json").exists()
