"""SRNet."""

import itertools

from torch import nn

from quintain.tasks.stego.cnn import Cnn, GlobalMean, Residual, convolution


def _two(channels: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(convolution(channels, outputs, 3), nn.ReLU(True), convolution(outputs, outputs, 3))


class SrNet(Cnn, name="srnet"):
    """A deep residual network that learns its own filters, and does not pool in its first seven layers: 512 features.

    Boroumand, Chen and Fridrich, "Deep Residual Network for Steganalysis of Digital Images", 2019. It is trained
    with AdamW, not Adamax, and needs a GPU to learn anything in reasonable time.
    """

    width = 512
    seconds = 2

    def build(self) -> nn.Module:
        return nn.Sequential(
            *(convolution(1, 64, 3), nn.ReLU(True), convolution(64, 16, 3), nn.ReLU(True)),
            *(Residual(_two(16, 16)) for _ in range(5)),
            *(
                Residual(_two(*sizes).append(nn.AvgPool2d(3, 2, 1)), convolution(*sizes, 1, stride=2))
                for sizes in itertools.pairwise((16, 16, 64, 128, 256))
            ),
            *(_two(256, 512), GlobalMean()),
        )
