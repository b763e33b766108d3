"""Prove the product on one GPU, in under ten minutes, with no network and no data but what this script makes up.

    python benchmarks/gpucheck.py --out gpucheck.json

It runs selfcheck, every training command through to a model that is loaded again, a stop and a resume, and the
benchmark beside stock transformers for each preset. It carries on past a failure, and its status is then 1.
"""

import contextlib
import importlib.util
import io
import json
import math
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from experiments import bare_parser

from multicourse.train.gpus import gpu_called

PRESETS = ("electra-small", "electra-base", "modern-base", "mcl-base")
COMMANDS_SHARE, BENCHMARK_SHARE = 0.4, 0.3  # of the time, at most, so that a check that hangs leaves some to the rest
LOG_LINES = 30  # kept of a check that fails
Figures = dict[str, Any]

PEOPLE = ["the chef", "a sailor", "my neighbour", "the painter", "her sister", "a child"]
DEEDS = ["cooked", "carried", "forgot", "painted", "found", "watched", "sold", "mended", "hid", "washed"]
THINGS = ["the meal", "a blue boat", "the garden gate", "some letters", "an empty basket", "the lamp"]
TOWNS = ["oslo", "lima", "cairo"]


def write_data(folder: Path) -> None:
    """A corpus, two sets of labels and questions, all from one small grammar."""
    rng = random.Random(0)
    rows = []
    for number in range(600):
        deed, town = rng.choice(DEEDS), rng.choice(TOWNS)
        things = " and ".join(rng.sample(THINGS, rng.randint(1, 3)))
        rows.append((number, f"{rng.choice(PEOPLE)} {deed} {things} in {town}.", deed, town))
    rows = list({row[1]: row for row in rows}.values())
    questions = [
        {"id": str(number), "question": "in what", "context": text}
        | {"answers": [{"text": town, "answer_start": text.index(town)}]}
        for number, text, _, town in rows
    ]
    files: dict[str, list[Any]] = {
        "corpus": [{"text": " ".join(row[1] for row in rng.sample(rows, rng.randint(1, 6)))} for _ in range(400)],
        "towns": [{"text": text, "label": town} for _, text, _, town in rows[:240]],
        "new-towns": [{"text": text, "label": town} for _, text, _, town in rows[240:300]],
        "deeds": [{"text": text, "label": deed} for _, text, deed, _ in rows[300:]],
        "train/questions": questions[:48],
        "test/questions": questions[48:72],
    }
    for name, lines in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def multicourse(command: str) -> Figures:
    """Run a command line in this process, and return its result."""
    from multicourse.cli import main

    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main([*command.split(), "--json"])
    require(status == 0, f"`multicourse {command}` ended with status {status}")
    return json.loads(output.getvalue())


def require(condition: bool, fault: str) -> None:
    if not condition:
        raise RuntimeError(fault)


def require_loadable(folder: str) -> None:
    """With stock transformers, on the CPU."""
    from transformers import AutoModel, AutoTokenizer

    inputs = AutoTokenizer.from_pretrained(folder)("a sailor found the lamp in oslo.", return_tensors="pt")
    states = AutoModel.from_pretrained(folder)(inputs["input_ids"]).last_hidden_state
    require(bool(states.isfinite().all()), f"{folder} gives states that are not finite")


def brief(summary: Figures) -> Figures:
    require(summary.get("finished", True), "the run did not finish")
    require(not summary.get("skipped_steps") or summary["precision"] == "fp16", "it skipped steps as not finite")
    return {name: summary[name] for name in ("precision", "tokens_per_second", "metrics") if name in summary}


