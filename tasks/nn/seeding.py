"""Making torch code repeatable: its draws from the global generators, and its kernels on a GPU."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


def reseed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators that a user's module may draw from, and put them back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices):
        reseed(seed)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


@contextlib.contextmanager
def deterministic_kernels(device: str) -> Iterator[None]:
    """On a GPU, use kernels that add up in a fixed order. Torch warns of an operator that has none."""
    if device == "cpu":
        yield
        return
    mode, benchmark = torch.get_deterministic_debug_mode(), torch.backends.cudnn.benchmark
    torch.set_deterministic_debug_mode(mode or "warn")
    torch.backends.cudnn.benchmark = False  # It would choose among kernels by their timings.
    try:
        with sdpa_kernel(SDPBackend.MATH):  # The fused kernels of attention ignore "warn".
            yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        torch.backends.cudnn.benchmark = benchmark
