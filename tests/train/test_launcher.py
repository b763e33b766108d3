"""The files that `accelerate config` writes, as accelerate's own launcher turns them into an environment."""

import json
import os
from unittest import mock

import psutil
import pytest
import torch
import yaml
from accelerate.commands import launch as accelerate

from multicourse import InputError
from multicourse.train import hardware, launcher
from multicourse.train.layout import Layout

COMMON = {
    "compute_environment": "LOCAL_MACHINE",
    "debug": False,
    "downcast_bf16": "no",
    "enable_cpu_affinity": False,
    "machine_rank": 0,
    "main_training_function": "main",
    "num_machines": 1,
    "num_processes": 2,
    "rdzv_backend": "static",
    "same_network": True,
    "use_cpu": False,
}
ONE = {"distributed_type": "NO", "num_processes": 1}
FSDP = {"distributed_type": "FSDP", "fsdp_config": {"fsdp_version": 2, "fsdp_cpu_ram_efficient_loading": True}}


def deepspeed(**options):
    usual = {"gradient_accumulation_steps": 1, "offload_optimizer_device": "none", "offload_param_device": "none"}
    return {"distributed_type": "DEEPSPEED", "deepspeed_config": usual | {"zero3_init_flag": False} | options}


@pytest.fixture
def launched(tmp_path, monkeypatch):
    """Leaves this process as a worker of `accelerate launch` would find itself, on a machine that is fast at bf16."""
    default = tmp_path / "default_config.yaml"
    for module in ("accelerate.commands.launch", "accelerate.commands.config.config_args"):
        monkeypatch.setattr(f"{module}.default_config_file", str(default))
    monkeypatch.setattr("accelerate.commands.config.config_args.default_yaml_config_file", str(default))
    monkeypatch.setattr("accelerate.utils.launch.is_port_in_use", lambda _: False)
    monkeypatch.setattr(hardware, "has_fast_bf16", lambda _: True)
    launcher.warn_once.cache_clear()

    def launch(config, *flags):
        if config:
            default.write_text(yaml.safe_dump(COMMON | config))
        environment, words = {}, [*flags, "pretrain/run.py"]
        monkeypatch.setattr(accelerate, "_run_subprocess", lambda _, given, quiet: environment.update(given))
        monkeypatch.setattr(accelerate, "_run_torchrun", lambda _: environment.update(os.environ))
        monkeypatch.setattr("sys.argv", ["accelerate", *words])
        with mock.patch.dict(os.environ, original, clear=True):
            accelerate.launch_command(accelerate.launch_command_parser().parse_args(words))
        os.environ.clear()
        os.environ.update(environment)
        monkeypatch.setattr(psutil.Process, "cmdline", lambda _: ["accelerate", "launch", *words])
        return Layout.of_batch(16)

    original = dict(os.environ)
    with mock.patch.dict(os.environ):
        yield launch


@pytest.mark.parametrize(
    ("config", "flags", "precision", "zero_stage"),
    [
        (None, [], "bf16", None),  # accelerate says "no" for the user, who did not
        (None, ["--mixed_precision", "no"], "fp32", None),
        (ONE | {"mixed_precision": "no"}, [], "fp32", None),
        (ONE | {"mixed_precision": "fp16"}, [], "bf16", None),  # a CPU has no fp16
        ({"distributed_type": "MULTI_GPU", "gpu_ids": "all", "mixed_precision": "bf16"}, [], "bf16", None),
        ({"distributed_type": "MULTI_CPU", "use_cpu": True, "mixed_precision": "no"}, [], "fp32", None),
        (deepspeed(zero_stage=0) | {"mixed_precision": "bf16"}, [], "bf16", None),
        (deepspeed(zero_stage=2, gradient_clipping=1.0) | {"mixed_precision": "no"}, [], "fp32", 2),
        (deepspeed(zero_stage=3, zero3_init_flag=True, gradient_accumulation_steps="auto"), [], "bf16", 3),
        (FSDP, ["--use_deepspeed", "--zero_stage", "3"], "bf16", 3),  # as the refusal of FSDP advises
        (FSDP, ["--multi_gpu"], "bf16", None),
    ],
)
def test_a_configuration_decides_the_precision_and_the_engine(launched, config, flags, precision, zero_stage):
    layout = launched(config, *flags)
    assert (layout.precision, layout.zero_stage) == (precision, zero_stage)
    assert Layout.of_batch(16, precision="fp32", deepspeed="zero1").describe().count("ZeRO-1, fp32") == 1


