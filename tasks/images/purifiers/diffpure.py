"""Purification by diffusion."""

from typing import Literal, Self

from pydantic import Field
from torch import Tensor
from torch.nn import functional

from quintain.core.campaign import Planner
from quintain.core.errors import QuintainError
from quintain.tasks.images.data.section import ImageData
from quintain.tasks.images.data.split import Frame
from quintain.tasks.images.diffusion.pretrained import Pretrained, pinned
from quintain.tasks.images.diffusion.sampler import Guide, Noise, diffuse, respaced, reverse
from quintain.tasks.images.purifiers.purifier import LoadedPurifier, Purifier, PurifierModel
from quintain.tasks.images.victims.victim import Deployed


class DiffPure(Purifier, name="diffpure"):
    """Noises a query, then denoises it with a diffusion model.

    Nie, Guo, Huang, Xiao, Vahdat and Anandkumar, "Diffusion models for adversarial purification", ICML 2022, in
    its DDPM variant. The paper calls the denoiser at every level, which is `steps: null`.
    """

    prior: Pretrained
    """An unconditional diffusers DDPM: its name on the Hugging Face Hub, or its folder."""
    depth: int = Field(100, ge=1)
    """The noise level, of the prior's 1,000 or so."""
    steps: int | None = Field(5, ge=1)
    """Calls to the denoiser, evenly spaced, or null for one at every level."""
    rounds: int = Field(1, ge=1)
    """How often the image is noised and denoised."""
    fit: Literal["tile", "resize"] = "tile"
    """What is done with an image larger than the prior's. A smaller one is always enlarged, and reduced afterwards."""

    def prepare(self, planner: Planner, data: ImageData, victim: Deployed, seed: int) -> Self:
        return self.replace(model=PurifierModel(prior=pinned(self.prior)))

    def seconds(self, frame: Frame) -> float:
        calls = self.votes * self.rounds * (len(respaced(self.depth, self.steps)) - 1)
        return 7e-5 * frame.height * frame.width * calls

    def shortened(self, calls: int) -> Self:
        return self.replace(steps=min(calls, self.steps or calls))

    def guide(self, loaded: LoadedPurifier, query: Tensor, noise: Noise) -> Guide | None:
        return None

    def purify(self, loaded: LoadedPurifier, x: Tensor, noise: Noise) -> Tensor:
        prior = loaded.prior
        assert prior
        if self.depth >= len(prior.signal):
            raise QuintainError(f"`depth` is {self.depth}, but the prior has {len(prior.signal) - 1} levels.")
        channels, height, width = x.shape[1:]
        size = prior.size if self.fit == "resize" else (max(height, prior.size[0]), max(width, prior.size[1]))
        x = 2 * _reshaped(x, prior.channels, size) - 1
        guide = self.guide(loaded, x, noise)
        for _ in range(self.rounds):
            x = reverse(prior, diffuse(prior, x, self.depth, noise), respaced(self.depth, self.steps), noise, guide)
        return _reshaped((x + 1) / 2, channels, (height, width)).clamp(0, 1)


def _reshaped(x: Tensor, channels: int, size: tuple[int, int]) -> Tensor:
    if x.shape[1] != channels:
        x = x.mean(1, keepdim=True).expand(-1, channels, -1, -1)
    if x.shape[2:] == size:
        return x
    return functional.interpolate(x, size, mode="bilinear", antialias=x.shape[2] >= 2 * size[0])
