"""Purification by an image-to-image GAN."""

from collections.abc import Iterator
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from quintain.core.steps import Context
from quintain.tasks.images.data.split import Frame
from quintain.tasks.images.defense import at_least
from quintain.tasks.images.diffusion.sampler import Noise
from quintain.tasks.images.purifiers.restoring import Examples, Restoring
from quintain.tasks.images.translator import Translator, discriminator
from quintain.tasks.nn.objectives import TrainingObjective, frozen


class PatchGan(Restoring, name="patchgan"):
    """A U-Net that is trained, against a discriminator of patches, to turn attacked images into clean ones.

    RetPur's baseline of this name, of which it gives no details; this is pix2pix (Isola, Zhu, Zhou and Efros, CVPR
    2017) with instance norm, a spectrally normalised discriminator, and no dropout, so one query has one answer.
    """

    width: int = Field(64, ge=1)
    """Channels of the first layer of both networks."""
    votes: int = Field(1, ge=1, le=1, repr=False)

    @property
    def randomises_labels(self) -> bool:
        return False

    def adapt(self, attack: Any) -> Any:
        return at_least(attack, bpda=True)

    def countered_by(self, attack: Any) -> bool:
        return getattr(attack, "bpda", False)

    def architecture(self, frame: Frame) -> nn.Module:
        return Translator(frame, 0, self.width, halvings=7, blocks=0, skips=True)

    def restored(self, network: nn.Module, x: Tensor, noise: Noise) -> Any:
        return network(x)

    def objective(self, context: Context, network: nn.Module, examples: Examples, frame: Frame) -> TrainingObjective:
        return _Translation(network, discriminator(2 * frame.channels, 1, self.width, 4), examples)


class _Translation(TrainingObjective):
    def __init__(self, network: nn.Module, critic: nn.Module, examples: Examples) -> None:
        super().__init__()
        self.network, self.critic, self.examples = network, critic, examples

    def losses(self, rows: Tensor, x: Tensor) -> Iterator[Tensor]:
        attacked = self.examples(x)
        made = self.network(attacked)

        def critic_loss(image: Tensor, real: int) -> Tensor:
            return functional.softplus(-real * self.critic(2 * torch.cat([attacked, image], 1) - 1)).mean()

        yield (critic_loss(x, 1) + critic_loss(made.detach(), -1)) / 2
        with frozen(self.critic):
            realism = critic_loss(made, 1)
        yield realism + 100 * 2 * functional.l1_loss(made, x)  # The paper's images lie in [−1, 1].
