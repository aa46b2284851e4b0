"""The reverse process of every diffusion purifier."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from quintain.tasks.images.diffusion.prior import Prior

Noise = Callable[[Tensor], Tensor]
"""Standard normal values in the shape of a tensor."""
Guide = Callable[[Tensor, int, range], Tensor]
"""From x, its level and some levels to what guidance subtracts over those levels."""


def respaced(depth: int, steps: int | None) -> list[int]:
    """Evenly spaced levels from `depth` down to 0: one more than there are calls to the denoiser."""
    steps = min(steps or depth, depth)
    return [-(-depth * step // steps) for step in range(steps, -1, -1)]


def diffuse(prior: Prior, x: Tensor, level: int, noise: Noise) -> Tensor:
    return math.sqrt(prior.signal[level]) * x + math.sqrt(1 - prior.signal[level]) * noise(x)


def posterior_variance(prior: Prior, level: int, lower: int) -> float:
    """σ² of q(x_lower | x_level, x_0)."""
    high, low = prior.signal[level], prior.signal[lower]
    return (1 - high / low) * (1 - low) / (1 - high)


def reverse(prior: Prior, x: Tensor, levels: Sequence[int], noise: Noise, guide: Guide | None = None) -> Tensor:
    """Ancestral sampling from `x` in [−1, 1] at `levels[0]`, with one call to the denoiser for each jump.

    Ho, Jain and Abbeel, "Denoising diffusion probabilistic models", NeurIPS 2020, algorithm 2; jumps and learned
    variance from Nichol and Dhariwal, "Improved denoising diffusion probabilistic models", ICML 2021, §3.1 and §4.
    Guidance shifts the mean. That of the levels which a jump passes over is applied before the denoiser, which
    would have seen it had they been visited, and that of its last level is taken at the mean.
    """
    denoise = prior if x.shape[2:] == prior.size else prior.tiled
    for level, lower in itertools.pairwise(levels):
        jumps = level - lower > 1
        if guide and jumps:
            x = x - guide(x, level, range(level, lower + 1, -1))
        # The last call's activations are the first that a backward pass needs, so recomputing them saves nothing.
        recompute = torch.is_grad_enabled() and x.requires_grad and lower > 0
        answer = checkpoint(denoise, x, level, use_reentrant=False) if recompute else denoise(x, level)
        clean, learned = answer[:, : prior.channels], answer[:, prior.channels :]
        high, low = prior.signal[level], prior.signal[lower]
        beta = 1 - high / low
        mean = (math.sqrt(low) * beta * clean + math.sqrt(1 - beta) * (1 - low) * x) / (1 - high)
        if guide:
            mean = mean - guide(mean if jumps else x, lower + 1, range(lower + 1, lower, -1))
        x = mean + _deviation(prior, level, lower, learned) * noise(x) if lower else mean
    return x


def _deviation(prior: Prior, level: int, lower: int, learned: Tensor) -> Tensor | float:
    """A fixed variance is always the posterior's: over a long jump, β would add more noise than the level has."""
    small, large = posterior_variance(prior, level, lower), 1 - prior.signal[level] / prior.signal[lower]
    if prior.variance == "learned_range":
        return (math.log(small) / 2 + (learned + 1) / 4 * math.log(large / small)).exp()
    if prior.variance == "learned":
        return (learned.clamp_min(1e-20) * small / posterior_variance(prior, level, level - 1)).sqrt()
    return math.sqrt(small)
