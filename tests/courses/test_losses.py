from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import precision_score, recall_score, roc_auc_score
from torch.nn.functional import cross_entropy

from multicourse.courses.losses import sample, vocabulary_loss
from multicourse.pretrain.monitors import detection_scores, score_histogram


@pytest.mark.parametrize("spread", [1, 300])
def test_vocabulary_loss_is_cross_entropy_even_where_probabilities_underflow(spread):
    torch.manual_seed(0)
    logits, targets, weights = (torch.randn(9, 50) * spread).requires_grad_(), torch.randint(50, (9,)), torch.rand(9)
    ours, theirs = vocabulary_loss(logits, targets)[0], cross_entropy(logits, targets, reduction="none")
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(losses @ weights, logits) for losses in (ours, theirs)))


def test_samples_follow_the_probabilities_and_never_take_an_impossible_token():
    uniforms = torch.cat([torch.arange(1000) / 1000 + 1e-4, torch.tensor([0, 1 - 2**-24])])
    drawn = sample(torch.tensor([0, 0.5, 0, 0.125, 0.375, 0]).expand(1002, 6), uniforms)
    assert drawn.bincount(minlength=6).tolist() == [0, 501, 0, 125, 376, 0]


@given(st.integers(1, 700), st.integers(1, 3000), st.floats(0.5, 3), st.integers(0, 99))
def test_chunks_and_blocks_change_neither_loss_nor_sample(vocabulary, chunk, temperature, seed):
    torch.manual_seed(seed)
    logits, targets, uniforms = 3 * torch.randn(7, vocabulary), torch.randint(vocabulary, (7,)), torch.rand(7)
    with mock.patch("multicourse.courses.losses.CPU_CHUNK", chunk):
        losses, samples = vocabulary_loss(logits, targets, uniforms, temperature)
    torch.testing.assert_close(losses, cross_entropy(logits, targets, reduction="none"))
    assert torch.equal(samples, ((logits.double() / temperature).softmax(1).cumsum(1) <= uniforms[:, None]).sum(1))


def test_nan_probabilities_still_give_a_token():
    assert 0 <= sample(torch.full((1, 4), torch.nan), torch.tensor([0.5])) < 4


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
