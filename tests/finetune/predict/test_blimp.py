import json
import math
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

from multicourse import DetectSettings, EvaluateSettings, InputError, detect_tokens, evaluate_model
from multicourse.cli import main
from tests.support import stories

SENTENCES = [story.split(".")[0] for story in stories(24, seed=3)]
PAIRS = {
    "reversed": [(text, " ".join(text.split()[::-1])) for text in SENTENCES[:12]],
    "other": [*zip(SENTENCES[:12], SENTENCES[12:], strict=True), ("The chef", "the chef")],  # the last is a tie
}


@pytest.fixture
def data(tmp_path):
    for name, pairs in PAIRS.items():
        lines = (json.dumps({"sentence_good": good, "sentence_bad": bad, "UID": name}) + "\n" for good, bad in pairs)
        (tmp_path / f"{name}.jsonl").write_text("".join(lines))
    return tmp_path


def assert_scored_by(score, found):
    credits = {
        name: [0.5 if score(good) == score(bad) else float(score(good) > score(bad)) for good, bad in pairs]
        for name, pairs in PAIRS.items()
    }
    assert {name: part["metrics"]["accuracy"] for name, part in found["files"].items()} == pytest.approx(
        {name: fmean(each) for name, each in credits.items()}
    )
    assert found["metrics"]["accuracy"] == pytest.approx(fmean([*credits["reversed"], *credits["other"]]))


@pytest.mark.parametrize("heads", [["rtd", "std", "itd"], ["std"]])
def test_our_encoder_is_scored_by_what_detect_finds(finished_run, data, heads):
    texts = [text for pairs in PAIRS.values() for pair in pairs for text in pair]
    scores = {
        each["text"]: sum(math.log(1 - token["probabilities"][head]) for token in each["tokens"] for head in heads)
        for each in detect_tokens(DetectSettings(model=finished_run, text=texts, precision="fp32"))["results"]
    }
    settings = EvaluateSettings(task="blimp", data=data, model=finished_run, head=heads[0] if len(heads) == 1 else None)
    assert_scored_by(scores.get, evaluate_model(settings))


@torch.no_grad()
def test_a_masked_model_is_scored_by_its_stock_loss_at_each_token(finished_run, data, capfd):
    folder = finished_run / "generator"
    model, tokenizer = AutoModelForMaskedLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)

    def score(text):
        ids = tokenizer(text, return_tensors="pt").input_ids
        masks = torch.eye(ids.shape[1], dtype=torch.bool)[1:-1]
        return (
            -len(masks)
            * model(ids.masked_fill(masks, tokenizer.mask_token_id), labels=ids.masked_fill(~masks, -100)).loss
        )

    assert_scored_by(score, evaluate_model(EvaluateSettings(task="blimp", data=data, model=folder)))
    assert main(["evaluate", "--task", "blimp", "--data", str(data), "--model", str(folder), "--sample", "7"]) == 0
    assert "blimp 7 " in " ".join(capfd.readouterr().out.split())


def test_what_cannot_be_scored_is_refused(finished_run, data):
    (data / "empty").mkdir()
    (data / "blank.csv").write_text("sentence_good,sentence_bad\nthe chef, \n")
    refusals = [
        ({"data": None}, "needs --data"),
        ({"data": data / "empty"}, "needs --data"),
        ({"data": data / "blank.csv"}, "has no token|should both be text"),
        ({"head": "clm"}, "are itd, rtd, std"),
        ({"out": data / "scores.csv"}, "--out does not apply"),
    ]
    for changes, message in refusals:
        with pytest.raises(InputError, match=message):
            evaluate_model(EvaluateSettings(**{"task": "blimp", "data": data, "model": finished_run} | changes))
