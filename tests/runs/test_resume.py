import errno
import json
import os
import random
import shutil
import signal
import time

import pytest
from filelock import FileLock

from multicourse import (
    ExportSettings,
    InputError,
    MulticourseError,
    PrepareSettings,
    export_checkpoint,
    prepare_corpus,
    pretrain_encoder,
)
from multicourse.cli import main
from multicourse.runs import checkpoints
from tests.support import (
    BIN,
    assert_identical,
    logged,
    on_two_ranks,
    run_and_die_in_a_save,
    small,
    small_flags,
    start,
    stop_after,
    torchrun,
    wait_for,
    warm_processes,
    write_stories,
)


@pytest.fixture
def stopped_run(corpus, tmp_path):
    """`finished_run` as it was after step 4."""
    with stop_after(4):
        assert not pretrain_encoder(small(corpus, save_every=2, out=tmp_path / "run"))["finished"]
    return tmp_path / "run"


def test_a_moved_run_resumes_on_a_moved_corpus_without_repeating_a_step(corpus, stopped_run, finished_run, tmp_path):
    run, moved_corpus = stopped_run.rename(tmp_path / "moved"), shutil.copytree(corpus, tmp_path / "corpus")
    with stop_after(None) as steps:
        pretrain_encoder(small(moved_corpus, out=run))
    assert steps == [5, 6]
    assert_identical(run, finished_run)


@pytest.mark.parametrize(
    "changes", [{"precision": "bf16"}, {"deepspeed": "zero1"}, {"deepspeed": "zero3", "precision": "bf16"}], ids=str
)
def test_resuming_is_exact_with_dropout_in_each_engine_and_precision(corpus, tmp_path, changes):
    settings = small(corpus, architecture="mpnet", sharing="disentangled", dropout=0.1, **changes)
    pretrain_encoder(settings.replace(out=tmp_path / "whole"))
    with stop_after(3):
        pretrain_encoder(settings.replace(out=tmp_path / "parts"))
    pretrain_encoder(settings.replace(out=tmp_path / "parts"))
    assert_identical(tmp_path / "whole", tmp_path / "parts")


def test_a_run_keeps_its_trained_tokenizer_when_the_cache_is_gone(tmp_path, monkeypatch):
    monkeypatch.setenv("MULTICOURSE_CACHE", str(tmp_path / "cache"))
    settings = small(write_stories(tmp_path / "raw.jsonl"), vocab_size=100)
    pretrain_encoder(settings.replace(out=tmp_path / "whole"))
    assert pretrain_encoder(settings.replace(out=tmp_path / "parts", max_minutes=1e-9))["steps"] == 1
    shutil.rmtree(tmp_path / "cache")
    pretrain_encoder(settings.replace(out=tmp_path / "parts"))
    assert_identical(tmp_path / "whole", tmp_path / "parts")


def test_a_timed_run_resumes_with_the_time_that_is_left(corpus, tmp_path, ticking_clock):
    settings = small(corpus, train_minutes=0.25, out=tmp_path / "run")
    with stop_after(10):
        pretrain_encoder(settings)
    assert pretrain_encoder(settings)["steps"] == 15


def test_checkpoints_are_saved_by_time_and_pruned(corpus, tmp_path, ticking_clock):
    pretrain_encoder(small(corpus, steps=14, save_minutes=2.5 / 60, keep_checkpoints=3, out=tmp_path / "run"))
    assert checkpoints.Checkpoints(tmp_path / "run/checkpoints").steps() == [9, 12, 14]


def test_changed_settings_are_named_and_refused(corpus, stopped_run):
    with pytest.raises(InputError, match=r"--seed 0 \(now 1\), --steps 6 \(now 9\)"):
        pretrain_encoder(small(corpus, seed=1, steps=9, out=stopped_run))


def test_another_corpus_is_refused(corpus, stopped_run, tmp_path):
    other = write_stories(tmp_path / "other.jsonl", seed=1)
    with pytest.raises(InputError, match="another corpus"):
        pretrain_encoder(small(other, out=stopped_run))
    prepare_corpus(PrepareSettings(corpus=other, vocab_size=60, out=tmp_path / "prepared"))
    with pytest.raises(InputError, match="tokenizer"):
        pretrain_encoder(small(tmp_path / "prepared", out=stopped_run))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.safetensors", flip_a_bit),
        ("optimizer.safetensors", lambda path: os.truncate(path, 100)),
        ("optimizer.safetensors", lambda path: path.unlink()),
        ("state.json", lambda path: os.truncate(path, 10)),
        ("state.json", lambda path: path.write_text(path.read_text().replace('"step": 4', '"step": 5'))),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(corpus, stopped_run, finished_run, name, damage, capfd):
    damage(stopped_run / "checkpoints/step-00000004" / name)
    pretrain_encoder(small(corpus, out=stopped_run))
    errors = capfd.readouterr().err
    assert f"{name} is missing or damaged" in errors
    assert "after step 2" in errors
    assert_identical(stopped_run, finished_run)


def test_with_every_checkpoint_damaged_the_run_starts_again(corpus, stopped_run, finished_run):
    for weights in stopped_run.glob("checkpoints/*/model.safetensors"):
        flip_a_bit(weights)
    pretrain_encoder(small(corpus, out=stopped_run))
    assert_identical(stopped_run, finished_run)
    assert len(list(stopped_run.glob("checkpoints/damaged-*"))) == 2


def test_a_checkpoint_from_a_newer_release_is_not_taken_for_damage(corpus, stopped_run):
    state = stopped_run / "checkpoints/step-00000004/state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format": 99}))
    with pytest.raises(InputError, match="newer multicourse"):
        pretrain_encoder(small(corpus, out=stopped_run))
    assert state.exists()


