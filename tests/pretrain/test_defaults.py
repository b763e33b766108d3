"""What --init-from takes from the model and the corpus."""

import json

import pytest
import yaml
from transformers import AutoModelForPreTraining

from multicourse import InputError, PretrainSettings, pretrain_encoder
from multicourse.models.pooling import Pooling
from multicourse.pretrain.job import PretrainJob
from tests.support import stop_after, stories, write_stories


def planned(*configs, **values):
    job = PretrainJob(PretrainSettings.load(*configs, **values))
    job.check()
    job.resolve(None)
    return job.settings


def test_an_encoder_goes_on_with_its_own_kind_of_training(corpus, saved, finished_run):
    masked, sentences = saved(), saved(name="sentences")
    Pooling.mean(16, 40).write(sentences)
    cases = [
        ({"init_from": masked}, ["mlm"]),
        ({"init_from": sentences}, ["neighbours"]),
        ({"init_from": finished_run}, ["rtd", "std", "itd"]),
        ({"init_from": saved("electra", AutoModelForPreTraining, name="electra")}, ["rtd", "std", "itd"]),
        ({"init_from": masked, "freeze_generator": True}, ["rtd", "std", "itd"]),
        ({"init_from": masked, "courses": "rtd,std,itd"}, ["rtd", "std", "itd"]),
        ({"init_from": masked, "recipe": "paper"}, ["rtd", "std", "itd", "re-rtd", "re-std"]),
    ]
    assert [planned(corpus=corpus, **values).courses for values, _ in cases] == [courses for _, courses in cases]
    with pytest.raises(InputError, match=r"--generator-layers is for the detection .* add --courses rtd,std,itd"):
        planned(corpus=corpus, init_from=masked, generator_layers=2)


def test_the_sizes_follow_the_texts_and_the_model(saved, tmp_path):
    start = saved(max_position_embeddings=300)
    short, more = write_stories(tmp_path / "short.jsonl", 300), write_stories(tmp_path / "more.jsonl", 3000)
    (long := tmp_path / "long.jsonl").write_text(
        "".join(json.dumps({"text": " ".join(stories(30, seed))}) + "\n" for seed in range(20))
    )
    small, large = (planned(init_from=start, corpus=corpus) for corpus in (short, more))
    assert (small.seq_len, planned(init_from=start, corpus=long).seq_len) == (128, 300)
    assert 8 < large.steps / small.steps < 12
    assert planned(init_from=saved(name="wide", hidden_size=256), corpus=short).lr < small.lr / 2

    asked = planned(init_from=start, corpus=more, seq_len=64, lr=0.5)
    assert (asked.batch_size, asked.steps, asked.lr) == (2 * large.batch_size, large.steps, 0.5)
    assert planned(init_from=start, corpus=short, train_minutes=3).train_minutes == 3
    assert planned("tiny", init_from=start, corpus=short).steps == PretrainSettings.load("tiny").steps


def test_a_run_keeps_what_its_defaults_came_to(corpus, saved, tmp_path, monkeypatch):
    settings = PretrainSettings(init_from=saved(), corpus=corpus, out=tmp_path / "run")
    assert "steps" not in yaml.safe_load(settings.to_yaml())  # a launcher's ranks read this, and must derive it too
    with stop_after(1):
        pretrain_encoder(settings)
    config = (tmp_path / "run/config.yaml").read_text()
    assert {"courses": ["mlm"], "seq_len": 40}.items() <= yaml.safe_load(config).items()

    monkeypatch.setattr("multicourse.pretrain.defaults.PASSES", 1000)
    with stop_after(2):
        assert pretrain_encoder(settings)["steps"] == 2
    assert (tmp_path / "run/config.yaml").read_text() == config
    with pytest.raises(InputError, match=r"--seq-len 40 \(now 32\)"):
        pretrain_encoder(settings.replace(seq_len=32))
