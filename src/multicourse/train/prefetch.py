"""Making the next steps' batches while a GPU works on this one's.

They are made in processes of their own. A thread would hold Python's lock while the GPU waits for its next kernel.
"""

import gc
import io
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from functools import cached_property
from multiprocessing.reduction import ForkingPickler
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from multicourse.console import warn
from multicourse.train.launcher import STOP_SIGNALS
from multicourse.train.stage import with_tensors

Made = TypeVar("Made")

WORKERS = 4  # a core corrupts about a million tokens a second, and a GPU can train a small model on as many
LONGEST_WAIT = 120  # seconds. A process that is forked after NCCL has started can inherit a held lock

_shared: WeakValueDictionary[int, object] = WeakValueDictionary()  # by id, which a forked process has alike
_workers_make: Callable[[range], Any]


class Prefetcher(Generic[Made]):
    """`make` must depend on its positions alone. Then a batch is the same whether or not it was expected.

    `shared` are objects that batches refer to. The worker sends them back by identity, and copies all else.
    """

    def __init__(self, make: Callable[[range], Made], device: torch.device, shared: Sequence[object] = ()) -> None:
        self._make, self._device = make, device
        self._expected: dict[range, Future[Any]] = {}
        self._ready: dict[range, Made] = {}
        # Only Linux forks safely, and any other start would run the user's script again.
        self._forks = device.type == "cuda" and sys.platform == "linux" and not multiprocessing.current_process().daemon
        _shared.update({id(each): each for each in shared})

    def expect(self, parts: Sequence[range]) -> None:
        """Those that have arrived are unpacked, so that none of it is left until the device is idle."""
        arrived = {*self._ready, *(part for part, coming in self._expected.items() if coming.done())}
        self._ready = {part: self.take(part) for part in parts if part in arrived}
        try:
            self._expected = {
                part: self._expected.get(part) or self._ask(part) for part in parts if part not in arrived
            }
        except (BrokenExecutor, OSError) as error:
            self._go_on_with_a_thread(error)

    def take(self, positions: range) -> Made:
        if positions in self._ready:
            return self._ready.pop(positions)
        coming = self._expected.pop(positions, None)
        try:
            made = coming.result(LONGEST_WAIT if self._forks else None) if coming else self._make(positions)
        except (BrokenExecutor, TimeoutError) as error:
            self._go_on_with_a_thread(error)
            made = self._make(positions)
        return _pinned(ForkingPickler.loads(made) if isinstance(made, bytes) else made, self._device)

    def _ask(self, positions: range) -> Future[Any]:
        self._workers.rotate()
        return self._workers[0].submit(_make_and_pack if self._forks else self._make, positions)

    @cached_property
    def _workers(self) -> deque[Executor]:
        """Not one pool, which would wait for ever to end the others once it lost one."""
        if not self._forks:
            return deque([ThreadPoolExecutor(1, "prefetch")])
        forking = multiprocessing.get_context("fork")
        return deque(ProcessPoolExecutor(1, forking, _start_worker, (self._make,)) for _ in range(WORKERS))

    def _go_on_with_a_thread(self, error: Exception) -> None:
        warn(f"A process that makes batches is lost, so training goes on more slowly without any: {error!r}")
        self._forks, self._expected = False, {}
        for worker in vars(self).pop("_workers", ()):
            for process in list((getattr(worker, "_processes", None) or {}).values()):
                process.kill()  # or Python would wait for a stuck one as it exits


def _pinned(batch: Any, device: torch.device) -> Any:
    """Only a copy from pinned memory leaves the host free to go on."""
    return with_tensors(batch, Tensor.pin_memory) if device.type == "cuda" else batch


def _start_worker(make: Callable[[range], Any]) -> None:
    global _workers_make
    _workers_make = make
    gc.freeze()  # collecting the parent's garbage could call CUDA, which a forked process may not
    torch.set_num_threads(1)  # the parent's OpenMP threads do not exist here
    for name in STOP_SIGNALS:  # a scheduler sends them to the whole group, and the parent must get to save first
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _make_and_pack(positions: range) -> bytes:
    _BatchPickler(packed := io.BytesIO()).dump(_workers_make(positions))
    return packed.getvalue()


class _BatchPickler(ForkingPickler):
    """PyTorch would put each tensor in shared memory, which is slow for small ones, and scarce in a container."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return torch.from_numpy, (value.numpy(),)
        return (_shared_object, (id(value),)) if id(value) in _shared else NotImplemented


def _shared_object(identity: int) -> object:
    return _shared[identity]
