import pytest
import torch

from multicourse import NO_TOKEN, Corruption, Sequences
from multicourse.courses.curriculum import BUILT_IN
from multicourse.courses.notebook import Notebook
from multicourse.courses.settings import CourseSettings
from tests.support import TOY_VOCABULARY

RTD, STD, ITD = BUILT_IN
WORDS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", "the", "chef", "cooked", "meal", "a", "thanked"]


def ids(text):
    return torch.tensor([[WORDS.index(word) for word in text.split()]])


def marks(pattern):
    return torch.tensor([[mark == "x" for mark in pattern]])


def corruption(text, chosen, original):
    return Corruption(Sequences(ids(text), torch.ones_like(ids(text))), marks(chosen), original)


def course(kind, **settings):
    return kind(CourseSettings(**settings), TOY_VOCABULARY)


def test_the_authors_chef_example():
    first = corruption("[MASK] chef [MASK] the meal", "x.x..", ids("the chef cooked the meal"))
    sampled = ids("a chef thanked the meal")
    notebook = Notebook(first.text.real, course(RTD).tampered(first, sampled), flagged=marks("..x.x"))

    cells = 1 * notebook.passed + 2 * notebook.missed + 3 * notebook.accused + 4 * notebook.caught
    assert cells.tolist() == [[2, 1, 4, 1, 3]]
    assert notebook.cells().tolist() == [2, 1, 1, 1]
    assert torch.equal(course(RTD).regeneration_input(first, notebook.caught), ids("the chef [MASK] the meal"))
    assert torch.equal(notebook.rediscrimination_input(sampled, first.original), ids("a chef cooked the meal"))
    assert torch.equal(notebook.misjudged, marks("x...x"))


@pytest.mark.parametrize(
    ("settings", "labels", "second_try"),
    [
        ({}, ".x...", "the meal cooked the meal"),
        ({"swap_label": "moved", "mask_swaps_again": True}, ".x..x", "the [MASK] cooked the meal"),
    ],
)
def test_swap_labels_and_second_try(settings, labels, second_try):
    first = corruption("the meal cooked the chef", ".x..x", ids("the chef cooked the meal"))
    swaps = course(STD, **settings)
    assert torch.equal(swaps.tampered(first, ids("the a cooked the meal")), marks(labels))
    assert torch.equal(swaps.regeneration_input(first, marks(".x...")), ids(second_try))


def test_an_insertion_counts_whatever_the_generator_wrote():
    first = corruption("the [MASK] chef", ".x.", torch.tensor([[5, NO_TOKEN, 6]]))
    for word in WORDS:
        assert torch.equal(course(ITD).tampered(first, ids(f"the {word} chef")), marks(".x."))


def test_padding_is_in_no_cell():
    assert Notebook(marks("x...."), marks("..xx."), marks("...xx")).cells().tolist() == [1, 0, 0, 0]
