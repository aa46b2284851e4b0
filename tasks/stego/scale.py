"""Putting features on the scale of the training covers."""

from dataclasses import dataclass

import safetensors.torch
import torch
from torch import Tensor

from quintain.core.errors import QuintainError
from quintain.core.steps import Context, Output, Ref, Step
from quintain.tasks.nn.seeding import seeded
from quintain.tasks.stego.extractor import read_features

_FEWEST_COVERS = 8
_MOST_WHITENED = 1024
_RIDGE = 0.01


@dataclass(frozen=True)
class Scale:
    roots: Tensor
    """Whether square roots are taken first."""
    mean: Tensor
    spread: Tensor
    axes: Tensor
    """(features, rank): the principal axes of the standardised covers."""
    variance: Tensor
    """Along each."""

    @staticmethod
    def fit(covers: Tensor, roots: bool) -> "Scale":
        x = covers.sqrt() if roots else covers
        spread, mean = torch.std_mean(x, dim=0)
        # A feature that hardly varies among these covers must not explode on the next.
        spread = spread.clamp_min(spread[spread > 0].median().nan_to_num(1) / 10)
        # More axes than a quarter of the covers would describe those covers and no others.
        rank = min(x.shape[1], len(x) // 4, _MOST_WHITENED)
        with seeded(0):
            _, sizes, axes = torch.svd_lowrank((x - mean) / spread, rank, niter=1)
        return Scale(torch.tensor(roots), mean, spread, axes.contiguous(), sizes.square() / len(x))

    @staticmethod
    def load(context: Context, fitted: Ref) -> "Scale":
        return Scale(**safetensors.torch.load(context.data(fitted, "scale")))

    def standardised(self, context: Context, shards: tuple[Ref, ...]) -> Tensor:
        x = torch.from_numpy(read_features(context, shards)).reshape(-1, len(self.mean))
        return (x.sqrt_() if self.roots else x).sub_(self.mean).div_(self.spread)

    def whiten(self, x: Tensor) -> Tensor:
        """A symmetric map that brings the variance along every axis down to that along the last."""
        ridge = max(_RIDGE, float(self.variance[-1]) if len(self.variance) < len(self.mean) else 0)
        removed = 1 - (ridge / (self.variance + ridge)).sqrt()
        return (x - (x @ self.axes * removed) @ self.axes.T).div_(ridge**0.5)


class FitScale(Step, name="stego.scale"):
    covers: tuple[Ref, ...]
    roots: bool

    def run(self, context: Context) -> Output:
        x = torch.from_numpy(read_features(context, self.covers))
        if len(x) < _FEWEST_COVERS:
            raise QuintainError(
                f"Training needs {_FEWEST_COVERS} covers that are neither flat nor under 32 pixels, and has {len(x)}."
            )
        return {"scale": safetensors.torch.save(vars(Scale.fit(x, self.roots)))}
