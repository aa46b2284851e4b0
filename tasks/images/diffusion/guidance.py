"""Guidance: the gradient of a distance between an image and the query that it came from."""

from collections.abc import Callable
from typing import Literal

import torch
from pydantic import Field, field_validator
from torch import Tensor
from torch.nn import functional

from quintain.core.spec import Number, Spec
from quintain.tasks.images.diffusion.filters import blur, ssim
from quintain.tasks.images.diffusion.pretrained import Pretrained
from quintain.tasks.images.diffusion.vgg import VGG16, Vgg, lpips, unit

Distance = Literal["mixed", "vgg", "ssim", "lpips", "cosine", "mse"]


class Guidance(Spec):
    scale: Number | None = Field(None, ge=0)
    """The guidance scale s. By default RetPur's 150 at 256×256, in proportion to the area that is purified."""
    distance: Distance = "mixed"
    """`mixed` weighs `vgg`, one minus the cosine of relu3_3 features, with `ssim`. `cosine` and `mse` are of pixels."""
    ssim_weight: Number = Field(0.5, ge=0, le=1)
    """SSIM's share of the `mixed` distance."""
    kernel: int = Field(3, ge=1, le=99)
    """The side of the Gaussian filter that both images pass before they are compared."""
    sigma: Number = Field(0.5, ge=0)
    """That filter's standard deviation in pixels, or 0 for no filter."""
    features: Pretrained = VGG16
    """VGG-16's weights: a name on the Hugging Face Hub, or a file."""

    @field_validator("kernel")
    @classmethod
    def _check_odd(cls, kernel: int) -> int:
        if kernel % 2 == 0:
            raise ValueError("should be odd, or the filter would shift the image.")
        return kernel

    @property
    def perceptual(self) -> bool:
        """Whether the distance needs VGG."""
        return self.distance in ("mixed", "vgg", "lpips")

    def strength(self, x: Tensor, published: float = 150) -> float:
        """A distance is a mean over pixels, so each pixel's gradient falls as the area grows."""
        return published * x.shape[2] * x.shape[3] / 256**2 if self.scale is None else self.scale

    def distance_from(self, reference: Tensor, vgg: Vgg | None) -> Callable[[Tensor], Tensor]:
        """D(H(x), H(reference)) for each row, with both in [−1, 1]."""

        def seen(x: Tensor) -> tuple[Tensor, list[Tensor]]:
            pixels = blur((x + 1) / 2, self.kernel, self.sigma)
            return pixels, vgg(pixels, 5 if self.distance == "lpips" else 3) if vgg and self.perceptual else []

        other, others = seen(reference)

        def measure(x: Tensor) -> Tensor:
            pixels, features = seen(x)
            if self.distance == "mse":
                return (pixels - other).square().mean((1, 2, 3))
            if self.distance == "cosine":
                return 1 - functional.cosine_similarity(pixels.flatten(1), other.flatten(1))
            if self.distance == "lpips":
                return lpips(features, others)
            if self.distance == "ssim":
                return 1 - ssim(pixels, other)
            cosine = (unit(features[-1]) * unit(others[-1])).sum(1).mean((1, 2))
            return 1 - (cosine if self.distance == "vgg" else cosine.lerp(ssim(pixels, other), self.ssim_weight))

        return measure


def guidance_gradient(distance: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """∇D at `x`. It stays in the graph while an attack is differentiating the purifier."""
    traced = torch.is_grad_enabled() and x.requires_grad
    with torch.enable_grad():
        # A view of its own, or the gradient would also run through a reference that was made from `x`.
        x = x.view_as(x) if traced else x.detach().requires_grad_()
        return torch.autograd.grad(distance(x).sum(), x, create_graph=traced)[0]


def without_overshoot(step: Tensor, gap: Tensor) -> Tensor:
    """Each row's step, cut short where it comes nearest to the image that lies `gap` away."""
    along, squared = ((step * other).sum((1, 2, 3), keepdim=True) for other in (gap, step))
    return step * (along / squared.clamp_min(1e-12)).clamp(0, 1)
