"""What an earlier release stored must open. Add a folder to tests/stored for each new format, and never edit one.

Each holds a prepared corpus, a run stopped after step 2, the same run finished, and what `detect` said with it.
"""

import json
import shutil

import pytest

from multicourse import (
    DetectSettings,
    ExportSettings,
    PretrainSettings,
    detect_tokens,
    export_checkpoint,
    pretrain_encoder,
)
from tests.support import ROOT, assert_same_training


@pytest.fixture(params=sorted((ROOT / "tests/stored").iterdir()), ids=lambda folder: folder.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return tmp_path / "stored"


def test_a_stopped_run_ends_as_it_did_then(stored):
    pretrain_encoder(PretrainSettings.load("stopped/config.yaml", out="stopped"))
    assert_same_training(stored / "stopped", stored / "finished")


def test_an_export_and_a_checkpoint_detect_what_they_did_then(stored):
    [then] = json.loads((stored / "detected.json").read_text())["results"]
    export_checkpoint(ExportSettings(run="finished", out="again"))
    for model in ("finished", "again"):
        [now] = detect_tokens(DetectSettings(model=model, text=then["text"]))["results"]
        for token, expected in zip(now["tokens"], then["tokens"], strict=True):
            assert token["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-5)
