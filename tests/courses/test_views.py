import torch
from hypothesis import given
from hypothesis import strategies as st

from multicourse.courses.views import PaddedIndex, bucket_for


@given(st.integers(1, 5), st.integers(1, 40), st.floats(0, 1), st.booleans(), st.integers(0, 99))
def test_spots_read_and_write_as_a_mask_does(rows, length, share, static_shapes, seed):
    where = torch.rand(rows, length, generator=torch.Generator().manual_seed(seed)) < share
    ids = torch.arange(rows * length).view(rows, length)
    positions = PaddedIndex.from_mask(where, bucket_for(where) if static_shapes else None)
    assert positions.read(ids)[positions.valid].tolist() == ids[where].tolist()
    assert len(set(positions.index.tolist())) == len(positions) > 0
    assert torch.equal(positions.written(ids, -1 - positions.read(ids)), torch.where(where, -1 - ids, ids))


def test_the_usual_rates_share_one_bucket():
    assert {bucket_for(torch.arange(2048) < count) for count in (0, 250, 307, 384)} == {384}
    assert [bucket_for(torch.arange(2048) < count) for count in (385, 2048)] == [512, 2048]
