import gc
import os
import signal
import sys
import threading

import psutil
import pytest
import torch

from multicourse.train import prefetch
from multicourse.train.prefetch import Prefetcher
from multicourse.train.stage import with_tensors
from tests.support import small, stage_of, wait_for

CUDA = torch.device("cuda")
forks = pytest.mark.skipif(sys.platform != "linux", reason="only Linux makes batches in a process")


@pytest.fixture(autouse=True)
def without_pinning(monkeypatch):
    monkeypatch.setattr(prefetch, "_pinned", lambda batch, _: batch)


def where_made(positions):
    return 1 / len(positions), os.getpid(), threading.get_ident()


@pytest.mark.parametrize("device", [torch.device("cpu"), pytest.param(CUDA, marks=forks)], ids=str)
def test_expected_batches_are_made_in_the_background_and_for_a_gpu_in_another_process(device):
    prefetcher = Prefetcher(where_made, device)
    prefetcher.expect([range(2), range(0)])
    expected, unexpected = prefetcher.take(range(2)), prefetcher.take(range(4))
    assert unexpected == where_made(range(4))
    assert (expected[0], expected[1] != os.getpid(), expected[1:] != unexpected[1:]) == (0.5, device == CUDA, True)
    with pytest.raises(ZeroDivisionError):
        prefetcher.take(range(0))


def test_a_batch_that_is_expected_over_several_steps_is_made_once():
    made = []
    prefetcher = Prefetcher(lambda positions: made.append(positions.start) or positions.start, torch.device("cpu"))
    for step in range(8):
        assert prefetcher.take(range(step, step + 1)) == step
        prefetcher.expect([range(later, later + 1) for later in range(step + 1, min(step + 4, 8))])
    assert made == list(range(8))


@forks
def test_a_pretraining_batch_comes_back_whole_with_the_same_courses(corpus):
    stage = stage_of(small(corpus))
    prefetcher = Prefetcher(lambda positions: stage.batch(positions, 0), CUDA, shared=stage.courses)
    prefetcher.expect([range(4)])
    found, expected = (
        with_tensors(batch, torch.Tensor.tolist) for batch in (prefetcher.take(range(4)), stage.batch(range(4), 0))
    )
    assert found == expected


@forks
def test_the_worker_outlasts_a_request_to_stop_and_training_outlasts_the_worker(capfd):
    prefetcher = Prefetcher(where_made, CUDA)

    def maker():
        prefetcher.expect([range(1)])
        return prefetcher.take(range(1))[1]

    workers = [maker() for _ in range(prefetch.WORKERS)]
    os.kill(workers[0], signal.SIGTERM)
    assert [maker() for _ in set(workers)] == workers
    os.kill(workers[0], signal.SIGKILL)
    assert [maker(), maker()] == [os.getpid()] * 2
    assert capfd.readouterr().err.count("makes batches is lost") == 1


@forks
def test_training_outlasts_a_worker_that_hangs(monkeypatch, capfd):
    monkeypatch.setattr(prefetch, "LONGEST_WAIT", 0.2)
    lock = threading.Lock()

    def make(positions):
        with lock:
            return os.getpid()

    prefetcher = Prefetcher(make, CUDA)
    with lock:  # the forked process inherits it as held, for good
        prefetcher.expect([range(1)])
    (worker,) = prefetcher._workers[0]._processes.values()
    assert prefetcher.take(range(1)) == os.getpid()
    assert "makes batches is lost" in capfd.readouterr().err
    wait_for(lambda: not worker.is_alive(), seconds=60)


@forks
def test_the_worker_ends_with_its_prefetcher():
    prefetcher = Prefetcher(where_made, CUDA)
    prefetcher.expect([range(1)])
    worker = prefetcher.take(range(1))[1]
    del prefetcher
    gc.collect()
    wait_for(lambda: not psutil.pid_exists(worker), seconds=60)
