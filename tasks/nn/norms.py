"""Lengths, steepest directions and projections for batches of images (N, C, H, W) on any device."""

import torch
from torch import Tensor


def per_image(values: Tensor) -> Tensor:
    """(N,) values in a shape that broadcasts over images."""
    return values.view(-1, 1, 1, 1)


def lengths(delta: Tensor, norm: str) -> Tensor:
    """Each row's norm. `l0` counts pixels."""
    if norm == "l0":
        return (delta != 0).any(1).sum((1, 2))
    # Torch's own norms are many times slower under L∞, and under L2 lose digits on large images.
    flat = delta.flatten(1)
    return torch.maximum(flat.amax(1), -flat.amin(1)) if norm == "linf" else flat.square().sum(1).sqrt_()


def steepest(gradient: Tensor, norm: str) -> Tensor:
    """For each row, the vector of norm 1 along which the loss rises fastest. A row of zeros stays one."""
    if norm == "linf":
        return gradient.sign()
    scaled = gradient / per_image(lengths(gradient, "linf").clamp_min(1e-37))  # Or tiny values would square to 0.
    return scaled.div_(per_image(lengths(scaled, "l2").clamp_min(1e-12)))


def project(x: Tensor, images: Tensor, radius: float | Tensor, norm: str) -> Tensor:
    """`x`, brought inside the L∞ or L2 ball around each image and inside the pixel range. A radius may be (N,)."""
    delta = x - images
    if norm == "l2":
        scale = (radius / lengths(delta, norm).clamp_min(1e-30)).clamp_max_(1)
        delta.mul_(per_image(scale))
    elif isinstance(radius, Tensor):
        delta.clamp_min_(per_image(-radius)).clamp_max_(per_image(radius))
    else:
        delta.clamp_(-radius, radius)
    return delta.add_(images).clamp_(0, 1)


def pixel_step(eps: float, norm: str, values: int) -> float:
    """The change to each of so many values that reaches the edge of the ball."""
    return eps if norm == "linf" else eps / float(values**0.5)
