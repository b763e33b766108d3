import shutil

import pytest

from multicourse import ExportSettings, InputError, export_checkpoint
from tests.support import ROOT


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("is_released", [False, True])
def test_overwriting_an_export_keeps_the_users_files(finished_run, tmp_path, is_released):
    export_checkpoint(ExportSettings(run=finished_run, step=4, out=tmp_path))
    if is_released:
        (tmp_path / ".written").unlink()
    (tmp_path / "encoder/notes.txt").write_text("mine")
    export_checkpoint(ExportSettings(run=finished_run, out=tmp_path, overwrite=True))
    assert (tmp_path / "encoder/notes.txt").read_text() == "mine"
    weights = [(folder / "encoder/model.safetensors").read_bytes() for folder in (tmp_path, finished_run)]
    assert weights[0] == weights[1]


@pytest.mark.parametrize(("stored", "place"), [("finetune-1/encoder", "encoder"), ("soup-1/soup", ".")])
def test_another_model_is_never_overwritten(finished_run, tmp_path, stored, place):
    shutil.copytree(ROOT / "tests/stored" / stored, tmp_path / place, dirs_exist_ok=True)
    before = contents(tmp_path)
    with pytest.raises(InputError, match="Choose"):
        export_checkpoint(ExportSettings(run=finished_run, out=tmp_path, overwrite=True))
    assert contents(tmp_path) == before
