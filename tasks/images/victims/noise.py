"""Gaussian noise that depends on each row's own seed, and so not on the batch that the row is in."""

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from quintain.core.steps import Array
from quintain.tasks.images.victims.hardening import Hardening


class RowNoise:
    def __init__(self, seeds: Array) -> None:
        self._seeds = seeds
        self._generators: list[torch.Generator] = []

    def like(self, x: Tensor) -> Tensor:
        """Standard normal values in the shape of `x`. Each call continues every row's stream."""
        if not self._generators:
            self._generators = [torch.Generator(x.device).manual_seed(seed) for seed in self._seeds.tolist()]
        noise = x.new_empty(x.shape)
        for row, generator in zip(noise, self._generators, strict=True):
            row.normal_(generator=generator)
        return noise


_rows: ContextVar[RowNoise | None] = ContextVar("rows", default=None)


@contextlib.contextmanager
def row_noise(seeds: Array | None) -> Iterator[None]:
    """Make noise layers draw from these seeds, one per row, instead of from torch's global generator."""
    token = _rows.set(None if seeds is None else RowNoise(seeds))
    try:
        yield
    finally:
        _rows.reset(token)


class LayerNoise(Hardening, name="layer-noise"):
    """Adds noise to the input of every convolution."""

    first: float
    inner: float

    @property
    def cost(self) -> float:
        return 0.3

    def modify(self, module: nn.Module) -> None:
        layers = [part for part in module.modules() if isinstance(part, nn.Conv2d)]
        for index, layer in enumerate(layers):
            layer.register_forward_pre_hook(functools.partial(_add_noise, self.inner if index else self.first))


def _add_noise(sigma: float, layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    x, rows = inputs[0], _rows.get()
    return x.add(rows.like(x) if rows else torch.randn(x.shape, dtype=x.dtype, device=x.device), alpha=sigma)
