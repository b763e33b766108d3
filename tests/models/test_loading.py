import json
import shutil
import threading

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForMaskedLM, DebertaV2Config, DebertaV2ForMaskedLM

from multicourse.errors import InputError
from multicourse.models.folder import locate, weight_files
from multicourse.models.loading import load_model, read_weights
from multicourse.models.tokenization import load_tokenizer
from tests.finetune.toys import write_encoder
from tests.loopback_hub import NAME, serving


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder") / "encoder")


def pickled_copy(encoder, folder, prefix="", **options):
    shutil.copytree(encoder, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    weights = {prefix + name: value for name, value in load_file(encoder / "model.safetensors").items()}
    torch.save(weights, folder / "pytorch_model.bin", **options)
    return folder


def has_weights_of(location, encoder):
    loaded = load_model(AutoModel, str(location))[0].state_dict()
    return all(torch.equal(loaded[name], value) for name, value in load_file(encoder / "model.safetensors").items())


def test_no_layer_is_swapped_for_code_from_the_hub(encoder, monkeypatch):
    swapped = []
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda model, **_: swapped.append(model))
    load_model(AutoModel, str(encoder))
    assert not swapped
    AutoModel.from_pretrained(encoder, use_kernels=True)
    assert swapped


@pytest.mark.parametrize("zipped", [True, False])
def test_a_bin_file_loads(encoder, tmp_path, zipped):
    folder = pickled_copy(encoder, tmp_path / "model", _use_new_zipfile_serialization=zipped)
    assert has_weights_of(folder, encoder)
    (file,) = weight_files(str(folder))
    torch.testing.assert_close(read_weights(file), load_file(encoder / "model.safetensors"))


def test_a_bin_file_on_the_hub_loads_with_no_conversion_and_then_offline(encoder, tmp_path, monkeypatch):
    conversions = []
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", lambda name, **_: conversions.append(name))
    with serving(tmp_path, main=pickled_copy(encoder, tmp_path / "model")) as hub:
        assert has_weights_of(NAME, encoder)
        vocabulary = load_tokenizer(NAME).get_vocab()
        for thread in threading.enumerate():
            if "conversion" in thread.name:
                thread.join()
        assert not conversions
        hub.go_offline()
        assert has_weights_of(NAME, encoder)
        assert load_tokenizer(NAME).get_vocab() == vocabulary


def test_a_bin_file_with_more_than_tensors_is_refused(encoder, tmp_path):
    folder = pickled_copy(encoder, tmp_path / "model")
    torch.save(torch.nn.Linear(1, 1), folder / "pytorch_model.bin")
    for read in (lambda: load_model(AutoModel, str(folder)), lambda: read_weights(folder / "pytorch_model.bin")):
        with pytest.raises(InputError, match="hold code, which is never run"):
            read()


@pytest.mark.parametrize("has_model_type", [True, False])
def test_an_old_cased_bert_loads_and_stays_cased(encoder, tmp_path, has_model_type):
    folder = pickled_copy(encoder, tmp_path / "model", prefix="bert.")
    for file in folder.glob("tokenizer*"):
        file.unlink()
    (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nthe\nThe\nbrca\nBRCA\n##1\n")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in config.items() if has_model_type or k != "model_type"})
    )
    assert has_weights_of(folder, encoder)
    assert load_tokenizer(str(folder)).tokenize("The BRCA1") == ["The", "BRCA", "##1"]
    (folder / "tokenizer_config.json").write_text('{"do_lower_case": true}')
    assert load_tokenizer(str(folder)).tokenize("The BRCA1") == ["the", "brca", "##1"]


def test_deberta_v3_keeps_its_masked_head(tmp_path):
    shape = {
        "vocab_size": 20,
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    published = DebertaV2ForMaskedLM(DebertaV2Config(**shape, legacy=False)).eval()
    for weight in published.lm_predictions.parameters():
        torch.nn.init.normal_(weight)
    DebertaV2Config(**shape).save_pretrained(tmp_path)
    torch.save(published.state_dict(), tmp_path / "pytorch_model.bin")
    model, missing = load_model(AutoModelForMaskedLM, str(tmp_path))
    ids = torch.arange(1, 9)[None]
    assert not missing
    torch.testing.assert_close(model(ids).logits, published(ids).logits)


def test_a_run_without_a_model_says_what_to_name(encoder, tmp_path):
    (tmp_path / "run.json").write_text('{"format": 1, "stage": "finetune"}')
    with pytest.raises(InputError, match="repeat its `multicourse finetune`"):
        locate(str(tmp_path))
    shutil.copytree(encoder, tmp_path / "cola/model")
    with pytest.raises(InputError, match=r"Name one of its parts: \S*cola"):
        locate(str(tmp_path))
    assert locate(str(tmp_path / "cola")) == str(tmp_path / "cola/model")
