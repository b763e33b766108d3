"""A CPU has no CUDA graphs. Its stand-in, like them, repeats the work on the recorded batch whatever came since."""

import pytest
import torch

from multicourse.train import engine, graphs
from multicourse.train.graphs import Graphs
from tests.support import compiling_with, small, stepper_of

STEPS = 12
RUNS = {
    "the default recipe": {},
    "micro-batches of two sizes": {"batch_size": 7, "micro_batch_size": 4},
    "self-correction that starts late": {"recipe": "paper", "correction_start": 0.5, "correction_share": 0.5},
    "masked language modelling": {"courses": "mlm"},
}


@pytest.fixture
def replays(monkeypatch):
    """Returns a list that grows with each replay."""
    made = []

    def record(self, work):
        parameters = list(self._work.__self__.trained.values())
        gradients = [None if each.grad is None else each.grad.clone() for each in parameters]
        output, places = work(), [each.grad for each in parameters]
        for place, before in zip(places, gradients, strict=True):  # recording runs nothing
            if place is not None:
                place.copy_(before)

        def replay():
            assert all(place is None or place is each.grad for place, each in zip(places, parameters, strict=True))
            vars(output).update(vars(work()))
            made.append(output)

        return replay, output

    monkeypatch.setattr(Graphs, "_record", record)
    monkeypatch.setattr(Graphs, "_has_room", lambda self: True)
    return made


def train(settings, devices):
    with compiling_with("eager"), pytest.MonkeyPatch.context() as patch:
        patch.setattr("multicourse.models.packed.compiled", lambda layer: layer)  # only the static shapes matter
        patch.setattr(engine, "GRAPH_DEVICES", devices)
        stepper = stepper_of(settings)
        results = [stepper.step(step, step / STEPS, measure=step % 3 == 0) for step in range(1, STEPS + 1)]
    return results, stepper.engine.weights()


@pytest.mark.parametrize("changes", RUNS.values(), ids=RUNS)
def test_replayed_steps_equal_plain_ones(corpus, replays, changes):
    settings = small(corpus, compile=True, **changes)
    expected_results, expected_weights = train(settings, ())
    results, weights = train(settings, ("cpu",))
    assert len(replays) >= STEPS / 2
    assert results == expected_results
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)


def test_only_so_many_graphs_are_kept(corpus, replays, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 1)
    train(small(corpus, compile=True), ("cpu",))
    assert replays
    assert not any(output.tallies for output in replays)  # the first step was not measured


@pytest.mark.parametrize("changes", [{"temperature": 2}, {"recompute_activations": True}], ids=str)
def test_a_step_that_a_graph_cannot_hold_is_not_recorded(corpus, replays, changes):
    train(small(corpus, compile=True, **changes), ("cpu",))
    assert not replays
