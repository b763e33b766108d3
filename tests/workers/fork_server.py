"""Runs each line's command in a new process that has its imports done. Prints its id, and then its exit status."""

import gc
import json
import os
import sys

from transformers import AutoModel, AutoTokenizer, ModernBertForMaskedLM  # noqa: F401

import multicourse.pretrain.job  # noqa: F401
from multicourse.cli import main

gc.freeze()
for line in sys.stdin:
    if (process := os.fork()) == 0:
        os._exit(main(json.loads(line)))
    print(process, flush=True)
    print(os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]), flush=True)
