import json

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import gelu, linear
from transformers import AutoModel, AutoTokenizer

from multicourse import DetectSettings, InputError, detect_tokens
from multicourse.cli import main
from multicourse.pretrain.tools.detect import show_detections

TEXT = "The  chef thanked the meal."


def tokens_of(run, text, **options):
    return detect_tokens(DetectSettings(model=run, text=text, **options))["results"][0]["tokens"]


def test_the_probabilities_are_those_of_the_stock_encoder_and_the_stored_heads(finished_run):
    folder, tokens = finished_run / "encoder", tokens_of(finished_run, TEXT)
    states = AutoModel.from_pretrained(folder)(**AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt"))[0]
    heads = load_file(folder / "detection_heads.safetensors")
    for course in ("rtd", "std", "itd"):
        dense, last = (
            [heads[f"{course}_head.{layer}.{kind}"] for kind in ("weight", "bias")]
            for layer in ("dense", "dense_prediction")
        )
        expected = torch.sigmoid(linear(gelu(linear(states[0, 1:-1], *dense)), *last)).flatten()
        assert [token["probabilities"][course] for token in tokens] == pytest.approx(expected.tolist(), abs=1e-6)
    assert "".join(TEXT[token["start"] : token["end"]] for token in tokens) == TEXT.replace(" ", "")


def test_the_threshold_decides_what_is_flagged(finished_run):
    scores = sorted(max(token["probabilities"].values()) for token in tokens_of(finished_run, TEXT))
    assert sum(bool(token["finding"]) for token in tokens_of(finished_run, TEXT, threshold=scores[-2])) == 2


def test_a_text_longer_than_the_model_is_read_to_its_end(finished_run):
    text = "the chef cooked. " * 400
    assert tokens_of(finished_run, text)[-1]["end"] == len(text) - 1


def test_flagged_tokens_are_marked_and_the_text_stays_text(capsys):
    def token(start, end, finding):
        return {"text": text[start:end], "start": start, "end": end, "probabilities": {"rtd": 0.75}, "finding": finding}

    text = "a [red]b\x1b[2J :smile: c"
    show_detections({"results": [{"text": text, "tokens": [token(0, 1, None), token(21, 22, "replaced")]}]})
    first, second = capsys.readouterr().out.splitlines()
    assert first == "a [red]b\\x1b[2J :smile: [c]"
    assert second.split() == ["c", "rtd", "0.75", "replaced"]


def test_the_command_takes_several_texts_and_a_literal_mask_is_text(finished_run, capfd):
    assert main(["detect", "--model", str(finished_run), "--json", "the chef", "[MASK]"]) == 0
    first, second = json.loads(capfd.readouterr().out)["results"]
    assert first["text"] == "the chef"
    assert second["tokens"][0]["text"] == "["


def test_bad_input_is_named(finished_run):
    with pytest.raises(InputError, match="Text 2 is empty"):
        tokens_of(finished_run, ["fine", " "])
    with pytest.raises(InputError, match="no detection heads"):
        tokens_of(finished_run / "generator", TEXT)
