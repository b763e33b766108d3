from collections import defaultdict

import numpy as np
import pytest
import torch

from multicourse import Draws, PretrainSettings, Sequences
from multicourse.courses.rtd import ReplacedTokenDetection
from multicourse.courses.sequences import vocabulary_of
from multicourse.courses.settings import CourseSettings
from multicourse.models.tokenization import load_tokenizer
from multicourse.pretrain.corpus.vocabulary import train_tokenizer
from tests.support import TOY_VOCABULARY, hub_model, stories

TEXT = "the gardener repainted boats, and a sailor forgot unwatched lighthouses."


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram", "FacebookAI/roberta-base"])
def test_whole_words_are_the_tokenizers_own_words(kind):
    if "/" in kind:
        tokenizer = load_tokenizer(hub_model(kind))
    else:
        size = 300 if kind == "bpe" else 70
        tokenizer = train_tokenizer([*stories(50), "yes, no"], PretrainSettings(tokenizer_kind=kind, vocab_size=size))
    encoding, rows = tokenizer(TEXT), 200
    ids = torch.tensor(encoding.input_ids).repeat(rows, 1)
    course = ReplacedTokenDetection(PretrainSettings(whole_words=True, mask_rate=0.3), vocabulary_of(tokenizer))
    draws = Draws(np.arange(rows, dtype=np.uint64), ids.shape[1])
    chosen = course.corrupt(Sequences(ids, torch.ones_like(ids)), draws).chosen

    # Positions that are always chosen together are one word.
    found, expected = defaultdict(list), defaultdict(list)
    for place, word in enumerate(encoding.word_ids()):
        found[tuple(chosen[:, place].tolist())].append(place)
        expected[word].append(place)
    assert max(len(places) for word, places in expected.items() if word is not None) > 1
    assert list(found.values()) == list(expected.values())


def test_a_course_finds_ordinary_tokens_on_any_device():
    """`tampered` and `regeneration_input` get tensors on the GPU, whose indices cannot index a table on the CPU."""
    ids = torch.empty(2, 8, dtype=torch.long, device="meta")
    course = ReplacedTokenDetection(CourseSettings(), TOY_VOCABULARY)
    assert course.ordinary(Sequences(ids, ids)).device == ids.device
