import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ortho_group
from sklearn.cross_decomposition import CCA
from transformers import AutoModel

from multicourse import InputError, SimilaritySettings, compare_layers
from multicourse.analysis.similarity import Activations, similarities
from multicourse.cli import main
from tests.finetune.toys import intents, reviews, toy_tokenizer, write_encoder, write_rows


def alike(one, other):
    return similarities(Activations.from_vectors(one), Activations.from_vectors(other), seed=0)


def related(seed, rows=200):
    chance = np.random.default_rng(seed)
    one = chance.normal(size=(rows, 6)) * np.arange(1, 7)
    return one, one[:, :3] @ chance.normal(size=(3, 4)) + 2 * chance.normal(size=(rows, 4))


def plain_cka(one, other):
    """By equation 5 of Song et al. (2012), on the Gram matrices."""

    def hsic(first, second):
        first, second = (own @ own.T - np.diag((own**2).sum(1)) for own in (first, second))
        rows = len(first)
        total = first.sum() * second.sum() / ((rows - 1) * (rows - 2))
        return np.trace(first @ second) + total - 2 / (rows - 2) * (first @ second).sum()

    return hsic(one, other) / np.sqrt(hsic(one, one) * hsic(other, other))


def test_cca_is_scikit_learns_and_cka_the_papers():
    one, other = related(0)
    pairs = zip(*(own.T for own in CCA(4, max_iter=5000, tol=1e-12).fit_transform(one, other)), strict=True)
    found = alike(one, other)
    assert found["cca"] == pytest.approx(np.mean([np.corrcoef(*pair)[0, 1] for pair in pairs]), abs=1e-4)
    assert found["cka"] == pytest.approx(plain_cka(one, other))


@given(st.integers(0, 999), st.floats(0.01, 100), st.floats(-10, 10))
def test_cka_ignores_rotation_scale_and_shift_and_cca_any_invertible_map(seed, scale, shift):
    one, other = related(seed)
    turned, before = scale * (one @ ortho_group.rvs(6, random_state=seed) + shift), alike(one, other)
    assert alike(turned, other) == pytest.approx(before, abs=1e-6) == alike(one, other)
    stretched = alike(one * np.array([30, 1, 1, 1, 1, 0.1]), one)
    assert (stretched["cca"], stretched["cka"] < 0.9) == (pytest.approx(1), True)


def test_noise_scores_as_its_shuffle_does_and_a_constant_not_at_all():
    one, other = np.random.default_rng(0).normal(size=(2, 320, 64))
    found = alike(one, other)
    assert (found["cca"], found["cka"]) == pytest.approx((found["shuffled_cca"], 0), abs=0.03)
    assert set(alike(one, np.full((320, 4), 0.1, np.float32)).values()) == {None}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("text") / "text.csv", reviews(200))


def test_layers_are_those_of_stock_transformers_matched_by_depth(encoder, text, tmp_path, capsys):
    deeper = write_encoder(tmp_path / "deeper", seed=1, num_hidden_layers=2)
    command = ["similarity", str(encoder), str(deeper), "--text", str(text), "--precision", "fp32"]
    assert main([*command, "--json"]) == 0
    layers = json.loads(capsys.readouterr().out)["layers"]
    assert [(own["layer"], own["other_layer"]) for own in layers] == [(0, 0), (1, 1), (1, 2)]
    inputs = [toy_tokenizer()(own, return_tensors="pt") for own in {row["text"] for row in reviews(200)}]
    with torch.no_grad():
        tops = [
            np.array([model(**own).last_hidden_state[0].mean(0).double().numpy() for own in inputs])
            for model in map(AutoModel.from_pretrained, (encoder, deeper))
        ]
    assert layers[-1]["cka"] == pytest.approx(plain_cka(*tops), abs=1e-4)
    assert main(command) == 0
    assert "1 and 2" in capsys.readouterr().out


def test_an_inner_loop_changes_only_what_it_may(encoder, tmp_path):
    data, shape = write_rows(tmp_path / "intents.csv", intents(360)), {"ways": 3, "shots": 2, "episodes": 2}
    options = {"inner_steps": 20, "inner_lr": 0.01, "freeze": "embeddings", "precision": "fp32"}
    frozen, adapted = compare_layers(SimilaritySettings(models=encoder, data=data, **shape, **options))["layers"]
    assert (frozen["cca"], frozen["cka"]) == pytest.approx((1, 1))
    assert adapted["shuffled_cka"] < adapted["cka"] < 0.9999


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"sample": 159}, "too few for a width of 32"), ({"shots": 2}, "for an inner loop"), ({"text": []}, "required")],
)
def test_what_would_mislead_is_refused(encoder, text, changes, message):
    with pytest.raises(InputError, match=message):
        compare_layers(SimilaritySettings(**{"models": [encoder, encoder], "text": text} | changes))
