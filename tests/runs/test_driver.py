"""The driver's rules, on a job that only writes files."""

import json
from pathlib import Path

import pytest

from multicourse import FinetuneSettings, InputError, finetune_model
from multicourse.config.settings import CommaList, Location, Settings
from multicourse.io.atomic import new_folder
from multicourse.runs.driver import Job, Plan, execute
from multicourse.runs.folder import BusyError, claim_run_folder
from tests.finetune.toys import reviews, write_encoder, write_rows
from tests.support import stop_after, tree


class CopySettings(Settings):
    source: Location
    times: int = 1
    members: CommaList[str] = ()
    stop: bool = False
    out: Location | None = None
    overwrite: bool = False


class CopyJob(Job):
    command = "copy"
    free_to_change = Job.free_to_change | {"source", "members", "stop"}

    def plan(self, saved):
        self.text = Path(self.settings.source).read_text()
        return Plan({"source": self.text}, members=self.settings.members)

    def run(self, run):
        run.begin()
        for name in self.settings.members:
            run.member(CopyJob(self.settings.replace(members=[], out=run.folder.path / name, overwrite=False)))
        with new_folder(run.folder.path / "model") as folder:
            (folder / f"copy-{self.settings.times}").write_text(self.text * self.settings.times)
        return {"finished": not self.settings.stop}


@pytest.fixture
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("source").write_text("a")
    return lambda **options: execute(CopyJob(CopySettings(**{"source": "source", "out": "run"} | options)))


def test_a_finished_run_is_left_alone_and_another_is_refused(copy):
    first, before = copy(), tree(Path("run"))
    Path("moved").write_text("a")
    assert copy(source="moved") == first
    with pytest.raises(InputError, match=r"--times 1 \(now 2\)"):
        copy(times=2)
    Path("source").write_text("b")
    with pytest.raises(InputError, match="another source"):
        copy()
    assert tree(Path("run")) == before


@pytest.mark.parametrize(("first", "again"), [({}, {"overwrite": True}), ({"stop": True}, {})])
def test_starting_again_removes_only_what_the_run_wrote(copy, first, again):
    copy(members=[] if first else "a,b", **first)
    theirs = ["notes.txt", "model/notes.txt", "checkpoints/mine.pt", "a/model/notes.txt", "predictions/dev.jsonl"]
    for name in theirs:
        Path("run", name).parent.mkdir(parents=True, exist_ok=True)
        Path("run", name).write_text("theirs")
    copy(times=2, **again)
    assert set(tree(Path("run"))) == {*theirs, "model/copy-2", "run.json", "config.yaml", "summary.json"}


def test_a_member_starts_again_among_the_users_files(copy):
    copy(members="a")
    Path("run/a/notes.txt").write_text("theirs")
    copy(members="a", times=2, overwrite=True)
    assert {"a/notes.txt": "theirs", "a/model/copy-2": "aa"}.items() <= tree(Path("run")).items()


def test_an_input_is_never_removed(copy):
    copy(members="a")
    before = tree(Path("run"))
    with pytest.raises(InputError, match="would delete run/a/model/copy-1, which is an input"):
        copy(source="run/a/model/copy-1", overwrite=True)
    assert tree(Path("run")) == before
    Path("run/model/mine").write_text("b")
    copy(source="run/model/mine", overwrite=True)
    assert tree(Path("run/model")) == {"mine": "b", "copy-1": "b"}


@pytest.mark.parametrize("record", [{"epochs": 3}, {"format": 1}, {"format": "x", "stage": "copy"}, [], "{"])
def test_another_tools_folder_is_refused_and_untouched(copy, record):
    Path("run/model").mkdir(parents=True)
    Path("run/model/config.json").write_text("theirs")
    Path("run/run.json").write_text(record if isinstance(record, str) else json.dumps(record))
    before = sorted(Path("run").rglob("*"))
    with pytest.raises(InputError, match="something other than a run"):
        copy(overwrite=True)
    assert sorted(Path("run").rglob("*")) == before


def test_members_can_be_added_and_finished_ones_are_not_done_again(copy):
    copy(members="a")
    written = Path("run/a/model/copy-1").stat().st_ino
    copy(members="a,b")
    assert Path("run/a/model/copy-1").stat().st_ino == written
    assert json.loads(Path("run/run.json").read_text())["members"] == ["a", "b"]
    assert tree(Path("run/b/model")) == {"copy-1": "a"}


@pytest.mark.parametrize("held", ["run", "run/a"])
def test_a_folder_that_another_job_is_using_is_left_alone(copy, held):
    copy(members="a")
    before = tree(Path("run"))
    with claim_run_folder(held, "copy"), pytest.raises(BusyError):
        copy(overwrite=True)
    assert tree(Path("run")) == before


def test_a_setting_that_a_record_lacks_had_its_default(copy):
    copy()
    record = json.loads(Path("run/run.json").read_text())
    Path("run/run.json").write_text(json.dumps(record | {"settings": {}}))
    assert copy()["finished"]
    with pytest.raises(InputError, match=r"--times 1 \(now 2\)"):
        copy(times=2)


def test_a_run_that_never_starts_leaves_no_folder(copy):
    with pytest.raises(FileNotFoundError):
        copy(source="gone", out="deep/run")
    assert not Path("deep").exists()


def test_another_tools_folder_never_becomes_a_member(copy):
    copy(members="a")
    Path("run/b").mkdir()
    for name in ("run.json", "summary.json"):
        Path("run/b", name).write_text('{"epochs": 3}')
    with pytest.raises(InputError, match="something other than a run"):
        copy(members="a,b")
    copy(overwrite=True)
    assert set(tree(Path("run/b"))) == {"run.json", "summary.json"}


@pytest.mark.parametrize("is_earlier", [False, True])
def test_fine_tuning_keeps_what_it_derived_when_the_defaults_change(tmp_path, monkeypatch, is_earlier):
    files = {"model": write_encoder(tmp_path / "encoder"), "train": write_rows(tmp_path / "a.csv", reviews(30))}
    settings = FinetuneSettings(**files, epochs=2, out=tmp_path / "run")
    with stop_after(1):
        lr = finetune_model(settings)["lr"]
    if is_earlier:
        record = json.loads((tmp_path / "run/run.json").read_text())
        del record["resolved"]
        record["settings"]["patience"] = 5
        (tmp_path / "run/run.json").write_text(json.dumps(record))
    monkeypatch.setattr("multicourse.finetune.defaults.usual_lr", lambda *_: 3 * lr)
    with pytest.raises(InputError, match="--lr"):
        finetune_model(settings.replace(lr=2 * lr))
    summary = finetune_model(settings)
    assert (summary["finished"], summary["lr"], summary["dev_chose_step"]) == (True, lr, False)
