"""--init-from and --generator."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM, AutoModelForPreTraining, AutoTokenizer

from multicourse import InputError, PretrainSettings, pretrain_encoder
from multicourse.models.tokenization import load_tokenizer
from multicourse.pretrain.corpus.vocabulary import numbered_tokenizer
from multicourse.pretrain.step import generate
from tests.pretrain.starts import BODIES, changed, weights_of
from tests.support import (
    assert_identical,
    hub_model,
    last_state,
    logged,
    small,
    stage_of,
    stop_after,
    stories,
    write_stories,
)


@pytest.mark.parametrize("architecture", BODIES)
@pytest.mark.parametrize("sharing", ["auto", "disentangled"])
def test_packed_rows_give_what_the_stock_model_gives_each_document(corpus, saved, architecture, sharing):
    folder = saved(architecture)
    stage = stage_of(small(corpus, init_from=folder, sharing=sharing, generator_layers=3))
    text = stage.batch(range(8), 0).views["itd"].corruption.text
    assert text.documents.max() > 1
    networks, stock = stage.model.eval(), AutoModelForMaskedLM.from_pretrained(folder)
    states = networks.encode(text)
    for row, documents in enumerate(text.documents):
        for piece in (documents == number for number in range(1, documents.max() + 1)):
            alone = text.ids[row, piece][None]
            torch.testing.assert_close(states[row, piece], stock.base_model(alone)[0][0], rtol=1e-4, atol=1e-4)
            logits = networks.predict(text[row : row + 1], piece.nonzero()[:, 0])
            torch.testing.assert_close(logits, stock(alone).logits[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("architecture", BODIES)
def test_any_encoder_is_continued_and_exported_in_its_own_architecture(corpus, saved, tmp_path, architecture):
    folder, run = saved(architecture), tmp_path / "run"
    pretrain_encoder(small(corpus, init_from=folder, steps=3, precision="bf16", recompute_activations=True, out=run))
    assert [line["step"] for line in logged(run)] == [1, 2, 3]
    before, after = weights_of(folder), weights_of(run / "encoder")
    assert len(changed(before, after)) > 0.9 * len(before)
    torch.testing.assert_close(after, before, rtol=0, atol=3e-4)  # Adam moves a weight by about the rate, 1e-4
    encoder, generator = (AutoConfig.from_pretrained(run / part) for part in ("encoder", "generator"))
    assert (encoder.model_type, encoder.num_hidden_layers, generator.num_hidden_layers) == (architecture, 3, 1)


@pytest.mark.parametrize("architecture", ["bert", "distilbert", "deberta-v2"])
def test_continuing_under_zero3_resumes_without_the_first_model(corpus, saved, tmp_path, architecture):
    folder = saved(architecture, AutoModel)  # with no head for the generator to take
    settings = small(corpus, init_from=folder, steps=3, deepspeed="zero3", precision="bf16")
    pretrain_encoder(settings.replace(out=tmp_path / "whole"))
    with stop_after(2):
        pretrain_encoder(settings.replace(out=tmp_path / "parts"))
    shutil.rmtree(folder)
    pretrain_encoder(settings.replace(out=tmp_path / "parts"))
    assert_identical(tmp_path / "whole", tmp_path / "parts")


def test_a_tokenizer_that_comes_as_deberta_v3s_does(saved, tmp_path):
    special = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3}
    special |= {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}
    folder, run = saved("deberta-v2", AutoModel, pad_token_id=0), tmp_path / "run"
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"do_lower_case": false, "vocab_type": "spm"}')
    SentencePieceTrainer.train(
        sentence_iterator=iter(stories(99)), model_prefix=folder / "spm", vocab_size=60, **special
    )
    settings = small(write_stories(tmp_path / "raw.jsonl"), init_from=folder, steps=2, out=run)
    with stop_after(1):
        pretrain_encoder(settings)
    pretrain_encoder(settings)
    text = "the sailor painted a basket."
    expected = SentencePieceProcessor(str(folder / "spm.model")).encode(text)
    assert AutoTokenizer.from_pretrained(run / "encoder")(text).input_ids == [1, *expected, 2]


def test_the_encoder_waits_while_the_new_parts_settle(corpus, saved, tmp_path):
    settings, run = small(corpus, init_from=saved(), steps=100, settle_steps=3), tmp_path / "run"
    first = dict(stage_of(settings).model.named_parameters())
    with stop_after(3):
        pretrain_encoder(settings.replace(out=run))
    moved = changed(first, last_state(run))
    assert {name.split(".")[0] for name in moved} == {"generator", "heads"}
    assert not any("embeddings" in name for name in moved)
    with stop_after(4):
        pretrain_encoder(settings.replace(out=run))
    assert {name.split(".")[0] for name in changed(first, last_state(run))} == {"generator", "discriminator", "heads"}


def test_one_of_our_runs_goes_on_whole_with_a_fresh_optimiser(corpus, finished_run, tmp_path):
    settings = small(corpus, init_from=finished_run, steps=2, out=tmp_path / "run")
    first = dict(stage_of(settings).model.named_parameters())
    assert not changed(first, last_state(finished_run))
    pretrain_encoder(settings)
    notes = json.loads((tmp_path / "run/checkpoints/step-00000002/state.json").read_text())["notes"]
    assert (notes["updates"], notes["position"]["step"]) == (2, 2)


def test_an_electra_discriminator_keeps_its_head(corpus, saved):
    folder = saved("electra", AutoModelForPreTraining)
    networks = stage_of(small(corpus, init_from=folder)).model.eval()
    ids = torch.tensor([[0, 7, 30, 9, 2]])
    logits = networks.heads.head_for("rtd")(networks.discriminator(ids, attention_mask=torch.zeros(1, 1, 5, 5))[0])
    torch.testing.assert_close(logits, AutoModelForPreTraining.from_pretrained(folder)(ids).logits)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("continued", [False, True])
def test_a_given_generator_is_trained_further_or_frozen(corpus, saved, tmp_path, frozen, continued):
    generator, run = saved("distilbert", name="generator", hidden_size=8), tmp_path / "run"
    start = {"init_from": saved()} if continued else {}
    pretrain_encoder(small(corpus, generator=generator, freeze_generator=frozen, steps=2, out=run, **start))
    before, after = (weights_of(folder, AutoModelForMaskedLM) for folder in (generator, run / "generator"))
    assert bool(changed(before, after)) != frozen
    assert ("loss/re-mlm" in logged(run)[0]) != frozen


def test_a_frozen_generator_cools(corpus, saved):
    stage = stage_of(small(corpus, init_from=saved(), freeze_generator=True, courses="rtd"))
    batches = [stage.batch(range(64), progress) for progress in (0, 0.1, 1)]
    assert [batch.temperature for batch in batches] == pytest.approx([2, 1 + 1 / math.e, 1], abs=1e-4)

    def surprise(batch):
        first = batch.views["rtd"].corruption
        samples = generate(stage.model, batch).filled["rtd"][first.chosen]
        logits = stage.model.predict(first.text, first.chosen.flatten().nonzero()[:, 0])
        return torch.nn.functional.cross_entropy(logits, samples)

    stage.model.train()
    assert surprise(batches[0]) > surprise(batches[2]) + 0.2


def test_what_cannot_be_continued_is_refused(corpus, saved, tmp_path):
    good, stranger = saved(), saved(name="stranger", tokenizer=numbered_tokenizer(120))
    holed = shutil.copytree(good, tmp_path / "holed")
    weights = load_file(good / "model.safetensors")
    save_file({name: value for name, value in weights.items() if "layer.2" not in name}, holed / "model.safetensors")
    refusals = [
        ({"init_from": stranger}, "tokenizers of the model and the corpus .* differ"),
        ({"init_from": good, "generator": stranger}, "different tokenizers"),
        ({"init_from": good, "tokenizer": "train"}, "needs its own tokenizer"),
        ({"init_from": good, "seq_len": 41}, "longer than the 40 positions"),
        ({"init_from": saved("roberta", name="roberta"), "seq_len": 39}, "longer than the 38 positions"),
        ({"init_from": good, "generator_layers": 4}, "more than the 3 layers"),
        ({"init_from": good, "freeze_generator": True, "sharing": "tied"}, "--sharing tied cannot work"),
        ({"generator": saved("bert", AutoModel, name="bare")}, "no masked-language-model head"),
        ({"init_from": holed}, "lacks 16 of the encoder's weights"),
    ]
    for changes, message in refusals:
        with pytest.raises(InputError, match=message):
            pretrain_encoder(small(corpus, out=tmp_path / "run", **changes))
    assert not (tmp_path / "run").exists()


def test_a_public_encoder_learns_to_detect_and_keeps_what_it_knew(tmp_path):
    name, run = hub_model("google/bert_uncased_L-2_H-128_A-2"), tmp_path / "run"
    corpus = write_stories(tmp_path / "stories.jsonl", 400)
    settings = PretrainSettings(
        init_from=name, corpus=corpus, recipe="paper", courses="rtd", steps=200, batch_size=8, seq_len=32, out=run
    )
    assert pretrain_encoder(settings)["eval"]["rtd/auc"] > 0.7

    # Its old head, on the new body, still fills in text that has nothing to do with the corpus.
    tokenizer, model = load_tokenizer(name), AutoModelForMaskedLM.from_pretrained(name)
    text = "The president of the United States said that the war would not end until the following year."
    ids = tokenizer(text, return_tensors="pt").input_ids
    masks = torch.eye(ids.shape[1], dtype=torch.bool)[1:-1]
    inputs, labels = ids.masked_fill(masks, tokenizer.mask_token_id), ids.masked_fill(~masks, -100)
    before = model(inputs, labels=labels).loss
    model.bert.load_state_dict(weights_of(run / "encoder"))
    assert model(inputs, labels=labels).loss < before + 0.5
