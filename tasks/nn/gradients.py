"""Projected gradient descent where no meter counts: in training, on substitutes and on hash models."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Slope = Callable[[Tensor, int], Tensor | None]
"""From images (N, C, H, W) and the step's number to the gradient to descend, or None to stop."""


@dataclass(frozen=True)
class Ball:
    """The valid images within `eps` of each row of `centre`."""

    centre: Tensor
    eps: float
    norm: str = "linf"

    def project(self, x: Tensor) -> Tensor:
        delta = x - self.centre
        inside = delta.clamp(-self.eps, self.eps) if self.norm == "linf" else delta.renorm(2, 0, self.eps)
        return (self.centre + inside).clamp(0, 1)

    def random(self) -> Tensor:
        """A start from torch's global generator: uniform in the L∞ box, then projected."""
        return self.project(self.centre + self.eps * (2 * torch.rand_like(self.centre) - 1))


def pgd(slope: Slope, ball: Ball, start: Tensor, steps: int, size: float, norm: str | None = None) -> Tensor:
    """Steps of length `size` in `norm`, by default the ball's. A row whose gradient is zero stays where it is.

    Madry, Makelov, Schmidt, Tsipras and Vladu, "Towards deep learning models resistant to adversarial attacks",
    ICLR 2018.
    """
    x = start
    for step in range(steps):
        gradient = slope(x, step)
        if gradient is None:
            break
        if (norm or ball.norm) == "linf":
            direction = gradient.sign()
        else:
            length = torch.linalg.vector_norm(gradient, dim=(1, 2, 3), keepdim=True, dtype=torch.float64)
            direction = (gradient / length.clamp_min(1e-300)).to(x.dtype)
        x = ball.project(x - size * direction)
    return x


def gradient_of(loss: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """The gradient of the sum of `loss(x)`, so that each row's is its own."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(loss(x).sum(), x)[0]


def perturbed(loss: Callable[[Tensor], Tensor], clean: Tensor, eps: float, steps: int, size: float) -> Tensor:
    """L∞ examples to train on, which lower `loss` from a random start."""
    ball = Ball(clean, eps)
    return pgd(lambda x, _: gradient_of(loss, x), ball, ball.random(), steps, size)
