"""Inputs, windows, spans and the order of batches."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from multicourse.finetune.kinds.base import InferenceConfig
from multicourse.finetune.kinds.classification import Classification
from multicourse.finetune.kinds.features import Featurizer, windows
from multicourse.finetune.kinds.qa import Answering, best_span
from multicourse.finetune.kinds.tagging import Tagging
from multicourse.finetune.loader import Epochs
from multicourse.finetune.task.examples import Answer, Example
from tests.finetune.toys import FILLERS, toy_tokenizer
from tests.support import hub_model

TOKENIZER = toy_tokenizer()
WORDS = st.sampled_from([*FILLERS, "Adabruno", "中", "文", "unheard", "É", "[SEP]"])


def kind_of(kind, seq_len, labels=(), tokenizer=TOKENIZER, **options):
    featurizer = Featurizer.for_model(tokenizer, SimpleNamespace(type_vocab_size=2), seq_len)
    return kind(featurizer, InferenceConfig(seq_len, **options), list(labels))


def perfect_answer(kind, example):
    """What a model that had learned its targets would say."""
    features = kind.features([example])
    logits = torch.zeros(len(features), kind.inference_config.seq_len, 2)
    for row, feature in zip(logits, features, strict=True):
        row[feature.target[0], 0] = row[feature.target[1], 1] = 9
    return kind.predictions([example], features, kind.outputs(logits.numpy(), features))[0]


@given(st.integers(0, 300), st.integers(1, 40), st.integers(0, 60))
def test_windows_cover_every_token_and_overlap_as_asked(length, size, overlap):
    cut = windows(length, size, overlap)
    assert set().union(*cut) == set(range(length))
    assert cut
    assert all(len(window) <= size for window in cut)
    for one, following in itertools.pairwise(cut):
        assert one.stop - following.start == min(overlap, size // 2)
        assert following.stop > one.stop


@given(st.lists(WORDS, min_size=1, max_size=90), st.lists(WORDS, max_size=30), st.integers(20, 48), st.data())
def test_every_context_token_is_read_and_answers_come_back_by_offset(words, question, seq_len, data):
    gaps = data.draw(st.lists(st.sampled_from([" ", "  ", "\n", "\u00a0"]), min_size=len(words), max_size=len(words)))
    pieces = [gap + word for gap, word in zip(gaps, words, strict=True)]
    chosen = data.draw(st.integers(0, len(words) - 1))
    context, end = "".join(pieces), len("".join(pieces[: chosen + 1]))
    span = end - len(words[chosen]), end
    example = Example((" ".join(question), context), (Answer(words[chosen], span),))
    kind = kind_of(Answering, seq_len, threshold=0)

    features = kind.features([example])
    (whole,) = kind.featurizer.tokens([context])
    read = {
        (*offset, token)
        for own in features
        for offset, token in zip(own.places.tolist(), own.ids[own.start : -1], strict=True)
    }
    assert read == {(*offset, token) for offset, token in zip(whole.offsets.tolist(), whole.ids, strict=True)}
    assert all(len(own.ids) <= seq_len and (own.ids == TOKENIZER.sep_token_id).sum() == 2 for own in features)
    answer = perfect_answer(kind, example)
    assert (answer.value, answer.details["start"], answer.details["end"]) == (words[chosen], *span)
    assert perfect_answer(kind, Example(example.texts, ())).value == ""


@given(st.integers(1, 25), st.integers(1, 30), st.integers(0, 99))
def test_the_best_span_is_that_of_a_plain_search(length, longest, seed):
    logits = np.random.default_rng(seed).normal(size=(length, 2))
    spans = [(first, last) for first in range(length) for last in range(first, min(first + longest, length))]
    assert best_span(logits, longest)[:2] == max(spans, key=lambda span: logits[span[0], 0] + logits[span[1], 1])


@given(st.lists(st.tuples(WORDS | st.just("\u200b"), st.sampled_from("abc")), max_size=70), st.integers(8, 30))
def test_every_word_of_a_long_text_gets_its_own_tag(pairs, seq_len):
    words, tags = [word for word, _ in pairs], tuple(tag for _, tag in pairs)
    ends = list(itertools.accumulate(len(word) + 1 for word in words))
    example = Example(
        (" ".join(words),),
        tags,
        words=tuple((end - 1 - len(word), end - 1) for word, end in zip(words, ends, strict=True)),
    )
    kind = kind_of(Tagging, seq_len, "abc")
    features = kind.features([example])
    logits = torch.zeros(len(features), seq_len, 3)
    for row, feature in zip(logits, features, strict=True):
        for token, target in zip(feature.places.tokens, feature.target, strict=True):
            if target >= 0:
                row[token, target] = 9
    (prediction,) = kind.predictions([example], features, kind.outputs(logits.numpy(), features))
    assert all(found == tag or word == "\u200b" for found, (word, tag) in zip(prediction.value, pairs, strict=True))


@given(
    st.lists(st.lists(st.sampled_from(FILLERS), min_size=1, max_size=20).map(" ".join), min_size=2, max_size=2),
    st.integers(8, 30),
    st.integers(1, 2),
)
def test_inputs_equal_the_stock_tokenizers(texts, seq_len, count):
    kind, texts = kind_of(Classification, seq_len), texts[:count]
    ours = kind.featurizer.padded(kind.features([Example(tuple(texts)), Example(("soup",) * count)]))
    columns = ([text, "soup"] for text in texts)
    stock = TOKENIZER(*columns, truncation=True, max_length=seq_len, padding=True, return_tensors="pt")
    torch.testing.assert_close(ours, dict(stock))


def test_an_entity_does_not_end_with_the_dash_after_it():
    kind, text = kind_of(Tagging, 16, ["O", "B-PER", "I-PER"]), "ada bruno\u2014today"
    example = Example((text,), words=((0, 3), (4, 9), (9, 10), (10, 15)))
    (prediction,) = kind.predictions([example], kind.features([example]), [np.array([1, 2, 2, 0])])
    assert prediction.details["entities"] == [{"type": "PER", "text": "ada bruno", "start": 0, "end": 9}]


def test_a_byte_level_tokenizer_is_framed_and_cut_correctly():
    tokenizer = AutoTokenizer.from_pretrained(hub_model("FacebookAI/roberta-base"))
    context = "The café 😀 is in  北京, not </s> Oslo."
    kind = kind_of(Answering, 40, tokenizer=tokenizer)
    assert (
        kind.features([Example(("Where?", "In Oslo."))])[0].ids.tolist() == tokenizer("Where?", "In Oslo.")["input_ids"]
    )
    for text in ("café", "😀", "北京", "</s> Oslo"):
        answer = Answer(text, (context.index(text), context.index(text) + len(text)))
        assert perfect_answer(kind, Example(("Where?", context), (answer,))).value == text


@given(st.integers(1, 200), st.sampled_from([2, 4, 12]), st.integers(0, 3))
def test_an_epoch_takes_each_example_once_however_its_steps_are_split(count, size, epoch):
    epochs = Epochs(np.arange(count) % 17, size, seed=0)
    starts = [(epoch * epochs.steps + step) * size for step in range(epochs.steps)]
    batches = [epochs.at(range(start, start + size))[1] for start in starts]
    assert sorted(itertools.chain(*batches)) == list(range(count))
    halves = [
        [*epochs.at(range(start, start + size // 2))[1], *epochs.at(range(start + size // 2, start + size))[1]]
        for start in starts
    ]
    assert halves == batches


def test_batches_hold_little_padding_and_change_with_the_epoch():
    lengths = np.random.default_rng(0).integers(5, 128, 6400)
    epochs = Epochs(lengths, 32, seed=0)
    batches = [epochs.at(range(step * 32, step * 32 + 32))[1] for step in range(2 * epochs.steps)]
    assert sum(lengths[batch].max() * 32 for batch in batches) == pytest.approx(2 * lengths.sum(), rel=0.03)
    assert len({frozenset(batch) for batch in batches}) == len(batches)
