"""The best rate of a model alone: its inputs are ready, nothing reads its answers, and every core runs a copy."""

import functools
import multiprocessing
import os
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit._freeze import freeze, optimize_for_inference
from torch.jit._trace import trace

from quintain.jobs.runtime.worker import keep_freed_memory
from quintain.tasks.nn.accelerate.fusion import fuse

CORES = len(os.sched_getaffinity(0))

Way = tuple[Callable[[Any], Any], Sequence[Any]]
"""A function, and the batches to give it."""

_SECONDS = 1.0


def best_rate(ways: Sequence[Way]) -> float:
    """Rows a second on all cores, in the fastest of these ways."""
    fork = multiprocessing.get_context("fork")
    together, rates = fork.Barrier(CORES), fork.SimpleQueue()
    copies = [fork.Process(target=lambda: rates.put(_rates(ways, together))) for _ in range(CORES)]
    for copy in copies:
        copy.start()
    for copy in copies:
        copy.join()
        assert not copy.exitcode
    return max(map(sum, zip(*(rates.get() for _ in copies), strict=True)))


@torch.no_grad()
def _rates(ways: Sequence[Way], together: Any) -> list[float]:
    torch.set_num_threads(1)
    keep_freed_memory()
    rates = []
    for forward, batches in ways:
        for batch in [*batches, batches[0]]:
            forward(batch)
        together.wait(300)
        start, rows = time.perf_counter(), 0
        while time.perf_counter() - start < _SECONDS:
            rows += sum(len(batch) for batch in batches if forward(batch) is not None)
        rates.append(rows / (time.perf_counter() - start))
    return rates


def classifier_ways(model: nn.Module, x: Tensor, gradients: bool = False) -> list[Way]:
    """Quintain's fused copy beside TorchScript's frozen one, or for gradients the original, at several batch sizes."""
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        other = model if gradients else optimize_for_inference(freeze(trace(model, x[:2])))
    forms = [(fuse(model, x), torch.channels_last), (other, torch.contiguous_format)]
    sizes = (1, 2, 4, 8) if x[0].numel() > 2**16 else (8, 16, 32, 64, 128, 256)
    return [
        (
            functools.partial(_gradient, form) if gradients else form,
            [x[torch.arange(size) % len(x)].contiguous(memory_format=layout)],
        )
        for form, layout in forms
        for size in sizes
    ]


@torch.enable_grad()
def _gradient(model: nn.Module, x: Tensor) -> Tensor:
    x = x.detach().requires_grad_()
    return torch.autograd.grad(model(x).sum(), x)[0]
