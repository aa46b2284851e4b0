"""AlexNet."""

from pydantic import Field
from torch import nn

from quintain.core.spec import Number
from quintain.tasks.images.data.split import Frame
from quintain.tasks.images.victims.training import Trainable


class AlexNet(Trainable, name="alexnet"):
    """AlexNet: five convolutions and three linear layers, with the channel counts of torchvision's.

    Krizhevsky, Sutskever and Hinton, "ImageNet classification with deep convolutional neural networks",
    NeurIPS 2012. Batch norm stands in for local response normalisation. Images of up to 64 pixels get a 3×3 first
    convolution with no stride, and a head a quarter as wide.
    """

    width: int = Field(64, ge=1)
    """Channels of the first convolution. The other layers grow in proportion."""
    rate: Number = Field(0.002, gt=0)
    """The peak learning rate."""

    def architecture(self, frame: Frame, classes: int) -> nn.Module:
        small = min(frame.height, frame.width) <= 64
        first = (1, 3, 1, True) if small else (1, 11, 4, True)  # factor on the width, kernel, stride, pooling
        layers: list[nn.Module] = []
        channels = int(frame.channels)
        for factor, kernel, stride, pool in (
            first,
            (3, 5, 1, True),
            (6, 3, 1, False),
            (4, 3, 1, False),
            (4, 3, 1, True),
        ):
            out = factor * self.width
            layers += [nn.Conv2d(channels, out, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(out)]
            layers += [nn.MaxPool2d(3, 2, 1), nn.ReLU()] if pool else [nn.ReLU()]
            channels = out
        side, hidden = (4, 16 * self.width) if small else (6, 64 * self.width)
        return nn.Sequential(
            *(*layers, nn.AdaptiveAvgPool2d(side), nn.Flatten()),
            *(nn.Dropout(), nn.Linear(channels * side**2, hidden), nn.ReLU()),
            *(nn.Dropout(), nn.Linear(hidden, hidden), nn.ReLU()),
            nn.Linear(hidden, classes),
        )
