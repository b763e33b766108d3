import pytest
from hypothesis import given
from hypothesis import strategies as st

from multicourse.train.layout import Layout


@given(st.integers(1, 200), st.integers(1, 9), st.integers(0, 40), st.none() | st.integers(1, 40), st.integers(1, 99))
def test_the_ranks_take_each_position_of_a_step_once(batch_size, ranks, fitting, asked, step):
    layout = Layout(ranks, batch_size, 1, "fp32", None).fitted(fitting, asked)
    parts = [part for rank in range(ranks) for part in layout.positions(step, rank)]
    assert [position for part in parts for position in part] == list(range((step - 1) * batch_size, step * batch_size))
    assert 1 <= min(map(len, parts)) <= max(map(len, parts)) == layout.micro_batch_size <= (asked or max(fitting, 2))
    if not asked and batch_size >= ranks:  # stages that join micro-batches need as many on each rank
        assert len(parts) == ranks * layout.micro_batches


def test_a_batch_of_tasks_is_taken_one_at_a_time_on_any_number_of_ranks(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    layout = Layout.of_batch(3)
    assert [layout.positions(1, rank) for rank in (0, 1)] == [[range(1)], [range(1, 2), range(2, 3)]]


@pytest.mark.parametrize(("batch_size", "fitting", "sizes"), [(48, 20, {16}), (64, 30, {16}), (67, 32, {22, 23})])
def test_micro_batches_are_of_one_size_unless_that_would_make_them_tiny(batch_size, fitting, sizes):
    assert set(map(len, Layout.of_batch(batch_size).fitted(fitting).positions(1, 0))) == sizes
