"""Telling whether a network is the one that a cache key stands for."""

import hashlib
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from quintain.core.steps import Array


def weights_digest(module: nn.Module) -> str:
    """Of its kinds of layer, and of every tensor that they hold."""
    loose = [value for part in module.modules() for value in vars(part).values() if torch.is_tensor(value)]
    layers = repr([type(part).__name__ for part in module.modules()])
    return tensors_digest([*module.parameters(), *module.buffers(), *loose], layers)


def tensors_digest(tensors: Iterable[Tensor], prefix: str = "") -> str:
    digest = hashlib.sha256(prefix.encode())
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def fixed_inputs(count: int, shape: tuple[int, ...]) -> Array:
    """Inputs in [0, 1] that are the same on every machine. Every other one is smooth, as photographs are."""
    noise = np.random.default_rng(0).random((count, *shape), np.float32)
    noise[1::2] = abs((noise[1::2] - 0.5).cumsum(-1) / 4 % 2 - 1)
    return noise
