import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from multicourse.courses.rep import repeated
from tests.support import TOY_VOCABULARY, rows_of, small, stage_of

FIRST_WORD = int(TOY_VOCABULARY.is_special.sum())


@given(st.lists(st.lists(st.lists(st.integers(10, 15), min_size=1, max_size=6), max_size=3), min_size=1, max_size=3))
def test_a_repeat_is_one_within_its_document(rows):
    text = rows_of(rows, 24)
    for ids, documents, found in zip(text.ids.tolist(), text.documents.tolist(), repeated(text).tolist(), strict=True):
        words = [word for word in zip(documents, ids, strict=True) if word[0]]
        assert found[: len(words)] == [words.count(word) > 1 for word in words]


@pytest.mark.parametrize(("width", "heads", "init_std"), [(64, 2, 0.08), (256, 4, 0.02)])
def test_a_new_encoder_starts_by_attending_to_repeats(corpus, width, heads, init_std):
    def attention_to_repeats(courses):
        shape = {"layers": 3, "global_every": 2, "width": width, "heads": heads, "init_std": init_std}
        encoder = stage_of(small(corpus, courses=courses, architecture="modernbert", **shape)).model.discriminator
        encoder.set_attn_implementation("eager")
        twice = torch.arange(FIRST_WORD, FIRST_WORD + 20).repeat(1, 2)
        weights = encoder.eval()(twice, output_attentions=True).attentions[0][0].mean(0)
        return weights.diagonal(20).mean().item()

    assert attention_to_repeats("rtd") < 0.05
    assert attention_to_repeats("rtd,rep") > 0.5
