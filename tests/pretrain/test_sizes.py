"""What --train-minutes chooses for a new encoder."""

import math

import pytest
import torch
import yaml
from safetensors.torch import load_file

from multicourse import InputError, PretrainSettings, pretrain_encoder
from multicourse.pretrain.corpus.vocabulary import numbered_tokenizer
from multicourse.pretrain.sizes import Size, fitted_to_time
from multicourse.pretrain.start import StartModels
from tests.support import small, stop_after

TWO_CORES = 1.2e11


def fitted(*configs, corpus_tokens=math.inf, speed=TWO_CORES, **given):
    settings = PretrainSettings.load(*configs, **given)
    return fitted_to_time(settings, StartModels(), numbered_tokenizer(8192), corpus_tokens, speed)


def test_more_time_buys_a_larger_encoder_and_batch():
    runs = [fitted(train_minutes=minutes) for minutes in (0.2, 6, 30, 120, 1e4, 1e6)]
    assert [(run.layers, run.width) for run in runs] == [(3, 64), (4, 128), (4, 256), (6, 256), (8, 384), (22, 768)]
    assert [run.batch_size for run in runs[:3]] == [16, 32, 64]
    assert [run.lr for run in runs[:3]] == [2e-3, 2e-3, 1.5e-3]
    assert fitted(train_minutes=6, speed=5 * TWO_CORES).model_dump(exclude={"train_minutes"}) == runs[2].model_dump(
        exclude={"train_minutes"}
    )


def test_the_small_preset_is_what_two_hours_on_two_cores_choose():
    length = {"steps", "train_minutes"}
    preset, timed = PretrainSettings.load("small"), fitted(train_minutes=120, speed=1.18e11)
    assert preset.model_dump(exclude=length) == timed.model_dump(exclude=length)


def test_a_small_corpus_keeps_the_encoder_small():
    runs = [fitted(train_minutes=1e6, corpus_tokens=size) for size in (1e4, 1e6, 3e6, 5e6)]
    assert [(run.layers, run.width) for run in runs] == [(3, 64), (4, 128), (4, 256), (6, 256)]


@pytest.mark.parametrize(
    ("configs", "given"),
    [(["demo"], {}), (["tiny"], {}), ([], {"layers": 3}), ([], {"architecture": "electra"})],
    ids=str,
)
def test_a_given_shape_is_kept_and_gets_only_its_batch(configs, given):
    asked, chosen = (make(*configs, train_minutes=30, **given) for make in (PretrainSettings.load, fitted))
    assert chosen.batch_size > asked.batch_size
    assert chosen.model_dump(exclude={"batch_size"}) == asked.model_dump(exclude={"batch_size"})


def test_other_given_settings_are_kept():
    given = {"lr": 1e-4, "batch_size": 3, "seq_len": 32, "weight_decay": 0, "sharing": "tied"}
    assert fitted(train_minutes=30, **given).model_dump(include={"width", *given}) == given | {"width": 256}
    assert fitted("electra-small", train_minutes=30).batch_size == 128


def test_a_launchers_ranks_choose_the_same_from_the_written_settings(tmp_path):
    (tmp_path / "written.yaml").write_text(PretrainSettings(train_minutes=30).to_yaml())
    assert fitted(tmp_path / "written.yaml").model_dump() == fitted(train_minutes=30).model_dump()


def test_an_estimate_is_for_the_size_that_the_gpus_would_get(capfd):
    pretrain_encoder(PretrainSettings(train_minutes=600, dry_run=True, gpu="h100", gpu_count=8))
    assert "Estimates for 22 x 768 on 8 x h100" in capfd.readouterr().err


def test_a_slower_precision_gets_a_smaller_encoder(capfd):
    for precision, shape in (("fp16", "12 x 512"), ("fp32", "8 x 384")):
        pretrain_encoder(PretrainSettings(train_minutes=600, dry_run=True, gpu="v100", precision=precision))
        assert f"Estimates for {shape} on 1 x v100" in capfd.readouterr().err


def test_a_run_keeps_its_size_on_other_hardware(corpus, tmp_path, monkeypatch):
    sizes = Size(1, 8, 2, 16), Size(2, 16, 2, 24, fewest_tokens=1e4)
    monkeypatch.setattr("multicourse.pretrain.sizes.SIZES", sizes)
    monkeypatch.setattr("multicourse.pretrain.job.usual_speed", lambda _: 1e8)
    settings = PretrainSettings(corpus=corpus, train_minutes=60, out=tmp_path / "run")
    with stop_after(1):
        pretrain_encoder(settings)
    config = (tmp_path / "run/config.yaml").read_text()
    assert {"layers": 2, "width": 16, "seq_len": 24}.items() <= yaml.safe_load(config).items()

    monkeypatch.setattr("multicourse.pretrain.job.usual_speed", lambda _: 1.0)
    with stop_after(2):
        assert pretrain_encoder(settings)["steps"] == 2
    assert (tmp_path / "run/config.yaml").read_text() == config
    with pytest.raises(InputError, match=r"--width 16 \(now 32\)"):
        pretrain_encoder(settings.replace(width=32))


@pytest.mark.parametrize("architecture", ["modernbert", "electra", "mpnet"])
def test_word_vectors_learn_at_their_own_rate_and_do_not_decay(corpus, tmp_path, architecture):
    def weights(name, **changes):
        common = {"architecture": architecture, "start_at_word_vectors": True, "steps": 1, "out": tmp_path / name}
        pretrain_encoder(small(corpus, **common | changes))
        return load_file(tmp_path / name / "encoder/model.safetensors")

    start, usual = weights("start", lr=1e-12), weights("usual", weight_decay=0)
    changed = weights("changed", weight_decay=50, embedding_lr_scale=0.25)
    tables = [name for name in start if name.endswith(("tok_embeddings.weight", "word_embeddings.weight"))]
    for name in tables:
        torch.testing.assert_close(changed[name] - start[name], (usual[name] - start[name]) / 4, atol=1e-7, rtol=0)
    matrix = next(name for name in start if "layer" in name and start[name].ndim == 2)
    assert len(tables) == 1
    assert changed[matrix].norm() < 0.98 * usual[matrix].norm()
