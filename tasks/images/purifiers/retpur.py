"""Purification by guided diffusion."""

import math
from typing import Literal, Self

from pydantic import Field
from torch import Tensor

from quintain.core.campaign import Planner
from quintain.core.spec import Number
from quintain.tasks.images.data.section import ImageData
from quintain.tasks.images.diffusion.guidance import Distance, Guidance, guidance_gradient, without_overshoot
from quintain.tasks.images.diffusion.pretrained import pinned
from quintain.tasks.images.diffusion.prior import Prior
from quintain.tasks.images.diffusion.sampler import Guide, Noise, diffuse, posterior_variance
from quintain.tasks.images.purifiers.diffpure import DiffPure
from quintain.tasks.images.purifiers.purifier import LoadedPurifier, PurifierModel
from quintain.tasks.images.victims.victim import Deployed

Schedule = Literal["constant", "variance", "gdmp"]


class RetPur(Guidance, DiffPure, name="retpur"):
    """Diffusion purification, guided towards the query by VGG-16 features and SSIM behind a Gaussian filter.

    Liu, Wu, Senhadji and others, "RetPur: diffusion-based defense against black-box targeted attacks in hashing
    retrieval", Digital Signal Processing. Where the paper contradicts itself this follows eq. 11 and the ablations,
    which guide only faintly; eq. 31 puts part of the perturbation back. The paper calls the denoiser at every level,
    which is `steps: null`; fewer calls keep the guidance of every level. Unlike in the paper, a step of guidance
    stops where it comes nearest to the query.
    """

    scale: Number | None = Field(None, ge=0)
    """The guidance scale s. By default the paper's 150 at 256×256, in proportion to the area that is purified.
    Under the other schedules, a smaller prior lowers it by its side too: to 0.29 at 32 pixels."""
    depth: int = Field(45, ge=1)
    """The noise level, of the prior's 1,000 or so."""
    schedule: Schedule = "variance"
    """The guidance at level t: s·σ² (eq. 11), a `constant` s (eq. 31), or GDMP's s·σ²·3√(1 − ᾱ) / (2·eps·√ᾱ)."""
    eps: Number = Field(4 / 255, gt=0)
    """The radius that the `gdmp` schedule expects."""
    reference: Literal["fixed", "noised"] = "fixed"
    """Whether the query is compared as it is, or diffused afresh to each level."""

    def prepare(self, planner: Planner, data: ImageData, victim: Deployed, seed: int) -> Self:
        features = pinned(self.features) if self.perceptual else None
        return self.replace(model=PurifierModel(prior=pinned(self.prior), features=features))

    def guide(self, loaded: LoadedPurifier, query: Tensor, noise: Noise) -> Guide | None:
        prior = loaded.prior
        assert prior
        scale = self.strength(query, self._at_256(prior))
        if not scale:
            return None
        fixed = self.distance_from(query, loaded.vgg) if self.reference == "fixed" else None

        def pull(x: Tensor, level: int, over: range) -> Tensor:
            reference = query if fixed else diffuse(prior, query, level, noise)
            gradient = guidance_gradient(fixed or self.distance_from(reference, loaded.vgg), x)
            return without_overshoot(scale * sum(self._weight(prior, each) for each in over) * gradient, x - reference)

        return pull

    def _at_256(self, prior: Prior) -> float:
        """Scaled by area alone, eq. 31 guides a small prior back to the perturbation, so its side counts too."""
        return 150 if self.schedule == "variance" else 150 * min(1, prior.size[0] / 256)

    def _weight(self, prior: Prior, level: int) -> float:
        if self.schedule == "constant":
            return 1
        variance, signal = posterior_variance(prior, level, level - 1), prior.signal[level]
        return variance if self.schedule == "variance" else variance * 1.5 * math.sqrt(1 / signal - 1) / self.eps


class Gdmp(RetPur, name="gdmp"):
    """Diffusion purification, guided towards the query by SSIM, more strongly at higher noise.

    Wang, Lyu, Lin, Dai and Fu, "Guided diffusion model for adversarial purification", 2022, with its ImageNet
    settings but 5 calls to the denoiser in place of 45. Its code averages the distance over a batch of 60;
    here each image stands alone, so the default scale is its 1,000 over 60. A step of guidance stops where it comes
    nearest to the query.
    """

    scale: Number | None = Field(None, ge=0)
    """The paper's a. By default 1,000 / 60 at 256×256, in proportion to the area that is purified."""
    depth: int = Field(180, ge=1)
    """The noise level: the paper's 45 of 250."""
    schedule: Schedule = "gdmp"
    """As for `retpur`."""
    distance: Distance = "ssim"
    """As for `retpur`. The paper also uses `mse`."""
    sigma: Number = Field(0, ge=0)
    """As for `retpur`. The paper has no filter."""

    def _at_256(self, prior: Prior) -> float:
        return 1000 / 60
