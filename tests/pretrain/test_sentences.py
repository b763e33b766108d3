"""Continuing a sentence encoder."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cosine_similarity
from transformers import AutoModel, AutoTokenizer

from multicourse import Draws, InputError, PretrainSettings, load_predictor, pretrain_encoder
from multicourse.courses.neighbours import NeighbourSmoothing, smoothed
from multicourse.models.pooling import Pooling
from multicourse.pretrain.corpus.packing import sample_texts
from multicourse.pretrain.corpus.store import Documents, Source
from multicourse.pretrain.model.vectors import ServedVectors, all_vectors
from multicourse.pretrain.sentences import SentenceTraining
from tests.pretrain.starts import write_labelled
from tests.support import (
    TOY_VOCABULARY,
    assert_identical,
    assert_same_training,
    clean_rows,
    fresh_start,
    on_two_ranks,
    small,
    small_flags,
    stop_after,
)

SMOOTHING = {"recipe": "default", "seq_len": 40}


@pytest.fixture
def encoder(saved):
    folder = saved("bert", AutoModel, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    Pooling.mean(16, 40).write(folder)
    return folder


def test_a_target_is_the_text_and_its_ten_neighbours_by_their_cubed_cosines():
    vectors = torch.randn(30, 4, generator=torch.Generator().manual_seed(0)) + 1
    units = [vector / vector.norm() for vector in vectors]
    centre = sum(units) / 30
    for own, target in enumerate(smoothed(vectors, vectors)):
        cosines = {at: cosine_similarity(units[own] - centre, units[at] - centre, 0) for at in range(30) if at != own}
        nearest = sorted(cosines, key=cosines.get)[-10:]
        total = units[own] + sum(max(cosines[at], 0) ** 3 * units[at] for at in nearest) / 4
        torch.testing.assert_close(target, total / total.norm() * vectors[own].norm())


@given(clean_rows())
def test_dropping_keeps_the_order_and_the_special_tokens(clean):
    draws = Draws(np.arange(len(clean), dtype=np.uint64), clean.ids.shape[1])
    text = NeighbourSmoothing(PretrainSettings(), TOY_VOCABULARY).corrupt(clean, draws).text
    for row, documents in enumerate(clean.documents):
        for number in range(1, int(documents.max()) + 1):
            before, after = (
                clean.ids[row, documents == number].tolist(),
                text.ids[row, text.documents[row] == number].tolist(),
            )
            assert after == [token for token in before if token in after or token < 5]
            assert after == before or len(before) >= 6
    assert (text.real.long().diff(dim=1) <= 0).all()


@given(st.lists(st.integers(1, 40), min_size=1, max_size=20), st.integers(1, 12), st.integers(1, 500))
def test_a_sample_has_distinct_pieces_of_documents_and_enough_tokens(sizes, longest, tokens):
    side = Documents(np.arange(sum(sizes)), np.cumsum(sizes))
    empty = Documents(np.arange(0), np.arange(0))
    pieces = {
        tuple(side[at][start : start + longest]) for at, size in enumerate(sizes) for start in range(0, size, longest)
    }
    sources = [Source("full", None, empty, side), Source("empty", None, side, empty)]
    found = list(map(tuple, sample_texts(sources, longest, tokens, held_out=True)))
    assert len(set(found) & pieces) == len(found)
    assert min(tokens, sum(sizes)) <= sum(map(len, found)) < tokens + longest


@pytest.mark.parametrize("by_first_token", [False, True])
@torch.no_grad()
def test_the_loss_is_each_texts_distance_in_stock_transformers(corpus, encoder, by_first_token):
    (encoder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": "cls" if by_first_token else "mean"}))
    settings = small(corpus, init_from=encoder, courses="neighbours", **SMOOTHING)
    opened, networks = fresh_start(settings)
    stage, stock = SentenceTraining(networks, opened.sources, settings), AutoModel.from_pretrained(encoder)

    def vectors(text):
        masks = [(row, own == number) for row, own in enumerate(text.documents) for number in range(1, own.max() + 1)]
        states = [stock(text.ids[row, mask][None]).last_hidden_state[0] for row, mask in masks]
        return torch.stack([each[0] if by_first_token else each.mean(0) for each in states])

    (batch,) = stage.held_out_batches(1000, 0, 1)
    found, targets = vectors(batch.text), smoothed(vectors(batch.text), vectors(stage._train.text))
    assert batch.text.documents.max() > 1
    assert batch.counts == {"neighbours": len(found)}
    expected = (((found - targets).norm(dim=1) / targets.norm(dim=1)) ** 2).sum()
    torch.testing.assert_close(stage.forward(batch, measure=False).losses["neighbours"], expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("engine", [{}, {"deepspeed": "zero3", "precision": "bf16"}], ids=["plain", "zero3"])
def test_it_stays_a_sentence_encoder_and_resumes_without_its_start(corpus, encoder, tmp_path, engine):
    write_labelled(file := tmp_path / "check.csv")
    settings, pooling = small(corpus, init_from=encoder, check=file, **SMOOTHING, **engine), Pooling.read(str(encoder))
    whole = pretrain_encoder(settings.replace(out=tmp_path / "whole"))
    with stop_after(2):
        pretrain_encoder(settings.replace(out=tmp_path / "parts"))
    shutil.rmtree(encoder)
    assert pretrain_encoder(settings.replace(out=tmp_path / "parts"))["comparison"] == whole["comparison"]
    assert_identical(tmp_path / "whole", tmp_path / "parts")
    assert "loss/neighbours" in whole["eval"]
    assert "neighbours_kept" in whole["comparison"]["after"]
    assert Pooling.read(str(tmp_path / "parts")) == pooling
    assert not (tmp_path / "parts/generator").exists()


def test_other_courses_keep_the_pooling_too_and_may_not_scatter_the_neighbours(corpus, encoder, tmp_path):
    AutoTokenizer.from_pretrained(encoder, model_max_length=30).save_pretrained(encoder)
    summary = pretrain_encoder(
        small(corpus, init_from=encoder, courses="mlm", lr=0.3, settle_steps=0, out=tmp_path / "run")
    )
    assert Pooling.read(str(tmp_path / "run")) == Pooling.read(str(encoder))
    assert AutoTokenizer.from_pretrained(tmp_path / "run/encoder").model_max_length == 30
    kept = [summary["comparison"][when]["neighbours_kept"] for when in ("trained", "after", "before")]
    assert kept[0] < 0.8 <= kept[1] <= kept[2] == 1


@pytest.mark.launch
def test_two_ranks_train_and_check_as_one_does(corpus, encoder, tmp_path):
    write_labelled(file := tmp_path / "check.csv")
    options = {"init_from": encoder, "check": file, "micro_batch_size": 3, **SMOOTHING}
    alone = pretrain_encoder(small(corpus, out=tmp_path / "one", **options))
    (shared,) = on_two_ranks(["pretrain", *small_flags(corpus, out=tmp_path / "two", **options)])
    assert_same_training(tmp_path / "two", tmp_path / "one")
    assert shared["comparison"]["after"] == pytest.approx(alone["comparison"]["after"], abs=0.02)


def test_a_new_encoder_has_no_neighbours(corpus, tmp_path):
    with pytest.raises(InputError, match="Name one with --init-from"):
        pretrain_encoder(small(corpus, courses="neighbours", out=tmp_path / "run"))


@torch.no_grad()
def test_the_vector_that_is_smoothed_is_the_one_that_is_served(corpus, encoder):
    prompts = {"prompts": {"query": "the "}, "default_prompt_name": "query"}
    (encoder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    (encoder / "1_Pooling/config.json").write_text(
        json.dumps({"pooling_mode": ["max", "mean"], "include_prompt": False})
    )
    _, networks = fresh_start(small(corpus, init_from=encoder, courses="neighbours", **SMOOTHING))
    tokenizer, texts = networks.blueprint.tokenizer, ["a story", "the old dog sat down"]
    served = ServedVectors.of(tokenizer, networks.blueprint.pooling)
    items = served.items(tokenizer(texts, add_special_tokens=False)["input_ids"], 40)
    found = torch.nn.functional.normalize(torch.from_numpy(all_vectors(networks, items, served.pooler)))
    torch.testing.assert_close(found, torch.tensor([row["vector"] for row in load_predictor(encoder)(texts)]))
