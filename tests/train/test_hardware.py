"""GPUs that are made up, since the decisions about them are plain Python."""

import os
from types import SimpleNamespace

import pytest
import torch

from multicourse import InputError, PretrainSettings
from multicourse.config.training import TrainingSettings
from multicourse.pretrain.corpus.vocabulary import numbered_tokenizer
from multicourse.pretrain.estimates import plan_layout
from multicourse.pretrain.start import StartModels, blueprint_of
from multicourse.train import cluster, hardware, launcher
from multicourse.train.layout import Layout


@pytest.fixture(autouse=True)
def fresh_process():
    yield
    torch.backends.cuda.enable_cudnn_sdp(True)
    for cached in (hardware._warn_of_unusable_gpu, hardware._require_kernels, launcher.warn_once):
        cached.cache_clear()


@pytest.fixture
def gpu(monkeypatch):
    def install(capability=(9, 0), gigabytes=80, has_bf16=True):
        answers = {
            "is_available": True,
            "device_count": 1,
            "is_bf16_supported": has_bf16,
            "get_arch_list": ["sm_75", "sm_90a", "sm_120", "compute_120"],
            "get_device_name": "Some card",
            "get_device_capability": capability,
            "get_device_properties": SimpleNamespace(total_memory=gigabytes * 10**9),
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)

    return install


def test_cudnns_attention_is_switched_off_for_the_whole_process(gpu):
    assert torch.backends.cuda.cudnn_sdp_enabled()
    gpu()
    assert hardware.local_device().type == "cuda"
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_process_that_sees_one_gpu_takes_it_whatever_its_rank(gpu, monkeypatch):
    gpu()
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert hardware.local_device() == torch.device("cuda", 0)


def test_a_card_that_pytorch_has_no_kernels_for_is_refused(gpu):
    gpu(capability=(7, 0))
    with pytest.raises(InputError, match="no kernels for the Some card"):
        hardware.local_device()


@pytest.mark.parametrize(("visible", "warnings"), [(None, 1), ("", 0), ("-1", 0)])
def test_a_card_that_pytorch_cannot_see_is_named_unless_it_was_hidden(tmp_path, monkeypatch, capfd, visible, warnings):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA A100-SXM4-80GB, 535.104.05'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    hardware._warn_of_unusable_gpu.cache_clear()
    assert [hardware.local_device().type for _ in range(2)] == ["cpu", "cpu"]
    assert capfd.readouterr().err.count("(NVIDIA A100-SXM4-80GB, driver 535.104.05) that PyTorch") == warnings


def test_a_card_without_bf16_is_never_given_it(gpu, monkeypatch, capfd):
    gpu(capability=(7, 5), has_bf16=False)
    device = hardware.local_device()
    assert hardware.choose_precision("auto", device, configured="bf16") == "fp16"
    assert "bf16 is not supported on this device, so this runs in fp16" in capfd.readouterr().err
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert hardware.choose_precision("auto", device) == "fp16"
    with pytest.raises(InputError, match="no bf16"):
        hardware.choose_precision("bf16", device)


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "nccl"), (False, "gloo")])
def test_gpus_meet_over_gloo_where_there_is_no_nccl(monkeypatch, has_nccl, backend):
    asked = []
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(cluster.dist, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(cluster.dist, "init_process_group", lambda name, **_: asked.append(name))
    cluster._create_group(torch.device("cuda", 0))
    assert asked == [backend]


@pytest.mark.parametrize(("gigabytes", "rows"), [(6, 4), (24, 16), (96, 64)])
def test_a_micro_batch_follows_the_cards_memory(gpu, gigabytes, rows):
    gpu(gigabytes=gigabytes)
    assert Layout.plan(TrainingSettings(batch_size=256, seq_len=512)).micro_batch_size == rows


def test_pretraining_fits_its_micro_batch_to_its_model_and_the_card(gpu):
    settings = PretrainSettings.load("electra-small")
    blueprint = blueprint_of(settings, StartModels(), numbered_tokenizer(settings.vocab_size))
    sizes = []
    for gigabytes in (2, 6, 80):
        gpu(gigabytes=gigabytes)
        sizes.append(plan_layout(settings, blueprint).micro_batch_size)
    assert 1 == sizes[0] < sizes[1] < sizes[2] == settings.batch_size
