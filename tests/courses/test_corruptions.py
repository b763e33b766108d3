from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from multicourse import NO_TOKEN, Draws
from multicourse.courses.curriculum import BUILT_IN
from multicourse.courses.settings import CourseSettings
from multicourse.randomness import hashed
from tests.support import CLS, MASK, PAD, SEP, TOY_VOCABULARY, UNK, clean_rows, rows_of

RTD, STD, ITD = BUILT_IN
rates = st.floats(0.05, 0.5)
seeds = st.integers(0, 2**32)


def corrupt(course, clean, seed=0, rows=None, **settings):
    keys = hashed(seed, np.arange(len(clean)) if rows is None else rows)
    return course(CourseSettings(**settings), TOY_VOCABULARY).corrupt(clean, Draws(keys, clean.ids.shape[1]))


def documents_of(text):
    for row in range(len(text)):
        for number in range(1, int(text.documents[row].max()) + 1):
            yield row, text.documents[row] == number


def full_rows(count=2000, words=100):
    return rows_of([[range(100, 100 + words)]], words + 2)[torch.zeros(count, dtype=torch.long)]


@given(clean_rows(), rates, seeds)
def test_rtd_masks_only_its_share_of_each_document(clean, rate, seed):
    result = corrupt(RTD, clean, seed, mask_rate=rate)
    changed = result.text.ids != clean.ids
    assert torch.equal(result.original, clean.ids)
    assert (result.text.ids[changed] == MASK).all()
    assert result.chosen[changed].all()
    assert (clean.ids[result.chosen] >= 100).all()
    for row, inside in documents_of(clean):
        words, chosen = int(inside.sum()) - 2, int(result.chosen[row, inside].sum())
        assert abs(chosen - max(1, words * rate)) <= 0.501


def test_rtd_chooses_evenly_and_leaves_15_percent_of_its_choices_unmasked():
    clean = full_rows()
    result = corrupt(RTD, clean)
    assert result.chosen.float().mean(0)[1:-1].tolist() == pytest.approx([0.15] * 100, abs=0.03)
    assert (result.text.ids == MASK).sum() / result.chosen.sum() == pytest.approx(0.85, abs=0.01)


@given(clean_rows(), seeds)
def test_whole_word_masking_never_takes_part_of_a_word(clean, seed):
    result = corrupt(RTD, clean, seed, whole_words=True, mask_rate=0.4)
    continues = (clean.ids[:, 1:] % 3 == 0) & (clean.ids[:, 1:] >= 100) & (clean.ids[:, :-1] >= 100)
    for picked in (result.chosen, result.text.ids == MASK):
        assert torch.equal(picked[:, 1:][continues], picked[:, :-1][continues])


@pytest.mark.parametrize("tokens", [range(100, 200), [102] * 100], ids=["short words", "no spaces"])
def test_whole_word_masking_keeps_the_rate(tokens):
    chosen = corrupt(RTD, rows_of([[tokens]] * 300, 102), whole_words=True).chosen
    assert chosen.sum(1).float().mean() == pytest.approx(15, abs=1.1)


@given(clean_rows(), rates, seeds)
def test_std_moves_every_chosen_token_within_its_document(clean, rate, seed):
    result = corrupt(STD, clean, seed, swap_rate=rate)
    assert torch.equal(result.text.ids != clean.ids, result.chosen)
    assert (clean.ids[result.chosen] >= 100).all()
    for row, inside in documents_of(clean):
        words, chosen = int(inside.sum()) - 2, int(result.chosen[row, inside].sum())
        assert sorted(result.text.ids[row, inside]) == sorted(clean.ids[row, inside])
        assert abs(chosen - (max(2, words * rate) if words > 1 else 0)) <= 0.501


def test_std_reaches_every_pair():
    result = corrupt(STD, full_rows(3000, words=4))
    pairs = Counter(map(tuple, result.text.ids.tolist()))
    assert list(pairs.values()) == pytest.approx([500] * 6, abs=70)


@given(clean_rows(), rates, seeds)
def test_itd_keeps_the_text_in_order_and_closes_every_document(clean, rate, seed):
    result = corrupt(ITD, clean, seed, insert_rate=rate)
    assert result.text.ids.shape == clean.ids.shape
    assert torch.equal(result.text.ids == MASK, result.chosen)
    assert torch.equal(result.original == NO_TOKEN, result.chosen)
    assert torch.equal(result.text.ids == PAD, ~result.text.real)
    assert result.chosen.any(dim=1).all()
    for row, inside in documents_of(result.text):
        opening, *middle, closing = result.text.ids[row, inside].tolist()
        assert (opening, closing) == (CLS, SEP)
        assert max(middle) >= 100
        assert not {CLS, SEP} & set(middle)
    for before, after in zip(clean.ids, result.text.ids, strict=True):
        words, kept = before[before >= 100].tolist(), after[after >= 100].tolist()
        assert kept == words[: len(kept)]
        if (before == PAD).sum() >= len(words) * rate + 1:
            assert kept == words


def test_itd_inserts_15_tokens_per_100_that_it_keeps():
    result = corrupt(ITD, full_rows(10))
    assert result.chosen.sum() / (result.text.ids >= 100).sum() == pytest.approx(0.15, abs=0.005)


@pytest.mark.parametrize("course", [RTD, STD])
def test_special_tokens_inside_a_document_are_never_chosen(course):
    assert not corrupt(course, rows_of([[[UNK] * 10]], 12)).chosen.any()


@pytest.mark.parametrize("course", BUILT_IN)
def test_a_row_of_padding_stays_as_it_is(course):
    result = corrupt(course, rows_of([[]], 10))
    assert not result.chosen.any()
    assert (result.text.ids == PAD).all()


@pytest.mark.parametrize("course", BUILT_IN)
@given(clean=clean_rows(), seed=seeds)
def test_a_row_is_corrupted_the_same_alone_as_in_a_batch(course, clean, seed):
    together = corrupt(course, clean, seed)
    for row in range(len(clean)):
        alone = corrupt(course, clean[row : row + 1], seed, rows=[row])
        assert torch.equal(alone.text.ids[0], together.text.ids[row])
        assert torch.equal(alone.chosen[0], together.chosen[row])
