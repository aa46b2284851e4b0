"""SSGAN's steganalyser."""

import itertools

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from quintain.core.spec import Number
from quintain.tasks.nn import fitting
from quintain.tasks.stego.cnn import Cnn, GlobalMean, HighPass, Update, convolution

_NOISE = 100
_CLIP = 0.01
_CHANGE_RATE = 0.2
"""That of LSB matching at 0.4 bits per pixel."""


class _Gaussian(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return 1 - (-x.square()).exp()


class Gan(nn.Module):
    """A generator of 64×64 covers, a Wasserstein critic, and the steganalyser."""

    def __init__(self, steganalyser: nn.Module) -> None:
        super().__init__()
        self.steganalyser = steganalyser
        self.generator = nn.Sequential(nn.ConvTranspose2d(_NOISE, 128, 4))
        for channels, outputs in itertools.pairwise((128, 64, 32, 16, 1)):
            self.generator.extend([nn.BatchNorm2d(channels), nn.ReLU(), nn.ConvTranspose2d(channels, outputs, 4, 2, 1)])
        self.critic = nn.Sequential()
        for sizes in itertools.pairwise((1, 16, 32, 64, 128)):
            self.critic.extend([convolution(*sizes, 5, stride=2), nn.LeakyReLU(0.2)])
        self.critic.extend([GlobalMean(), nn.Linear(128, 1)])

    def losses(self, real: Tensor) -> tuple[Tensor, Tensor]:
        """The critic's and the steganalyser's. The generator maximises their sum."""
        fake = self.generator(torch.randn(len(real), _NOISE, 1, 1, device=real.device)).tanh()
        critic = self.critic(fake).mean() - self.critic(real / 127.5 - 1).mean()
        cover = 127.5 * (fake + 1)
        cover = cover + (cover.round() - cover).detach()
        draw = torch.rand_like(cover)
        stego = cover + (draw < _CHANGE_RATE / 2).float() - (draw > 1 - _CHANGE_RATE / 2).float()
        labels = (torch.arange(2 * len(real), device=real.device) >= len(real)).long()
        return critic, functional.cross_entropy(self.steganalyser(torch.cat([cover, stego])), labels)


class Ssgan(Cnn, name="ssgan"):
    """The GNCNN steganalyser of a GAN that learns to make safe covers: 128 features.

    Shi, Dong, Wang, Qian and Zhang, "SSGAN: Secure Steganography Based on Generative Adversarial Networks", 2017.
    It learns only from generated covers and LSB matching in them. The layers' sizes, equal weights on the two
    losses, one simultaneous update of all three networks, and batch normalisation whose statistics are finally taken
    from real images are this implementation's choices.
    """

    width = 128
    seconds = 0.1

    rate: Number = Field(2e-4, gt=0)
    """RMSprop's."""

    def build(self) -> nn.Module:
        layers = nn.Sequential(HighPass())
        for channels, side in ((1, 5), (16, 3), (16, 3), (16, 3), (16, 5)):
            layers.extend([convolution(channels, 16, side), _Gaussian(), nn.AvgPool2d(3, 2, 1)])
        return layers.extend([GlobalMean(), nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()])

    def trainer(
        self, body: nn.Module, payloads: int, updates: int, device: str
    ) -> tuple[dict[str, fitting.Stateful], Update]:
        game = Gan(nn.Sequential(body, nn.Linear(self.width, 2))).to(device)
        judges = [*game.critic.parameters(), *game.steganalyser.parameters()]
        groups = [{"params": judges}, {"params": game.generator.parameters(), "maximize": True}]
        optimiser = torch.optim.RMSprop(groups, self.rate)  # type: ignore[arg-type]

        def update(images: Tensor, payload: Tensor) -> Tensor:
            critic, steganalyser = game.losses(images[::2, :, :64, :64])
            loss = fitting.descend(critic + steganalyser, optimiser)
            for weight in game.critic.parameters():
                weight.data.clamp_(-_CLIP, _CLIP)
            return loss

        return {"game": game, "optimiser": optimiser}, update
