"""The forward process of equation 3 under DiffuSeq's square-root schedule, and its posterior."""

import torch
from torch import Tensor

T = 1000
_UNSETTLED = 0.5
"""Below this share of T the noise no longer changes which character is nearest."""


def signal(t: Tensor) -> Tensor:
    """ᾱ_t = 1 − √(t/T + 0.0001), scaled to 1 at t = 0."""
    return ((1 - (t / T + 1e-4).sqrt()) / 0.99).clamp(min=1e-6)


def noised(clean: Tensor, t: Tensor, noise: Tensor) -> Tensor:
    kept = signal(t)
    return kept.sqrt() * clean + (1 - kept).sqrt() * noise


def posterior(z: Tensor, clean: Tensor, t: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the deviation of q(z_s | z_t, z_0), for s < t."""
    now, then = signal(t), signal(s)
    step = now / then
    mean = (then.sqrt() * (1 - step) * clean + step.sqrt() * (1 - then) * z) / (1 - now)
    return mean, ((1 - step) * (1 - then) / (1 - now)).sqrt()


def time_at(progress: Tensor) -> Tensor:
    """The time after a share of the reverse process, spaced so that the signal's amplitude grows evenly.

    Characters settle while the noise is still several times the signal, so training and sampling both dwell there.
    """
    return torch.round(T * (1 - (1 - _UNSETTLED) * progress**2))
