import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from multicourse import NO_TOKEN, Draws
from multicourse.courses.curriculum import BUILT_IN
from multicourse.courses.mlm import MaskedLanguageModelling
from multicourse.courses.rtd import ReplacedTokenDetection
from multicourse.courses.schedules import full, mixed, rows_to_correct, split
from multicourse.courses.settings import CourseSettings
from multicourse.randomness import hashed
from tests.support import MASK, TOY_VOCABULARY, clean_rows, rows_of

MANY = rows_of([[list(range(100, 226))]] * 600, 128)


def assigned(schedule, clean, seed=0, courses=BUILT_IN, first=0):
    keys = hashed(seed, first + np.arange(len(clean)))
    taught = [course(CourseSettings(), TOY_VOCABULARY) for course in courses]
    groups = schedule(taught, clean, lambda name: Draws(hashed(keys, name), clean.ids.shape[1]))
    return [view for group in groups for view in group]


def parts(view, rows=slice(None)):
    corruption = view.corruption
    return [
        part[rows].tolist()
        for part in (corruption.text.ids, corruption.text.documents, corruption.chosen, corruption.original)
    ]


@given(clean_rows(), st.integers(0, 99))
def test_split_gives_each_row_one_course_as_full_would(clean, seed):
    shares = assigned(split, clean, seed)
    assert torch.equal(sum(view.loss_mask.int() for view in shares), shares[0].corruption.text.real.int())
    for view, whole in zip(shares, assigned(full, clean, seed), strict=True):
        mine = view.loss_mask.any(dim=1)
        assert parts(view, mine) == parts(whole, mine)
        assert not view.corruption.chosen[~mine].any()


@given(clean_rows(), st.integers(0, 99))
def test_mixed_corruptions_never_touch_or_judge_each_other(clean, seed):
    shares = assigned(mixed, clean, seed)
    text, original = shares[0].corruption.text, shares[0].corruption.original
    masked, swapped, inserted = chosen = [view.corruption.chosen for view in shares]
    anywhere = masked | swapped | inserted
    assert torch.equal(sum(view.int() for view in chosen), anywhere.int())
    assert torch.equal(text.ids[~anywhere], original[~anywhere])
    assert torch.equal(inserted, original == NO_TOKEN)
    assert (text.ids[inserted] == MASK).all()
    assert ((text.ids == MASK) | (text.ids == original))[masked].all()
    assert (text.ids != original)[swapped].all()
    for row in range(len(clean)):
        assert sorted(text.ids[row, swapped[row]].tolist()) == sorted(original[row, swapped[row]].tolist())
        kept = original[row][original[row] >= 100].tolist()
        assert kept == clean.ids[row][clean.ids[row] >= 100].tolist()[: len(kept)]
    for view, mine in zip(shares, chosen, strict=True):
        assert torch.equal(view.loss_mask, text.real & ~(anywhere & ~mine))


@pytest.mark.parametrize("schedule", [split, mixed])
def test_each_course_gets_a_third_of_its_tokens(schedule):
    for view, whole in zip(assigned(schedule, MANY), assigned(full, MANY), strict=True):
        assert view.corruption.chosen.sum() / whole.corruption.chosen.sum() == pytest.approx(1 / 3, abs=0.05)


@pytest.mark.parametrize("schedule", [split, mixed])
@given(clean=clean_rows(), seed=st.integers(0, 99), course=st.sampled_from(BUILT_IN))
def test_a_row_does_not_depend_on_its_batch_and_one_course_not_on_its_schedule(schedule, clean, seed, course):
    alone = assigned(schedule, clean[-1:], seed, first=len(clean) - 1)
    assert list(map(parts, alone)) == [parts(view, slice(-1, None)) for view in assigned(schedule, clean, seed)]
    assert parts(*assigned(schedule, clean, seed, [course])) == parts(*assigned(full, clean, seed, [course]))


@given(st.integers(0, 10**9), st.integers(1, 64), st.floats(0.01, 1))
def test_every_micro_batch_corrects_its_share(start, rows, share):
    count = rows_to_correct(range(start, start + rows), share).sum()
    assert math.floor(rows * share - 1e-6) <= count <= math.ceil(rows * share + 1e-6)


def test_the_baseline_masks_as_bert_does():
    masked = assigned(full, MANY, courses=[MaskedLanguageModelling])[0].corruption
    shown, original = masked.text.ids[masked.chosen], masked.original[masked.chosen]
    shares = [part.float().mean().item() for part in (masked.chosen, shown == MASK, shown == original)]
    assert shares == pytest.approx([0.15, 0.8, 0.1], abs=0.01)
    assert shown[shown != MASK].min() >= 5
    assert torch.equal(masked.text.ids[~masked.chosen], MANY.ids[~masked.chosen])


class Unblendable(ReplacedTokenDetection):
    name, rate_setting = "mine", ""


@given(clean_rows(), st.integers(0, 99))
def test_under_mixed_a_course_without_a_rate_gets_a_copy_and_leaves_the_others_as_they_were(clean, seed):
    expected = [*assigned(mixed, clean, seed), *assigned(full, clean, seed, [Unblendable])]
    assert list(map(parts, assigned(mixed, clean, seed, [*BUILT_IN, Unblendable]))) == list(map(parts, expected))
