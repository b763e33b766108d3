"""Loss scaling, with the CPU standing in for the GPU that users need for it."""

import json

import pytest

from multicourse import InputError, SelfcheckSettings, check_gradients, pretrain_encoder
from tests.support import assert_identical, small, stop_after


@pytest.fixture
def fp16_on_the_cpu(monkeypatch):
    monkeypatch.setattr("multicourse.train.layout.choose_precision", lambda asked, *_: asked)
    monkeypatch.setattr("deepspeed.accelerator.cpu_accelerator.CPU_Accelerator.is_fp16_supported", lambda _: True)


def test_it_is_refused_without_a_gpu(corpus):
    with pytest.raises(InputError, match="fp16 needs a GPU"):
        pretrain_encoder(small(corpus, precision="fp16"))


@pytest.mark.parametrize("deepspeed", [None, "zero2", "zero3"])
def test_gradients_are_unscaled(fp16_on_the_cpu, deepspeed):
    assert check_gradients(SelfcheckSettings(precision="fp16", deepspeed=deepspeed))["relative_error"] < 0.01


@pytest.mark.parametrize("deepspeed", [None, "zero2", "zero3"])
def test_an_overflow_halves_the_scale_and_resuming_keeps_it(fp16_on_the_cpu, corpus, tmp_path, deepspeed):
    settings = small(corpus, precision="fp16", discriminator_weight=300, steps=10, deepspeed=deepspeed)
    skipped = pretrain_encoder(settings.replace(out=tmp_path / "whole"))["skipped_steps"]
    assert 0 < skipped < 8
    notes = json.loads((tmp_path / "whole/checkpoints/step-00000010/state.json").read_text())["notes"]
    assert notes["loss_scale"]["scale"] == 4096 / 2**skipped
    with stop_after(8):
        pretrain_encoder(settings.replace(out=tmp_path / "parts"))
    pretrain_encoder(settings.replace(out=tmp_path / "parts"))
    assert_identical(tmp_path / "whole", tmp_path / "parts")
