"""Counter-based random numbers on any device. A row's draw depends on its stream and the counter alone.

`streams` holds an int64 for each row. The generator is SplitMix64 (Steele, Lea and Flood, OOPSLA 2014).
"""

import math

import torch
from torch import Tensor

_GAMMA, _FIRST, _SECOND = (value - 2**64 for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def bits(streams: Tensor, counter: int | Tensor, count: int) -> Tensor:
    """(N, count) int64 with every bit random. `counter` names the draw, for all rows or for each."""
    start = _mix(_mix(streams.clone()).add_(counter))
    return _mix(start[:, None] + torch.arange(1, count + 1, device=streams.device) * _GAMMA)


def uniform(streams: Tensor, counter: int | Tensor, *shape: int) -> Tensor:
    """(N, *shape) float32 in [0, 1)."""
    words = _words(streams, counter, shape, torch.int32)
    return words.bitwise_and_(2**24 - 1).float().mul_(2.0**-24)


def normal(streams: Tensor, counter: int | Tensor, *shape: int) -> Tensor:
    """(N, *shape) standard normal values, by Box and Muller's transform."""
    count = math.prod(shape)
    radius, angle = uniform(streams, counter, 2, -(-count // 2)).unbind(1)
    radius, angle = radius.add_(2.0**-24).log_().mul_(-2).sqrt_(), angle.mul_(2 * math.pi)
    values = torch.cat([angle.cos().mul_(radius), angle.sin().mul_(radius)], 1)
    return values[:, :count].reshape(len(streams), *shape)


def signs(streams: Tensor, counter: int | Tensor, *shape: int) -> Tensor:
    """(N, *shape) fair draws of ±1."""
    return (_words(streams, counter, shape, torch.int8) >> 7).bitwise_or_(1).float()


def _words(streams: Tensor, counter: int | Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    count = math.prod(shape)
    words = bits(streams, counter, -(-count * dtype.itemsize // 8)).view(dtype)
    return words[:, :count].reshape(len(streams), *shape)


def _mix(z: Tensor) -> Tensor:
    for shift, factor in ((30, _FIRST), (27, _SECOND), (31, None)):
        z ^= (z >> shift).bitwise_and_(2 ** (64 - shift) - 1)  # Torch's shift repeats the sign bit.
        if factor:
            z *= factor
    return z
