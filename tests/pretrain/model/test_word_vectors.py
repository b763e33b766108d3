"""Embeddings that start from the corpus's counts."""

import math
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from multicourse.pretrain.corpus.store import Documents, Source
from multicourse.pretrain.model import word_vectors
from multicourse.pretrain.model.word_vectors import (
    associations,
    leading_directions,
    neighbour_counts,
    start_at_word_vectors,
)
from tests.support import small, stage_of

TEXTS = st.lists(st.lists(st.integers(0, 7), min_size=1, max_size=14), min_size=1, max_size=6)


def source_of(texts, weight=None):
    documents = Documents(np.concatenate(texts).astype(np.uint16), np.cumsum([len(text) for text in texts]))
    return Source("text", weight, documents, documents)


def started(texts, width=8):
    torch.manual_seed(0)
    before = 0.1 * torch.randn(8, width)
    start_at_word_vectors([table := before.clone()], [source_of(texts)], np.bincount(np.concatenate(texts), None, 8))
    return before, table


@given(TEXTS, st.permutations(range(8)))
def test_counts_are_those_of_a_plain_loop(texts, order):
    pairs = Counter(
        (word, context)
        for text in texts
        for here, word in enumerate(text)
        for there, context in enumerate(text)
        if 0 < abs(here - there) <= 4
    )
    with mock.patch.object(word_vectors, "MOST_CONTEXTS", 3):
        counts = neighbour_counts([source_of(texts)], np.array(order[:6]), 8)
    assert counts.tolist() == [[pairs[word, context] for context in order[:3]] for word in order[:6]]


@pytest.mark.parametrize(("weights", "stretches"), [((None, None), [5, 5, 5, 5]), ((1, 3), [2, 3, 8, 7])])
def test_a_large_corpus_is_sampled_from_end_to_end_by_its_weights(monkeypatch, weights, stretches):
    monkeypatch.setattr(word_vectors, "STRETCH", 10)
    monkeypatch.setattr(word_vectors, "MOST_TOKENS", 200)
    sources = [source_of([[2 * own] * 3000, [2 * own + 1] * 3000], weight) for own, weight in enumerate(weights)]
    pairs_in_a_stretch = 2 * (9 + 8 + 7 + 6)
    read = neighbour_counts(sources, np.arange(4), 4).diagonal() / pairs_in_a_stretch
    assert read.tolist() == pytest.approx(stretches, abs=1)
    assert read.sum() == 20


def test_associations_of_a_worked_example():
    # The contexts' counts, 16 and 81, are smoothed to 8 and 27. The first word's 2 to 8 lies between those odds.
    found = associations(torch.tensor([[2.0, 8], [13, 1], [1, 72], [0, 0]]))
    torch.testing.assert_close(found, torch.tensor([[-1, 2], [3, -2], [-1, 2], [0, 0]]) / 4)
    # With even contexts, a word that has 4/7 and 3/7 of two out of three.
    first = associations(torch.tensor([[4.0, 3, 0], [0, 1, 4]]))[0]
    length = math.hypot(math.log(12 / 7), math.log(9 / 7))
    assert first.tolist() == pytest.approx([math.log(12 / 7) / length / 2, math.log(9 / 7) / length / 2, -0.5])


def test_the_directions_span_the_first_singular_vectors_and_do_not_turn_with_rounding():
    torch.manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(size, 12)).Q for size in (50, 20))
    matrix, found = left * torch.tensor([3.0] * 4 + [1.0] * 8) @ right.T, []
    for rounding in (0, 1e-6 * torch.randn(50, 20)):
        torch.manual_seed(1)
        found.append(leading_directions(matrix + rounding, 4))
    torch.testing.assert_close(found[0] @ found[0].T, left[:, :4] @ left[:, :4].T, atol=1e-3, rtol=0)
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)


def test_words_in_the_same_company_start_alike_and_rare_ones_stay():
    before, after = started([[0, 4], [1, 4], [2, 5], [3, 5]] * 5 + [[6, 4]], width=256)
    likeness = torch.cosine_similarity(after[0], after[1:4])
    assert likeness[0] == pytest.approx(word_vectors.COUNTED_SHARE, abs=0.1)
    assert likeness[1:].max() < 0.2
    assert torch.equal(after[6:], before[6:])
    assert after[:6].std() == pytest.approx(0.1, rel=0.1)


@given(TEXTS, st.integers(1, 6))
def test_any_corpus_gives_usable_embeddings(texts, copies):
    lengths = started(texts * copies)[1].norm(dim=1)
    assert ((lengths > 0.01) & (lengths < 1)).all()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"sharing": "tied"}, [True, True]),
        ({"sharing": "disentangled"}, [True, True]),
        ({"sharing": "none", "architecture": "electra", "embedding_width": 8}, [True, True]),
        ({"courses": "mlm"}, [True, True]),
        ({"generator": ...}, [False, True]),
        ({"init_from": ...}, [False, False]),
    ],
)
def test_only_new_tables_start_from_the_counts(corpus, finished_run, changes, expected):
    def tables(**more):
        given = {name: finished_run if value is ... else value for name, value in changes.items()}
        networks = stage_of(small(corpus, **given, **more)).model
        return [own.get_input_embeddings().weight for own in (networks.generator, networks.discriminator)]

    assert [
        not torch.equal(*pair) for pair in zip(tables(), tables(start_at_word_vectors=True), strict=True)
    ] == expected