@dataclass(frozen=True)
class Commands:
    """The checks that time nothing. They run in the folder that has the data."""

    small: bool

    def queues(self) -> list[list[str]]:
        """The checks of a queue build on each other, and the queues run side by side."""
        training = ["pretrain", "resume", "continuing", "soup", "finetune", "multitask", "meta", "robust"]
        if self.small:
            return [[*training, "selfcheck"]]
        variants = ["--precision auto", "--precision fp32", "--architecture electra", "--architecture mpnet"]
        compiled = ["--compile", "--compile --architecture electra"]
        if importlib.util.find_spec("deepspeed"):
            variants += ["--deepspeed zero1", "--deepspeed zero2", "--deepspeed zero3"]
            compiled += ["--compile --deepspeed zero2"]
        return [training, [f"selfcheck {flags}" for flags in variants], *([f"selfcheck {flags}"] for flags in compiled)]

    def run(self, name: str) -> Figures:
        return multicourse(name) if name.startswith("selfcheck") else getattr(self, name)()

    def machine(self) -> Figures:
        import torch

        from multicourse.train.hardware import local_device

        device = local_device()
        require(self.small or device.type == "cuda", "PyTorch sees no GPU. --small checks a CPU")
        versions = {library: metadata.version(library) for library in ("torch", "transformers", "accelerate")}
        return {"device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu", **versions}

    def pretrain(self) -> Figures:
        multicourse("prepare --corpus corpus.jsonl --vocab-size 150 --held-out-share 0.1 --out prepared")
        summary = multicourse(f"{self._pretraining} --out whole")
        require_loadable("whole/encoder")
        loss, unigram = summary["eval"]["loss/mlm"], summary["unigram_entropy"]
        require(self.small or loss < 0.95 * unigram, f"the generator's loss is {loss}, and word counts give {unigram}")
        return brief(summary) | {"generator_loss": loss, "unigram_entropy": unigram}

    def resume(self) -> Figures:
        require(not multicourse(f"{self._pretraining} --out parts --max-minutes 1e-9")["finished"], "it did not stop")
        resumed, whole = (multicourse(f"{self._pretraining} --out {out}")["eval"]["loss"] for out in ("parts", "whole"))
        # Some GPU kernels add in an order that varies, so two runs drift apart.
        require(math.isclose(resumed, whole, rel_tol=0.03), f"the held-out loss is {resumed}, and not {whole}")
        return {"held_out_loss": resumed, "uninterrupted": whole}

    def continuing(self) -> Figures:
        options = "--corpus prepared --recipe paper --steps 4 --batch-size 8 --eval-sequences 16"
        summary = multicourse(f"pretrain --init-from whole {options} --out continued")
        require_loadable("continued/encoder")
        return brief(summary)

    def soup(self) -> Figures:
        multicourse("ingredients --from whole --only re-mlm,re-rtd --steps 2 --out ingredients")
        multicourse("soup ingredients --method greedy --corpus prepared --out soup")
        require_loadable("soup")
        return {}

    def finetune(self) -> Figures:
        length = "--steps 12" if self.small else "--epochs 6"
        files = "--train towns.jsonl --dev new-towns.jsonl"
        summary = multicourse(f"finetune --model whole {files} {length} --lr 3e-3 --out towns")
        scored = multicourse("evaluate --model towns --data new-towns.jsonl")["metrics"]["accuracy"]
        accuracy = summary["metrics"]["accuracy"]
        require(abs(scored - accuracy) < 0.04, f"evaluate gives an accuracy of {scored}, and the run {accuracy}")
        require(self.small or accuracy > 0.8, f"the accuracy is only {accuracy}")
        return brief(summary)

    def multitask(self) -> Figures:
        summary = multicourse("multitask --model whole --tasks towns.jsonl deeds.jsonl --steps 4 --out tasks")
        require_loadable("tasks/model")
        return brief(summary)

    def meta(self) -> Figures:
        episodes = "--data deeds.jsonl --ways 2 --shots 2 --queries 2 --episodes 2 --inner-steps 1"
        summary = multicourse(f"meta --model whole {episodes} --algorithm maml --steps 2 --tasks-per-step 2 --out meta")
        require_loadable("meta/model")
        return brief(summary) | {"accuracy": multicourse(f"fewshot --model meta {episodes}")["accuracy"]}

    def robust(self) -> Figures:
        options = "--steps 2 --seeds 1 --lr 1e-3 --synonyms none"
        return brief(multicourse(f"robust --model whole --train train --test test {options} --out robust"))

    @property
    def _pretraining(self) -> str:
        size = "--layers 2 --width 32 --heads 2 --steps 10 --batch-size 8" if self.small else "--steps 100"
        return f"pretrain --corpus prepared --courses rtd,std,itd {size} --eval-every 100 --eval-sequences 32"


def serve(connection: Connection, folder: Path, commands: Commands, log: Path) -> None:
    """Run each check that is named, and send back its figures or its error."""
    os.chdir(folder)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    with contextlib.suppress(EOFError):
        while name := connection.recv():
            try:
                connection.send({"passed": True, **commands.run(name)})
            except Exception as error:  # whatever went wrong is the check's result
                traceback.print_exc()
                connection.send(failure(f"{type(error).__name__}: {error}"))


def failure(error: str) -> Figures:
    return {"passed": False, "error": error}


def with_messages(result: Figures, log: str) -> Figures:
    """Warnings include that of a fast kernel that failed its check, and gave way to a slower one."""
    lines = log.splitlines()
    warnings = list(dict.fromkeys(line for line in lines if line.startswith("warning:")))
    return result | {"warnings": warnings} | ({} if result["passed"] else {"log": lines[-LOG_LINES:]})


