"""A CNN small enough to train on a laptop in minutes."""

from pydantic import Field
from torch import nn

from quintain.tasks.images.data.split import Frame
from quintain.tasks.images.victims.training import Trainable


class SmallCnn(Trainable, name="small-cnn"):
    """Three blocks of convolution, batch norm, ReLU and max-pooling, then a linear layer."""

    width: int = Field(32, ge=1)
    """Channels of the first block. Each later block has twice as many."""

    def architecture(self, frame: Frame, classes: int) -> nn.Module:
        layers: list[nn.Module] = []
        channels, height, width = int(frame.channels), frame.height, frame.width
        for out in (self.width, 2 * self.width, 4 * self.width):
            # Pooling before the ReLU gives the same values from a quarter of the work.
            layers += [nn.Conv2d(channels, out, 3, padding=1, bias=False), nn.BatchNorm2d(out)]
            layers += [nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
            channels, height, width = out, -(-height // 2), -(-width // 2)
        if height * width > 16:
            layers.append(nn.AdaptiveAvgPool2d(4))
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * min(height * width, 16), classes))
