import pytest

from multicourse.errors import InputError
from multicourse.pretrain.corpus import split
from tests.pretrain.corpus.prose import ids_of, opened, sentences, write_lines


def sides(tmp_path, vocabulary, *sources, **options):
    paths = [write_lines(tmp_path / f"{index}.txt", lines) for index, lines in enumerate(sources)]
    corpus = opened(paths, tokenizer=vocabulary, **options)
    return [(ids_of(source.train), ids_of(source.held_out)) for source in corpus.sources]


def size(documents):
    return sum(map(len, documents))


@pytest.mark.parametrize(("total", "held"), [(1000, 100), (10**6, 25_000), (10**8, 10**6), (10**11, 5 * 10**6)])
def test_the_default_share(total, held):
    assert split.target_tokens(total, None) == held


def test_the_share_is_met_whatever_the_order_or_the_chunks(tmp_path, vocabulary, monkeypatch):
    lines = sentences(2000)
    [(train, held)] = sides(tmp_path, vocabulary, lines, held_out_share=0.05)
    assert size(held) / size(train + held) == pytest.approx(0.05, abs=0.001)
    monkeypatch.setattr(split, "DOCUMENTS_AT_ONCE", 37)
    monkeypatch.setattr(split, "BLOCK_BYTES", 16)
    [(reversed_train, reversed_held)] = sides(tmp_path / "reversed", vocabulary, lines[::-1], held_out_share=0.05)
    assert (reversed_train[::-1], reversed_held[::-1]) == (train, held)


def test_copies_land_on_one_side_even_across_sources(tmp_path, vocabulary):
    lines = sentences(200)
    (train, held), (other_train, other_held) = sides(tmp_path, vocabulary, lines * 2, lines + ["the cook ."] * 2000)
    assert held
    assert set(train + other_train).isdisjoint(held + other_held)
    assert size(held + other_held) < 0.15 * size(train + other_train)


def test_among_a_few_books_a_whole_one_is_held_out(tmp_path, vocabulary):
    books = [" ".join(sentences(100, seed)) for seed in range(6)]
    [(train, held)] = sides(tmp_path, vocabulary, books)
    assert (len(train), len(held)) == (5, 1)


@pytest.mark.parametrize("copies", [1, 50])
def test_a_lone_document_gives_its_end(tmp_path, vocabulary, capsys, copies):
    [(train, [tail])] = sides(tmp_path, vocabulary, [" ".join(sentences(100))] * copies)
    assert len(train) == copies
    assert 0 < len(tail) <= len(train[0])
    assert len(train[0] + tail) == len(" ".join(sentences(100)).split()) + 100
    assert "end of each source's longest" in capsys.readouterr().err


def test_no_source_is_left_without_training_text(tmp_path, vocabulary):
    assert all(train for train, _ in sides(tmp_path, vocabulary, *([line] for line in sentences(40)), sentences(40, 1)))


def test_one_token_is_too_little(tmp_path, vocabulary):
    with pytest.raises(InputError, match="too few"):
        sides(tmp_path, vocabulary, ["cook"])
