import sys

import pytest

from tests.support import output_of, start

WITHOUT_TORCH = """
import sys
sys.modules.update(torch=None, transformers=None)
from multicourse.cli import main
print([main(line.split()) for line in sys.argv[1:]])
"""


def test_a_mistyped_path_is_refused_before_torch_is_imported(tmp_path):
    (tmp_path / "reviews.csv").touch()
    lines = [
        "finetune --model owner/name --train reviewz.csv",
        "finetune --model ./nowhere --train reviews.csv",
        "predict --model owner/name --input reviews.csv --out reviews.csv",
        "evaluate --model owner/name --data reviewz.csv",
        "pretrain --corpus ./nowhere",
        "export ./nowhere --format onnx --out new",
        "soup ./one ./other",
    ]
    assert output_of(start([sys.executable, "-c", WITHOUT_TORCH, *lines], cwd=tmp_path)) == f"{[2] * len(lines)}\n"


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_served_model_takes_only_the_cores_that_the_process_may_use():
    code = """
import os, pathlib
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from multicourse.finetune.model.onnx_model import new_session
print(new_session(pathlib.Path("tests/stored/onnx-1/int8/model.onnx")).get_session_options().intra_op_num_threads)
"""
    assert output_of(start([sys.executable, "-c", code], env={"OMP_NUM_THREADS": ""})) == "1\n"
