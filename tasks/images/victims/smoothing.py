"""JPEG compression and total-variation minimisation."""

import io

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from quintain.tasks.images.victims.hardening import Hardening
from quintain.tasks.nn.devices import to_device

_CACHED_VALUES = 2**16


class Smoothing(Hardening, name="smoothing"):
    """Shows the network its images as `jpeg` and then `minimise_variation` leave them."""

    quality: int | None
    weight: float
    iterations: int

    @property
    def cost(self) -> float:
        return 0.7

    def apply(self, x: Tensor) -> Tensor:
        x = x if self.quality is None else jpeg(x, self.quality)
        if not self.weight:
            return x
        rows = max(1, _CACHED_VALUES // x[0].numel()) if x.is_cpu else len(x)
        return torch.cat([minimise_variation(part, self.weight, self.iterations) for part in x.split(rows)])

    def batch(self, module: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
        return self.apply(x)


def jpeg(x: Tensor, quality: int) -> Tensor:
    """Each image of `x` (N, C, H, W), saved as a JPEG file and read again."""
    pixels = (x * 255).round().byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()
    for image in pixels[..., 0] if x.shape[1] == 1 else pixels:
        file = io.BytesIO()
        Image.fromarray(image).save(file, "JPEG", quality=quality)
        image[...] = np.asarray(Image.open(file, formats=["JPEG"]))
    return to_device(pixels, x.device).permute(0, 3, 1, 2).contiguous().to(x.dtype) / 255


def minimise_variation(x: Tensor, weight: float, iterations: int) -> Tensor:
    """The z that minimises ½‖z − x‖² + weight·TV(z) in each channel, with isotropic TV.

    Beck and Teboulle's fast gradient projection on the dual (IEEE Transactions on Image Processing, 2009).
    """
    x = x.contiguous()

    def primal(dual: Tensor) -> Tensor:  # x + div(dual)
        z = x + dual[0] + dual[1]
        z[..., 1:, :] -= dual[0, ..., :-1, :]
        z[..., 1:] -= dual[1, ..., :-1]
        return z

    dual = ahead = x.new_zeros((2, *x.shape))
    t = 1.0
    for _ in range(iterations):
        z, new = primal(ahead), ahead.clone()
        new[0, ..., :-1, :].add_(z.diff(dim=-2), alpha=1 / 8)
        new[1, ..., :-1].add_(z.diff(dim=-1), alpha=1 / 8)
        new /= (new[0].square() + new[1].square()).sqrt_().div_(weight).clamp_min_(1)
        later = (1 + (1 + 4 * t * t) ** 0.5) / 2
        dual, ahead, t = new, (new - dual).mul_((t - 1) / later).add_(new), later
    return primal(dual).clamp_(0, 1)
