import os

import psutil
import pytest

from tests.support import BIN, output_of, start

SCRIPT = """
import torch
from multicourse.train.hardware import use_idle_cores

use_idle_cores()
print(torch.get_num_threads())
"""


@pytest.mark.launch
@pytest.mark.parametrize("chosen_by", [None, "variable", "flag"])
def test_accelerates_one_thread_is_undone_unless_the_user_chose_it(tmp_path, monkeypatch, chosen_by):
    if psutil.cpu_count(logical=False) < 2 or (hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) < 2):
        pytest.skip("needs two cores")
    if chosen_by != "variable":
        monkeypatch.delenv("OMP_NUM_THREADS")
    (tmp_path / "threads.py").write_text(SCRIPT)
    flags = ["--num_cpu_threads_per_process", 1] if chosen_by == "flag" else []
    threads = int(output_of(start([BIN / "accelerate", "launch", *flags, tmp_path / "threads.py"])))
    assert (threads == 1) == bool(chosen_by)