def test_offloading_is_followed_and_accumulation_is_said_to_be_ignored(launched, capfd):
    layout = launched(deepspeed(zero_stage=2, offload_optimizer_device="cpu", gradient_accumulation_steps=4))
    assert layout.deepspeed["zero_optimization"]["offload_optimizer"] == {"device": "cpu"}
    assert "4 accumulation steps are ignored" in capfd.readouterr().err


def test_a_deepspeed_file_full_of_auto_is_followed(launched, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(hardware, "has_fast_bf16", lambda _: False)
    zero = {
        "stage": "auto",
        "offload_optimizer": {"device": "auto"},
        "reduce_bucket_size": "auto",
        "overlap_comm": True,
    }
    file = {"zero_optimization": zero, "bf16": {"enabled": True}, "fp16": {"enabled": "auto", "loss_scale": 0}}
    (tmp_path / "Mine.json").write_text(json.dumps(file | {"train_batch_size": "auto", "gradient_clipping": "auto"}))
    options = {"deepspeed_config_file": str(tmp_path / "Mine.json"), "zero3_init_flag": False}
    layout = launched({"distributed_type": "DEEPSPEED", "deepspeed_config": options}, "--zero_stage", "1")
    assert (layout.precision, layout.deepspeed) == ("bf16", {"zero_optimization": {"stage": 1, "overlap_comm": True}})
    assert "warning" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("config", "complaint"),
    [(FSDP, "set up for FSDP"), (deepspeed(zero_stage=3, offload_param_device="nvme"), "Offload to `cpu`")],
)
def test_what_cannot_be_followed_is_refused(launched, config, complaint):
    with pytest.raises(InputError, match=complaint):
        launched(config)


@pytest.mark.parametrize("backend", ["no", "inductor"])
def test_another_compiler_is_refused_with_advice_that_works(launched, backend):
    config = ONE | {"dynamo_config": {"dynamo_backend": "CUDAGRAPHS"}}
    with pytest.raises(InputError, match=f"--dynamo_backend {backend}"):
        launched(config)
    launched(config, "--dynamo_backend", backend)
    assert launcher.wants_compiling() == (backend == "inductor")


def test_cpu_is_followed_on_a_machine_with_a_gpu(launched, monkeypatch):
    launched(None, "--cpu")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert hardware.local_device().type == "cpu"


def test_the_ranks_of_mpirun_are_adopted(launched):
    launched({"distributed_type": "MULTI_CPU", "use_cpu": True})
    os.environ.update(OMPI_COMM_WORLD_RANK="1", OMPI_COMM_WORLD_SIZE="2")
    launcher.adopt_mpi_ranks()
    assert (os.environ["RANK"], Layout.of_batch(16).ranks) == ("1", 2)


@pytest.mark.parametrize(
    ("theirs", "flags", "imposed"),
    [({}, [], True), ({"OMP_NUM_THREADS": "1"}, [], False), ({}, ["--num_cpu_threads_per_process", "1"], False)],
)
def test_accelerates_one_thread_is_undone_unless_the_user_chose_it(launched, monkeypatch, theirs, flags, imposed):
    launched(None, *flags)
    monkeypatch.setattr(psutil.Process, "environ", lambda _: theirs)
    monkeypatch.setattr(torch, "set_num_threads", set_threads := mock.Mock())
    hardware.use_idle_cores()
    assert set_threads.called == imposed


@pytest.mark.parametrize(("allowed", "ranks", "threads"), [(16, 2, 4), (12, 2, 4), (4, 2, 2), (1, 2, 1), (12, 1, 8)])
def test_ranks_share_the_physical_cores_that_they_may_use(launched, monkeypatch, allowed, ranks, threads):
    launched(None)
    os.environ.update(OMP_NUM_THREADS="1", LOCAL_WORLD_SIZE=str(ranks))
    monkeypatch.setattr(psutil.Process, "environ", lambda _: {})
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 16 if logical else 8)
    monkeypatch.setattr("joblib.cpu_count", lambda **_: allowed)
    monkeypatch.setattr(torch, "set_num_threads", set_threads := mock.Mock())
    hardware.use_idle_cores()
    set_threads.assert_called_once_with(threads)
