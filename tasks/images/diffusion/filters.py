"""Gaussian blur and SSIM, differentiable twice and separate for each image."""

import functools

import torch
from torch import Tensor


def blur(x: Tensor, kernel: int, sigma: float) -> Tensor:
    """With reflected edges. Two matrix products are quicker than a convolution for each channel."""
    if not sigma or kernel == 1:
        return x
    down, across = (_band(side, kernel, sigma, x.device, x.dtype) for side in x.shape[2:])
    return down @ x @ across.T


@functools.lru_cache(maxsize=16)
def _band(side: int, kernel: int, sigma: float, device: torch.device, dtype: torch.dtype) -> Tensor:
    offsets = torch.arange(kernel) - kernel // 2
    weights = torch.softmax(-offsets.double().square() / (2 * sigma**2), 0)
    period = max(1, 2 * side - 2)
    places = (torch.arange(side)[:, None] + offsets) % period
    band = torch.zeros(side, side, dtype=torch.float64)
    return band.scatter_add(1, places.minimum(period - places), weights.expand(side, -1)).to(device, dtype)


def ssim(x: Tensor, y: Tensor) -> Tensor:
    """One value for each pair of images in [0, 1], under an 11-pixel Gaussian window.

    Wang, Bovik, Sheikh and Simoncelli, "Image quality assessment: from error visibility to structural similarity",
    IEEE TIP 2004. Edges are reflected instead of dropped.
    """
    mean_x, mean_y, squares, product = blur(torch.cat([x, y, x * x + y * y, x * y], 1), 11, 1.5).chunk(4, 1)
    joint, apart = 2 * mean_x * mean_y, mean_x.square() + mean_y.square()
    luminance = (joint + 0.01**2) / (apart + 0.01**2)
    structure = (2 * product - joint + 0.03**2) / (squares - apart + 0.03**2)
    return (luminance * structure).mean((1, 2, 3))
