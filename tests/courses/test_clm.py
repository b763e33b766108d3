import pytest
import torch
from torch import nn

from multicourse.courses.clm import WordHead
from tests.support import small, stage_of


@pytest.mark.parametrize("schedule", ["full", "split", "mixed"])
def test_it_also_predicts_a_tenth_of_the_uncorrupted_words(corpus, schedule):
    batch = stage_of(small(corpus, courses="rtd,std,itd,clm", schedule=schedule)).batch(range(400), 0)
    view, positions = batch.views["rtd"], batch.auxiliary["clm"].positions
    predicted = positions.written(torch.zeros(len(batch.groups), 400, 24, dtype=torch.bool), positions.valid)
    is_word, uncorrupted = view.course.ordinary(view.corruption.text), view.loss_mask & ~view.corruption.chosen
    assert predicted[0][uncorrupted & is_word].float().mean() == pytest.approx(0.1, abs=0.025)
    assert not predicted[0][uncorrupted & ~is_word].any()
    assert not predicted[-1][batch.views["itd"].corruption.chosen].any()


def test_its_logits_have_aligned_rows_off_the_cpu():
    with torch.device("meta"):
        embedding = nn.Embedding(70, 8)
        logits = WordHead(8, embedding.weight)(torch.empty(5, 8), embedding)
    assert (logits.shape, logits.stride(0)) == ((5, 70), 128)
