"""Under a launcher: run several commands in one process group, since a launch costs more than a small run.

The argument is a JSON list of [command line, step to stop after or null]. Rank 0 prints each result on a line.
"""

import json
import sys

import torch.distributed as dist

from multicourse.cli import main
from tests.support import stop_after

dist.init_process_group("gloo")
for command, last_step in json.loads(sys.argv[1]):
    # One rank alone gets the signal, and must stop the other.
    with stop_after(last_step if dist.get_rank() == 1 else None):
        if status := main([*command, "--json"]):
            raise SystemExit(status)
    dist.barrier()
