"""An encoder without a head gives each text's vector."""

import json

import pytest
import torch
from pyarrow import parquet
from safetensors.torch import load_file
from transformers import AutoModel, AutoTokenizer

from multicourse import InputError, PredictSettings, SoupSettings, load_predictor, make_soup, predict_file
from multicourse.models.pooling import Pooling
from tests.finetune.toys import reviews, write_rows
from tests.models.sentence_encoders import PROMPTS, write_sentence_encoder

TEXTS = [row["text"] for row in reviews(4)] + ["", "lovely soup " * 50]
POOLINGS = {
    "cls": lambda states, first: states[first],
    "max": lambda states, first: states[first:].amax(0),
    "mean": lambda states, first: states[first:].mean(0),
    "mean_sqrt_len_tokens": lambda states, first: states[first:].sum(0) / len(states[first:]) ** 0.5,
    "weightedmean": lambda states, first: (
        sum((at + 1) * states[at] for at in range(first, len(states))) / sum(range(first + 1, len(states) + 1))
    ),
    "lasttoken": lambda states, _: states[-1],
}


def vectors(model, **options):
    return torch.tensor([row["vector"] for row in load_predictor(model, **options)(TEXTS)])


@torch.no_grad()
def states_of(model, prompt, limit):
    tokenizer, network = AutoTokenizer.from_pretrained(model), AutoModel.from_pretrained(model)
    inputs = (tokenizer(prompt + text, truncation=True, max_length=limit, return_tensors="pt") for text in TEXTS)
    return [network(**own).last_hidden_state[0] for own in inputs]


@pytest.mark.parametrize(("prompt", "include_prompt"), [(None, True), ("document", False), ("our bread ", False)])
def test_a_sentence_encoder_has_its_own_prompt_limit_pooling_and_projection(tmp_path, prompt, include_prompt):
    model = write_sentence_encoder(tmp_path, list(POOLINGS), include_prompt)
    text, dense = PROMPTS.get(prompt or "query", prompt), load_file(model / "2_Dense/model.safetensors")
    first = 0 if include_prompt else 1 + len(text.split())
    pooled = torch.stack(
        [torch.cat([pool(own, first) for pool in POOLINGS.values()]) for own in states_of(model, text, 16)]
    )
    projected = torch.tanh(pooled @ dense["linear.weight"].T + dense["linear.bias"])
    torch.testing.assert_close(vectors(model, prompt=prompt), projected / projected.norm(dim=1, keepdim=True))


def test_any_other_encoder_gives_its_mean_state_at_length_1_also_in_a_file(encoder, tmp_path):
    means = torch.stack([own.mean(0) for own in states_of(encoder, "", 64)])
    rows = write_rows(tmp_path / "a.jsonl", [{"id": at, "body": text} for at, text in enumerate(TEXTS)])
    result = predict_file(PredictSettings(model=encoder, input=rows, out=tmp_path / "out.parquet"))
    table = parquet.read_table(tmp_path / "out.parquet").to_pydict()
    assert (list(table), result["data"]["truncated"]) == (["id", "body", "vector"], 1)
    torch.testing.assert_close(torch.tensor(table["vector"]), means / means.norm(dim=1, keepdim=True))


def test_options_that_would_do_nothing_are_refused(encoder, trained):
    with pytest.raises(InputError, match="--threshold is for a model with a head"):
        load_predictor(encoder, threshold=0.5)
    with pytest.raises(InputError, match="--prompt is for an encoder"):
        load_predictor(trained("classification").run, prompt="query")
    with pytest.raises(InputError, match="prompts are none"):
        load_predictor(encoder, prompt="query")
    with pytest.raises(InputError, match="takes a text"):
        load_predictor(encoder)([("a", "pair")])


def test_a_soup_of_sentence_encoders_is_one_with_their_mean_projection(tmp_path):
    one, copy, other = (write_sentence_encoder(tmp_path / f"m{at}", projection_seed=at // 2) for at in range(3))
    make_soup(SoupSettings(models=[one, copy], out=tmp_path / "same"))
    assert vectors(tmp_path / "same").equal(vectors(one))
    make_soup(SoupSettings(models=[one, other], method="weighted", weights=[3, 1], out=tmp_path / "mixed"))
    first, second, mean = (load_file(own / "2_Dense/model.safetensors") for own in (one, other, tmp_path / "mixed"))
    torch.testing.assert_close(mean, {name: 0.75 * first[name] + 0.25 * second[name] for name in first})

    (copy / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    with pytest.raises(InputError, match="differ in their pooling"):
        make_soup(SoupSettings(models=[one, copy], out=tmp_path / "refused"))
    (copy / "modules.json").unlink()
    with pytest.raises(InputError, match="is a sentence encoder, and"):
        make_soup(SoupSettings(models=[one, copy], out=tmp_path / "refused"))


def test_a_cross_encoder_is_no_sentence_encoder_and_an_unknown_module_is_refused(tmp_path):
    listing = write_sentence_encoder(tmp_path) / "modules.json"
    modules = json.loads(listing.read_text())
    listing.write_text(json.dumps(modules).replace("Dense", "Router"))
    with pytest.raises(InputError, match="with Router, which only sentence-transformers"):
        load_predictor(tmp_path)
    listing.write_text(json.dumps(modules[:1]))
    assert Pooling.read(str(tmp_path)) is None