def test_a_full_disk_loses_nothing(corpus, stopped_run, finished_run, monkeypatch):
    def fill_the_disk(tensors, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr("safetensors.torch.save_file", fill_the_disk)
        with pytest.raises(MulticourseError, match="No space left"):
            pretrain_encoder(small(corpus, out=stopped_run))
    assert sorted(path.name for path in (stopped_run / "checkpoints").iterdir()) == ["step-00000002", "step-00000004"]
    pretrain_encoder(small(corpus, out=stopped_run))
    assert_identical(stopped_run, finished_run)


def test_two_jobs_cannot_share_a_folder(corpus, stopped_run):
    with FileLock(stopped_run / ".lock"), pytest.raises(InputError, match="Another job"):
        pretrain_encoder(small(corpus, out=stopped_run, overwrite=True))
    assert len(logged(stopped_run)) == 4


def test_any_checkpoint_can_be_exported(stopped_run, finished_run, tmp_path):
    export_checkpoint(ExportSettings(run=stopped_run))
    export_checkpoint(ExportSettings(run=finished_run / "checkpoints/step-00000004", out=tmp_path / "four"))
    folders = (stopped_run / "exports/step-4", tmp_path / "four", finished_run)
    stopped, earlier, final = ((folder / "encoder/model.safetensors").read_bytes() for folder in folders)
    assert stopped == earlier != final
    with pytest.raises(InputError, match="--overwrite"):
        export_checkpoint(ExportSettings(run=stopped_run))
    with pytest.raises(InputError, match="Saved: 2, 4"):
        export_checkpoint(ExportSettings(run=stopped_run, step=3))


@pytest.mark.launch
def test_twenty_kills_change_nothing(corpus, tmp_path):
    # Some 14 steps make an epoch, so many kills fall near an epoch's end.
    flags = small_flags(corpus, steps=100, batch_size=24, dropout=0.1, save_every=2, eval_every=7)

    def launch(run, dies_after_files=None):
        command = ["pretrain", *flags, "--out", str(run)]
        process = warm_processes().Process(target=run_and_die_in_a_save, args=(command, dies_after_files))
        process.start()
        return process

    def newest_step():
        return max(checkpoints.Checkpoints(run / "checkpoints").steps(), default=0)

    def status_of(process):
        process.join(300)
        process.kill()
        return process.exitcode

    run, chance = tmp_path / "killed", random.Random(0)
    assert status_of(launch(tmp_path / "whole")) == 0
    for kill in range(20):
        if kill and kill % 2 == 0:  # a checkpoint has two such files
            assert status_of(launch(run, dies_after_files=chance.choice([3, 4]))) == -signal.SIGKILL
            assert any(run.glob("checkpoints/.*.partial/*"))
            continue
        step, process = newest_step(), launch(run)
        wait_for((lambda step=step: newest_step() > step) if kill else (run / "run.json").exists, pause=0.01)
        time.sleep(chance.uniform(0, 0.05) if kill else 0)
        process.kill()
        assert status_of(process) == -signal.SIGKILL
    assert status_of(launch(run)) == 0
    assert_identical(run, tmp_path / "whole")
    assert (run / "encoder/model.safetensors").read_bytes() == (
        tmp_path / "whole/encoder/model.safetensors"
    ).read_bytes()


@pytest.mark.launch
@pytest.mark.parametrize("ranks", [1, 2])
def test_sigterm_through_the_launcher_saves_and_resuming_is_exact(corpus, tmp_path, ranks):
    launcher = [BIN / "accelerate", "launch", "--num_processes", 1] if ranks == 1 else torchrun()
    flags = small_flags(corpus, steps=1000, dropout=0.1, **{"deepspeed": "zero2"} if ranks == 2 else {})
    run = tmp_path / "stopped"
    process = start([*launcher, "pretrain/run.py", *flags, "--out", run])
    wait_for(
        lambda: (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").read_text().count("\n") >= 3, pause=0.02
    )
    process.terminate()
    process.communicate(timeout=120)
    stopped_at = len(logged(run))
    assert 3 <= stopped_at < 1000
    assert checkpoints.Checkpoints(run / "checkpoints").steps() == [stopped_at]

    jobs = [(["pretrain", *flags, "--out", str(out)], stopped_at + 3) for out in (run, tmp_path / "whole")]
    if ranks == 2:
        on_two_ranks(*jobs)
    else:
        for command, last_step in jobs:
            with stop_after(last_step):
                main(command)
    assert len(logged(run)) == stopped_at + 3
    assert_identical(run, tmp_path / "whole")


def test_checkpoints_on_another_disk_are_pruned_and_removed(corpus, tmp_path):
    run, disk = tmp_path / "run", tmp_path / "disk"
    with stop_after(1):
        pretrain_encoder(small(corpus, save_every=1, out=run))
    (run / "checkpoints").rename(disk)
    (run / "checkpoints").symlink_to(disk)
    pretrain_encoder(small(corpus, save_every=1, out=run))
    assert sorted(path.name for path in disk.iterdir()) == ["step-00000005", "step-00000006"]
    with stop_after(2):
        pretrain_encoder(small(corpus, seed=3, out=run, overwrite=True))
    assert [path.name for path in disk.iterdir()] == ["step-00000002"]


def test_the_checkpoint_at_which_a_run_failed_is_not_exported_unasked(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("multicourse.pretrain.stage.Pretraining.alarm", lambda *_: "It has collapsed.")
    with pytest.raises(MulticourseError, match="collapsed"):
        pretrain_encoder(small(corpus, out=tmp_path / "run"))
    with pytest.raises(InputError, match="failed at step 1"):
        export_checkpoint(ExportSettings(run=tmp_path / "run"))
