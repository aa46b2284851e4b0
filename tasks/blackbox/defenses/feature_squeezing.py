"""Feature squeezing."""

from typing import Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from quintain.tasks.blackbox.detection import DetectionDefense
from quintain.tasks.images.defense import Differentiable


class FeatureSqueezing(DetectionDefense, name="feature-squeezing"):
    """Rejects an image whose probabilities change much when its bit depth is cut, or when it is median-filtered.

    Xu, Evans and Qi, "Feature squeezing: detecting adversarial examples in deep neural networks", NDSS 2018: the
    joint detector, whose score is the largest L1 distance over the squeezers. The defaults are the paper's for
    MNIST on grey images and for CIFAR-10 on colour ones, without the non-local means that it adds for colour.
    """

    bits: int | None = Field(None, ge=1, le=8)
    """The bits kept of each channel. By default 1 for grey images and 5 for colour."""
    median: int = Field(2, ge=1, le=7)
    """The side of the median filter, or 1 for none."""

    @model_validator(mode="after")
    def _check_something_is_squeezed(self) -> Self:
        if self.bits == 8 and self.median == 1:
            raise ValueError("with 8 bits and no median filter, it would squeeze nothing.")
        return self

    @property
    def victim_calls(self) -> int:
        """Once for the answer, and for the score on the image and on each squeezed copy."""
        return 3 + (self.median > 1)

    def score(self, x: Tensor, victim: Differentiable) -> Tensor:
        squeezed = [reduce_depth(x, self.bits or (1 if x.shape[1] == 1 else 5))]
        if self.median > 1:
            squeezed.append(median_filter(x, self.median))
        plain = victim(x).softmax(1)
        return torch.stack([(victim(each).softmax(1) - plain).abs().sum(1) for each in squeezed]).amax(0)


def reduce_depth(x: Tensor, bits: int) -> Tensor:
    """Rounded forwards, and the identity backwards (BPDA)."""
    top = (1 << bits) - 1
    return (x.detach() * top).round() / top + (x - x.detach())


def median_filter(x: Tensor, side: int) -> Tensor:
    """As SciPy's, which the paper uses: edges are mirrored, and of two middle values the greater is taken."""
    for axis in (2, 3):
        before, after = x.narrow(axis, 0, side // 2), x.narrow(axis, x.shape[axis] - (side - 1) // 2, (side - 1) // 2)
        x = torch.cat([before.flip(axis), x, after.flip(axis)], axis)
    return x.unfold(2, side, 1).unfold(3, side, 1).flatten(4).sort(4).values[..., side**2 // 2]
