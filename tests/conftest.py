import gc
import itertools
import os
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

import multicourse
from tests.support import ROOT, small, write_stories

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup():
    """Every training run collects garbage, and would walk through all that the tests before it have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """Only a power cut would show the difference."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MULTICOURSE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("MULTICOURSE_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("needs the public data sets: set MULTICOURSE_DATA to their folder")
    return folder


@pytest.fixture(scope="session")
def corpus(tmp_path_factory, private_cache):
    """A small prepared corpus."""
    folder = tmp_path_factory.mktemp("corpus")
    source = write_stories(folder / "stories.jsonl")
    options = {"vocab_size": 120, "held_out_share": 0.1, "out": folder / "prepared"}
    multicourse.prepare_corpus(multicourse.PrepareSettings(corpus=source, **options))
    return folder / "prepared"


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, corpus):
    """Copy it before changing it."""
    run = tmp_path_factory.mktemp("finished") / "run"
    multicourse.pretrain_encoder(small(corpus, out=run, save_every=2, keep_checkpoints=3))
    return run


@pytest.fixture
def ticking_clock(monkeypatch):
    """The training loop's clock, made to advance a second each time that it is read."""
    ticks = itertools.count(int(time.monotonic()))
    monkeypatch.setattr("multicourse.train.loop.time", SimpleNamespace(monotonic=lambda: next(ticks)))