class Worker:
    """Checks share a process, to save its imports. One that fails may leave CUDA broken, so the next gets a new one."""

    def __init__(self, folder: Path, commands: Commands) -> None:
        self._log = Path(tempfile.mkdtemp(dir=folder), "log")
        self._arguments = folder, commands, self._log
        self._process: Any = None

    def run(self, name: str, seconds: float) -> Figures:
        self._log.write_text("")
        if self._process is None:
            self._connection, theirs = multiprocessing.Pipe()
            self._process = multiprocessing.get_context("spawn").Process(target=serve, args=(theirs, *self._arguments))
            self._process.start()
            theirs.close()
        try:
            self._connection.send(name)
            result = self._connection.recv() if self._connection.poll(seconds) else failure("out of time")
        except (EOFError, ConnectionError):
            result = failure("its process crashed")
        if not result["passed"]:
            self.close()
        return with_messages(result, self._log.read_text(errors="replace"))

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None


def benchmark(preset: str, options: list[str], device: str, seconds: float) -> Figures:
    """Our step beside stock's, with its share of the card's peak and a profile."""
    command = [sys.executable, str(Path(__file__).with_name("step.py")), "--preset", preset, "--baselines", "Stock"]
    command += ["--attention", "sdpa", "--rounds", "1", "--json", "--profile", *options]
    try:
        finished = subprocess.run(command, capture_output=True, timeout=seconds, check=False)
    except subprocess.TimeoutExpired as error:
        return with_messages(failure("out of time"), (error.stderr or b"").decode(errors="replace"))
    if finished.returncode:
        result = failure(f"benchmarks/step.py ended with status {finished.returncode}")
    else:
        result = {"passed": True, **json.loads(finished.stdout.splitlines()[-1])}
        gpu = gpu_called(device)
        result["share_of_peak"] = result["operations_per_second"] / (1e12 * gpu.teraflops) if gpu else None
    return with_messages(result, finished.stderr.decode(errors="replace"))


class Results:
    """Written after every check, so that a lost machine loses only one."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.Lock()
        self.checks: dict[str, Figures] = {}

    @property
    def passed(self) -> bool:
        return all(result["passed"] for result in self.checks.values())

    def record(self, name: str, check: Callable[[float], Figures], deadline: float) -> None:
        started = time.monotonic()
        result = check(deadline - started) if started < deadline else failure("no time was left for it")
        result["seconds"] = round(time.monotonic() - started, 1)
        outcome = "passed" if result["passed"] else f"FAILED: {result['error']}"
        if result.get("speed_up"):
            outcome += f", {result['tokens_per_second']:,.0f} tokens/s, {result['speed_up']:.2f} times stock"
        if result.get("share_of_peak"):
            outcome += f", {result['share_of_peak']:.0%} of the peak"
        with self._lock:
            self.checks[name] = result
            self.write(finished=False)
            print(f"{name:<44}{result['seconds']:>5.0f} s  {outcome}", flush=True)

    def write(self, *, finished: bool) -> None:
        content = {"passed": finished and self.passed, "finished": finished, "checks": self.checks}
        self.path.write_text(json.dumps(content, indent=2) + "\n")


def check_all(results: Results, folder: Path, seconds: float, *, small: bool) -> None:
    started, commands = time.monotonic(), Commands(small)
    queues = commands.queues()
    workers = [Worker(folder, commands) for _ in queues]

    def work_through(queue: list[str], worker: Worker) -> None:
        with contextlib.closing(worker):  # which frees the card's memory
            for name in queue:
                results.record(name, partial(worker.run, name), started + COMMANDS_SHARE * seconds)

    results.record("machine", partial(workers[0].run, "machine"), started + COMMANDS_SHARE * seconds)
    if not results.passed:
        return
    write_data(folder)
    with ThreadPoolExecutor(len(queues)) as threads:
        list(threads.map(work_through, queues, workers))

    device = results.checks["machine"]["device"]
    options = ["--small", "--corpus", str(folder / "corpus.jsonl")] if small else []
    for preset in PRESETS[:1] if small else PRESETS:
        deadline = min(started + seconds, time.monotonic() + BENCHMARK_SHARE * seconds)
        results.record(f"benchmark {preset}", partial(benchmark, preset, options, device), deadline)


def main() -> int:
    parser = bare_parser(__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpucheck.json"), help="the results file, which must be new")
    parser.add_argument("--minutes", type=float, default=9.5, help="a check that would end later fails")
    parser.add_argument("--small", action="store_true", help="a few steps of tiny models, for a CPU")
    options = parser.parse_args()
    if options.out.exists() or not options.out.parent.is_dir():
        parser.error(f"--out {options.out} should be a new file in a folder that exists")

    results = Results(options.out)
    with tempfile.TemporaryDirectory() as scratch:
        # The benchmarks' own scratch folders go there too, in case one is ended for its time.
        os.environ.update(HF_HUB_OFFLINE="1", MULTICOURSE_CACHE=str(Path(scratch, "cache")), TMPDIR=scratch)
        check_all(results, Path(scratch), 60 * options.minutes, small=options.small)
    results.write(finished=True)
    print(f"The figures are in {results.path}")
    return 0 if results.passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
