"""Keeping torch's CPU threads from spinning while they wait for each other."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch


@contextlib.contextmanager
def sleeping_threads() -> Iterator[None]:
    """Within this, an OpenMP thread that waits goes to sleep at once.

    Otherwise it spins for milliseconds, and on a busy machine or under a CPU quota it takes the time of the thread that
    it waits for. `OMP_WAIT_POLICY` is read when torch is imported, which in a user's process has already happened. But
    OpenMP also stops spinning while it has more threads than CPUs, so this keeps a team of idle ones.
    """
    if torch.get_num_threads() == 1:
        yield
        return
    linked = ctypes.CDLL(torch._C.__file__)
    with ThreadPoolExecutor(1) as owner:  # A team lasts as long as the thread that started it.
        owner.submit(linked.GOMP_parallel, linked.getpid, None, len(os.sched_getaffinity(0)) + 1, 0).result()
        yield
