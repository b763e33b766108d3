from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import precision_score, recall_score, roc_auc_score
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.functional import cross_entropy

from multicourse.courses.losses import vocabulary_loss
from multicourse.models import fused
from multicourse.pretrain.monitors import detection_scores, score_histogram
from tests.support import compiling_with


@pytest.fixture(params=["pytorch", "fused"])
def kernels(request, monkeypatch):
    monkeypatch.setattr(fused, "serves", lambda _: request.param == "fused")


def assert_is_cross_entropy(logits, **options):
    targets, weights = torch.randint(logits.shape[1], (len(logits),)), torch.randn(len(logits))
    ours = vocabulary_loss(logits.requires_grad_(), targets, **options).losses
    theirs = cross_entropy(logits.float(), targets, reduction="none")
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(losses @ weights, logits) for losses in (ours, theirs)))


@pytest.mark.parametrize(("spread", "dtype"), [(1, torch.float32), (300, torch.float32), (1, torch.bfloat16)])
def test_vocabulary_loss_is_cross_entropy_even_where_probabilities_underflow(kernels, spread, dtype):
    torch.manual_seed(0)
    assert_is_cross_entropy((torch.randn(9, 150) * spread).to(dtype))


def test_a_layers_logits_are_reused_for_their_gradient_and_a_second_backward_pass_is_refused():
    torch.manual_seed(0)
    layer, states, targets = torch.nn.Linear(4, 300), torch.randn(9, 4), torch.randint(300, (9,))
    ours, theirs = vocabulary_loss(layer(states), targets).losses.sum(), cross_entropy(layer(states), targets) * 9
    torch.testing.assert_close(*(torch.autograd.grad(loss, layer.weight, retain_graph=True) for loss in (ours, theirs)))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        ours.backward()


def test_the_compiled_loss_is_whole_graphs_that_a_new_temperature_reuses():
    torch.manual_seed(0)
    logits, uniforms = torch.randn(9, 150), torch.rand(9)
    with compiling_with(counter := CompileCounterWithBackend("aot_eager")):
        assert_is_cross_entropy(logits, compile=True)
        for temperature in (2.0, 1.5):
            drawn = vocabulary_loss(logits, torch.zeros(9).long(), uniforms, temperature, compile=True).samples
            assert torch.equal(drawn, plain_samples(logits, uniforms, temperature))
    assert counter.frame_count == 3


def plain_samples(logits, uniforms, temperature):
    return ((logits.double() / temperature).softmax(1).cumsum(1) <= uniforms[:, None]).sum(1)


def test_samples_follow_the_probabilities_and_never_take_an_impossible_token(kernels):
    uniforms = torch.cat([torch.arange(1000) / 1000 + 1e-4, torch.tensor([0, 1 - 2**-24])])
    logits = torch.tensor([0, 0.5, 0, 0.125, 0.375, 0]).log().expand(1002, 6)
    drawn = vocabulary_loss(logits, torch.ones(1002).long(), uniforms).samples
    assert drawn.bincount(minlength=6).tolist() == [0, 501, 0, 125, 376, 0]


@given(st.integers(1, 700), st.integers(1, 3000), st.floats(0.5, 3), st.integers(0, 99))
def test_chunks_and_blocks_change_neither_loss_nor_sample(vocabulary, chunk, temperature, seed):
    """The larger vocabularies go to our CPU kernels, where those can be built."""
    torch.manual_seed(seed)
    logits, targets, uniforms = 3 * torch.randn(7, vocabulary), torch.randint(vocabulary, (7,)), torch.rand(7)
    with mock.patch("multicourse.courses.losses.CPU_CHUNK", chunk):
        losses, samples = vocabulary_loss(logits, targets, uniforms, temperature)
    torch.testing.assert_close(losses, cross_entropy(logits, targets, reduction="none"))
    assert torch.equal(samples, plain_samples(logits, uniforms, temperature))


def test_a_nan_reaches_the_loss_and_still_gives_a_token(kernels):
    losses, samples = vocabulary_loss(torch.tensor([[0, torch.nan, 0, 0]]), torch.tensor([0]), torch.tensor([0.5]))
    assert losses.isnan()
    assert 0 <= samples < 4


def test_scores_from_summed_histograms_match_scikit_learn():
    torch.manual_seed(0)
    truth, where = torch.rand(40, 50) < 0.15, torch.rand(40, 50) < 0.9
    logits = torch.randn(40, 50) + 1.5 * truth - 1
    histogram = sum(score_histogram(logits[half], truth[half], where[half]) for half in (slice(20), slice(20, 40)))
    truth, logits = truth[where], logits[where]
    assert detection_scores(histogram) == {
        "positive_rate": pytest.approx(truth.float().mean().item()),
        "precision": pytest.approx(precision_score(truth, logits > 0)),
        "recall": pytest.approx(recall_score(truth, logits > 0)),
        "auc": pytest.approx(roc_auc_score(truth, logits), abs=1e-4),
    }


def test_a_constant_discriminator_scores_chance_and_has_no_precision():
    truth = torch.tensor([[True, False, False, False]])
    scores = detection_scores(score_histogram(torch.zeros(1, 4), truth, torch.ones_like(truth)))
    assert scores == {"positive_rate": 0.25, "precision": None, "recall": 0, "auc": 0.5}
