from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from multicourse.randomness import hashed, shuffled
from multicourse.train.order import DataOrder


def test_the_hash_is_splitmix64():
    # The generator's published first output for seed 0. Stored runs depend on these numbers.
    assert hashed(0).tolist() == [0xE220A8397B1DCDAF]


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1))
def test_a_shuffle_is_a_permutation(size, key):
    assert sorted(shuffled(np.arange(size), size, key)) == list(range(size))


def test_a_shuffle_is_well_mixed():
    items = shuffled(np.arange(5000), 5000, 7)
    assert abs(np.corrcoef(items, np.arange(5000))[0, 1]) < 0.05
    assert abs(np.corrcoef(items[1:], items[:-1])[0, 1]) < 0.05


@given(st.lists(st.integers(1, 40), min_size=1, max_size=4), st.integers(0, 5))
def test_without_weights_an_epoch_holds_every_row_once(sizes, epoch):
    examples = DataOrder(sizes, None, 0).examples(range(epoch * sum(sizes), (epoch + 1) * sum(sizes)))
    assert sorted(examples) == [(source, row, epoch) for source, size in enumerate(sizes) for row in range(size)]


def test_weights_set_the_shares_and_no_row_repeats_within_its_epoch():
    examples = DataOrder([30, 5000], [3, 1], 0).examples(range(20_000))
    assert Counter(example.source for example in examples) == {0: 15_000, 1: 5_000}
    assert sum(example.source for example in examples[:1000]) == pytest.approx(250, abs=50)
    assert len(set(examples)) == len(examples)


def test_a_far_position_needs_no_earlier_one():
    order, far = DataOrder([10**11, 10**10], [1, 1], 3), 10**13
    assert order.examples(range(far, far + 8))[4:] == order.examples(range(far + 4, far + 8))
