"""The loop by itself, on a toy stage and with no run folder."""

import math
import signal
from types import SimpleNamespace

import pytest
import torch

from multicourse import MulticourseError
from multicourse.train import loop as loop_module
from multicourse.train.cluster import Cluster
from tests.train.toy import Regression, toy_loop

CPU = Cluster(torch.device("cpu"))


class Eventful(Regression):
    """Calls `event` while it makes the batch of step 3."""

    def __init__(self, event):
        super().__init__()
        self.event = event

    def batch(self, positions, progress):
        if positions.start == 2 * 16:
            self.event()
        return super().batch(positions, progress)


def finished(**changes):
    loop = toy_loop(CPU, **changes)
    return loop, loop.run(math.inf)


def test_a_run_learns_and_logs_evaluates_and_saves_when_due():
    loop, summary = finished(steps=40, log_every=15, save_every=25, eval_every=20)
    lines = loop.recorder.lines
    assert (list(lines), list(loop.recorder.saved)) == ([1, 15, 20, 30, 40], [25, 40])
    assert [step for step, line in lines.items() if "eval/loss" in line] == [20, 40]
    assert summary["eval"]["loss"] < lines[1]["loss"] / 10
    assert (summary["finished"], summary["tokens"], loop.interrupted) == (True, 40 * 16, False)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP"])
def test_a_signal_saves_after_the_step_and_resuming_is_exact(name):
    before = signal.signal(getattr(signal, name), lambda *_: pytest.fail("the loop did not catch it"))
    try:
        loop, summary = finished(stage=Eventful(lambda: signal.raise_signal(getattr(signal, name))))
    finally:
        signal.signal(getattr(signal, name), before)
    assert (summary["finished"], list(loop.recorder.saved), loop.interrupted) == (False, [3], True)
    resumed, whole = finished(resumed=loop.recorder.saved[3])[0], finished()[0]
    torch.testing.assert_close(resumed.engine.weights(), whole.engine.weights(), rtol=0, atol=0)


def test_compiling_does_not_use_up_the_warm_up_of_a_run_by_the_clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(loop_module, "time", SimpleNamespace(monotonic=lambda: clock.now))

    class Compiling(Regression):
        compiles = True

        def batches(self, parts, progress):
            clock.now += 1 if clock.now else 120
            return super().batches(parts, progress)

    loop, summary = finished(stage=Compiling(), train_minutes=1, log_every=1, lr=0.06, warmup=0.1)
    assert summary["steps"] == 61
    assert [loop.recorder.lines[step]["lr"] for step in (3, 4, 8)] == pytest.approx([0.01, 0.02, 0.06])


def test_a_run_under_nohup_outlives_its_terminal():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert finished(stage=Eventful(lambda: signal.raise_signal(signal.SIGHUP)))[1]["finished"]
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_closed_log_pipe_saves_and_stops(monkeypatch):
    loop, summary = finished(stage=Eventful(lambda: monkeypatch.setattr(loop_module, "is_closed", lambda: True)))
    assert (summary["finished"], list(loop.recorder.saved)) == (False, [3])


def test_a_deadline_that_has_passed_still_allows_one_step():
    loop = toy_loop(CPU)
    assert (loop.run(deadline=0)["steps"], list(loop.recorder.saved)) == (1, [1])


@pytest.mark.parametrize("step", [3, 8])
def test_an_alarm_saves_and_fails_and_so_does_resuming(step):
    stage = Regression()
    stage.alarm = lambda _, progress: "It has collapsed." if progress > (step - 1) / 8 else None
    loop = toy_loop(CPU, stage)
    with pytest.raises(MulticourseError, match=f"step {step}, with no export. It has collapsed") as caught:
        loop.run(math.inf)
    assert (caught.value.exit_status, list(loop.recorder.saved)) == (1, [step])
    again = toy_loop(CPU, resumed=loop.recorder.saved[step])
    with pytest.raises(MulticourseError, match="It has collapsed"):
        again.run(math.inf)
    assert again.recorder.lines == {}


def test_an_alarm_that_an_older_checkpoint_holds_was_only_a_warning():
    snapshot = finished(save_every=3)[0].recorder.saved[3]
    snapshot.notes["position"]["alarms"] = ["It has collapsed."]
    del snapshot.notes["position"]["failed"]
    assert finished(resumed=snapshot)[1]["finished"]


def test_eight_skipped_steps_in_a_row_end_the_run():
    stage = Regression()
    stage.loss_weights = {"squares": math.inf}
    loop = toy_loop(CPU, stage, steps=20)
    with pytest.raises(loop_module.DivergedError, match="step 8: 8 gradients in a row"):
        loop.run(math.inf)
    assert loop.recorder.saved == {}


def test_the_best_weights_are_kept_and_patience_ends_the_run():
    stage = Regression()
    scores = iter([1, 3, 2, 2, 9])
    stage.patience, stage.merit = 2, lambda evaluation: [evaluation["score"]]
    stage.conclude = lambda evaluation: evaluation | {"score": next(scores)}
    loop, summary = finished(stage=stage, eval_every=1, save_every=1)
    assert (summary["finished"], summary["steps"], loop.position.best_step) == (True, 4, 2)
    torch.testing.assert_close(loop.best_weights, loop.recorder.saved[2].weights, rtol=0, atol=0)
