"""The shell scripts, with stand-ins for SLURM and pip, and the GPU's benchmarks in their small forms."""

import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.support import BIN, ROOT, free_port, logged, output_of, small_flags, start, wait_for, warm_processes


def write_program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def sbatch(tmp_path):
    """srun leaves the id of its task, which is the real torchrun, and scontrol notes a request to requeue."""
    programs = tmp_path / "bin"
    write_program(programs / "srun", f'echo $$ >"{tmp_path}/task"; shift 2; SLURM_NODEID=0 exec "$@"')
    write_program(
        programs / "scontrol", f'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" >"{tmp_path}/asked"; fi'
    )
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "node1", "SLURM_NNODES": "1", "SLURM_CPUS_PER_TASK": "2"}
    job |= {"NPROC_PER_NODE": "2", "MASTER_PORT": str(free_port()), "PATH": f"{programs}:{BIN}:{os.environ['PATH']}"}
    return lambda *command: start(["bash", "scripts/slurm.sh", *command], env=job)


@pytest.mark.launch
def test_slurms_warning_goes_through_torchrun_saves_and_requeues(sbatch, corpus, tmp_path):
    run = tmp_path / "run"
    job = sbatch("pretrain", *small_flags(corpus, steps=100_000, out=run))
    wait_for(lambda: job.poll() is not None or ((run / "metrics.jsonl").exists() and logged(run)), pause=0.1)
    os.kill(int((tmp_path / "task").read_text()), signal.SIGUSR1)
    output, errors = job.communicate(timeout=300)
    assert job.returncode == 0, errors
    assert (tmp_path / "asked").read_text() == "requeue 7\n"
    summary = json.loads(output)
    assert (summary["finished"], summary["world_size"]) == (False, 2)
    assert (run / f"checkpoints/step-{summary['steps']:08}").is_dir()


@pytest.mark.parametrize(
    ("torchrun", "options", "status"),
    [
        ("""echo '{"finished": true}'""", ["--out", "run"], 0),
        ("""echo '{"finished": true}'; exit 1""", ["--out=run"], 0),  # the warning came in the last step
        ("exit 1", ["--out", "run"], 1),
        ("""echo '{"finished": false}'""", [], 2),
        ("""echo '{"finished": false}'""", ["--out", "run", "--overwrite"], 2),
    ],
)
def test_a_job_that_finished_failed_or_could_not_resume_is_not_requeued(sbatch, tmp_path, torchrun, options, status):
    write_program(tmp_path / "bin/torchrun", torchrun)
    job = sbatch("pretrain", *options)
    job.communicate(timeout=60)
    assert (job.returncode, (tmp_path / "asked").exists()) == (status, False)


@pytest.mark.parametrize(
    ("system", "builds", "is_installed"), [("Linux", True, True), ("Linux", False, False), ("Darwin", True, False)]
)
def test_the_set_up_leaves_deepspeed_out_where_it_cannot_install(tmp_path, system, builds, is_installed):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for name in ("requirements.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    write_program(tmp_path / "bin/uname", f"echo {system}")
    refusal = "" if builds else 'case "$*" in *deepspeed==*) exit 1 ;; esac'
    write_program(
        tmp_path / ".venv/bin/python", f'{refusal}\nfor last; do :; done\ncat "$last" >>log || echo "$last" >>log'
    )
    environment = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    done = subprocess.run(["sh", tmp_path / "scripts/setup.sh"], env=environment, capture_output=True, check=True)
    installed = (tmp_path / "log").read_text()
    assert ("torch==" in installed, "deepspeed==" in installed) == (True, is_installed)
    assert (b"DeepSpeed was left out" in done.stderr) != is_installed


def test_the_step_benchmark_runs_beside_stock_transformers():
    command = [
        "benchmarks/step.py",
        "--small",
        "--rounds",
        1,
        "--steps",
        1,
        "--attention",
        "eager",
        "--profile",
        "--json",
    ]
    figures = json.loads(output_of(start([sys.executable, *command])).splitlines()[-1])
    assert figures["speed_ups"].keys() == {"Stock", "StockWithSparseHead"}
    assert figures["profile"]


@pytest.mark.launch
def test_the_study_stops_resumes_and_scores_each_encoder(real_data, finished_run, tmp_path, monkeypatch):
    context = warm_processes()
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr("workers.multiprocessing", SimpleNamespace(get_context=lambda _: context))

    def study(*options):
        command = ["study.py", *map(str, [tmp_path / "packed", "--small", *options])]
        with mock.patch.object(sys, "argv", command), mock.patch.dict(os.environ):
            importlib.import_module("study").main()

    study("--pack", real_data, "--baseline", finished_run / "generator")
    options = ["--out", tmp_path / "study", "--arms", "mlm", "--tasks", "glue-rte", "--jobs", 1]
    with pytest.raises(SystemExit, match="The same command goes on"):
        study(*options, "--max-minutes", 0)
    shutil.rmtree(tmp_path / "packed")
    study(*options)
    rows = [line.split("|")[1:-1] for line in (tmp_path / "study/results.md").read_text().splitlines()[:8]]
    scored = [row[0].strip() for row in rows[2:] if row[rows[0].index(" RTE* ")].strip()]
    assert scored == ["bert-tiny", "mlm"]
