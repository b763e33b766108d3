"""The other tests hide the GPUs. These give them back, to processes of their own."""

import json

import pytest

from tests.support import BIN, GPU_ENVIRONMENT, output_of, small_flags, start, torchrun

pytestmark = pytest.mark.gpu
ENGINES = [[], ["--deepspeed", "zero2"], ["--deepspeed", "zero3"], ["--deepspeed", "zero3-offload"]]


@pytest.fixture(scope="module")
def on_gpus():
    count = [BIN / "python", "-c", "import torch; print(torch.cuda.device_count())"]
    if not (gpus := int(output_of(start(count, env=GPU_ENVIRONMENT)))):
        pytest.skip("needs a CUDA device")

    def run(*command):
        launch = torchrun("-m", "multicourse", *command, "--json", ranks=min(gpus, 2))
        return json.loads(output_of(start(launch, env=GPU_ENVIRONMENT)))

    return run


@pytest.mark.parametrize("engine", ENGINES, ids=str)
@pytest.mark.parametrize("precision", ["fp32", "auto", "fp16"])
def test_gradients_equal_those_on_the_cpu(on_gpus, engine, precision):
    assert on_gpus("selfcheck", "--precision", precision, *engine)["relative_error"] < 0.06


@pytest.mark.parametrize("engine", ENGINES, ids=str)
def test_a_run_stops_resumes_and_learns(on_gpus, corpus, tmp_path, engine):
    flags = small_flags(corpus, width=32, steps=400, lr=6e-3, eval_sequences=40, precision="auto", out=tmp_path / "run")
    assert on_gpus("pretrain", *flags, *engine, "--max-minutes", 1e-9)["steps"] == 1
    assert on_gpus("pretrain", *flags, *engine)["eval"]["rtd/auc"] > 0.6
