"""A CPU has no CUDA graphs. Its stand-in, like them, repeats the work on the recorded batch whatever came since."""

from types import SimpleNamespace

import pytest
import torch

from multicourse import FinetuneSettings, MulticourseError, finetune_model
from multicourse.train import engine, graphs
from multicourse.train.graphs import Graphs
from tests.finetune.toys import DATA, QUICK, write_encoder, write_rows
from tests.support import ROOT, compiling_with, logged, output_of, small, start, stepper_of, torchrun
from tests.workers.replaying import record_on_a_cpu

STEPS = 12
RUNS = {
    "the default recipe": {},
    "micro-batches of two sizes": {"batch_size": 7, "micro_batch_size": 4},
    "self-correction that starts late": {"recipe": "paper", "correction_start": 0.5, "correction_share": 0.5},
    "masked language modelling": {"courses": "mlm"},
    "a student": {"courses": "spans", "recipe": "default"},
}


@pytest.fixture
def card(monkeypatch):
    """Its memory as CUDA's allocator reports it: recording reserves the activations a second time, for good."""
    card = SimpleNamespace(total=80, activations=10, has_pool=False)
    monkeypatch.setattr(graphs, "device_memory", lambda _: card.total)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: card.activations * (1 + card.has_pool))
    return card


@pytest.fixture
def replays(monkeypatch, card):
    """Returns a list that grows with each replay."""
    made = []

    def record(self, work):
        card.has_pool = True
        return record_on_a_cpu(self, work, made)

    monkeypatch.setattr(Graphs, "_record", record)
    return made


def train(settings, devices):
    with compiling_with("eager"), pytest.MonkeyPatch.context() as patch:
        patch.setattr("multicourse.models.packed.compiled", lambda layer: layer)  # only the static shapes matter
        patch.setattr(engine, "GRAPH_DEVICES", devices)
        stepper = stepper_of(settings)
        results = [stepper.step(step, step / STEPS, measure=step % 3 == 0) for step in range(1, STEPS + 1)]
    return results, stepper.engine.weights()


@pytest.mark.parametrize("changes", RUNS.values(), ids=RUNS)
def test_replayed_steps_equal_plain_ones(corpus, finished_run, replays, changes):
    if changes.get("courses") == "spans":
        changes = changes | {"teacher": finished_run / "encoder"}
    settings = small(corpus, compile=True, **changes)
    expected_results, expected_weights = train(settings, ())
    results, weights = train(settings, ("cpu",))
    assert len(replays) >= STEPS / 2
    assert results == expected_results
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)


@pytest.mark.parametrize(("activations", "has_room"), [(20, True), (30, False)])
def test_the_graphs_own_memory_does_not_stop_further_ones(corpus, card, replays, activations, has_room):
    card.activations = activations
    train(small(corpus, compile=True), ("cpu",))
    assert {bool(output.tallies) for output in replays} == ({True, False} if has_room else set())


def test_a_recording_that_fails_names_the_way_out(corpus, card, monkeypatch):
    def record(self, work):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(Graphs, "_record", record)
    with pytest.raises(MulticourseError, match=r"stream is capturing\. Add --no-graphs"):
        train(small(corpus, compile=True), ("cpu",))


def test_only_so_many_graphs_are_kept(corpus, replays, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 1)
    train(small(corpus, compile=True), ("cpu",))
    assert replays
    assert not any(output.tallies for output in replays)  # the first step was not measured


@pytest.mark.parametrize("changes", [{"temperature": 2}, {"recompute_activations": True}, {"graphs": False}], ids=str)
def test_a_step_that_a_graph_cannot_hold_is_not_recorded(corpus, replays, changes):
    train(small(corpus, compile=True, **changes), ("cpu",))
    assert not replays


@pytest.mark.parametrize("kind", DATA)
def test_fine_tuning_replays_its_network_on_padded_batches_and_trains_as_before(replays, monkeypatch, tmp_path, kind):
    files = {"model": write_encoder(tmp_path / "encoder"), "train": write_rows(tmp_path / "rows.jsonl", DATA[kind](60))}
    monkeypatch.setattr(engine, "GRAPH_DEVICES", ("cpu",))
    options = QUICK | files | {"batch_size": 7, "micro_batch_size": 4, "steps": 8, "log_every": 1, "recipe": "plain"}

    def norms(graphs):
        finetune_model(FinetuneSettings.load(**options, graphs=graphs, out=tmp_path / str(graphs)))
        return [line["grad_norm"] for line in logged(tmp_path / str(graphs))]

    expected = norms(graphs=False)
    assert not replays
    assert norms(graphs=True) == pytest.approx(expected, rel=1e-3)
    assert len(replays) >= 16


@pytest.mark.launch
def test_two_ranks_that_replay_have_one_processs_gradients(corpus):
    output_of(start(torchrun(ROOT / "tests/workers/replaying.py", "ranks", corpus, ranks=2)))
