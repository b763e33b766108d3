import os
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from multicourse.io.atomic import DamagedFileError
from multicourse.pretrain.corpus.packing import PackedRows
from multicourse.pretrain.corpus.store import Documents, open_prepared
from tests.pretrain.corpus.prose import prepare, sentences, write_lines
from tests.support import CLS, PAD, SEP


def packed(sizes, length):
    rows = PackedRows(Documents(np.arange(sum(sizes)) + 10, np.cumsum(sizes)), length, CLS, SEP)
    ids, documents = np.full((len(rows), length), PAD), np.zeros((len(rows), length), int)
    for row in range(len(rows)):
        rows.fill(row, ids[row], documents[row])
    return ids, documents


@given(st.lists(st.integers(1, 60), min_size=1, max_size=30), st.integers(8, 40))
def test_every_token_appears_once_in_order_and_framed_with_its_own_document(sizes, length):
    ids, documents = packed(sizes, length)
    assert ids[ids >= 10].tolist() == list(range(10, 10 + sum(sizes)))
    assert np.array_equal(ids == PAD, documents == 0)
    owner = np.repeat(np.arange(len(sizes)), sizes)
    for row, numbers in zip(ids, documents, strict=True):
        assert numbers[0] == 1
        for number in range(1, numbers.max() + 1):
            opening, *text, closing = row[numbers == number]
            assert (opening, closing) == (CLS, SEP)
            assert len({owner[token - 10] for token in text}) == 1


@pytest.mark.parametrize(("shortest", "longest"), [(3, 15), (10, 200), (1000, 5000)])
def test_under_two_percent_is_padding(shortest, longest):
    sizes = np.random.default_rng(0).integers(shortest, longest, 100_000 // longest).tolist()
    assert (packed(sizes, 64)[1] == 0).mean() < 0.02


def test_no_documents_make_no_rows():
    assert len(packed([], 16)[0]) == 0


def test_rows_are_read_from_each_sources_part_of_the_file_and_not_through_the_map(tmp_path):
    texts = [write_lines(tmp_path / f"{seed}.txt", sentences(100, seed)) for seed in (0, 1)]
    prepare(texts, tmp_path / "out", vocab_size=300)
    sources = open_prepared(tmp_path / "out").sources
    for documents in (side for source in sources for side in (source.train, source.held_out)):
        blank = replace(documents, tokens=np.zeros_like(documents.tokens))
        assert blank.stretch(2, len(documents.tokens)).tolist() == documents.tokens[2:].tolist()
    assert len(sources) == 2
    os.truncate(tmp_path / "out" / "train.tokens", 4)
    with pytest.raises(DamagedFileError, match="cut short"):
        sources[1].train.stretch(0, 5)
