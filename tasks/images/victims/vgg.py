"""VGG."""

from collections import OrderedDict

from pydantic import Field
from torch import nn

from quintain.core.spec import Number
from quintain.tasks.images.data.split import Frame
from quintain.tasks.images.victims.training import Trainable


class Vgg19(Trainable, name="vgg19"):
    """VGG-19 with batch norm, under the parameter names of torchvision's `vgg19_bn`.

    Simonyan and Zisserman, "Very deep convolutional networks for large-scale image recognition", ICLR 2015,
    configuration E. The paper has no batch norm. For images of up to 64 pixels the head is one linear layer.
    """

    width: int = Field(64, ge=1)
    """Channels of the first stage. The others grow in proportion."""
    rate: Number = Field(0.002, gt=0)
    """The peak learning rate."""

    def architecture(self, frame: Frame, classes: int) -> nn.Module:
        features: list[nn.Module] = []
        channels = int(frame.channels)
        for factor, depth in ((1, 2), (2, 2), (4, 4), (8, 4), (8, 4)):
            out = factor * self.width
            for _ in range(depth):
                features += [nn.Conv2d(channels, out, 3, padding=1), nn.BatchNorm2d(out), nn.ReLU()]
                channels = out
            features.append(nn.MaxPool2d(2, ceil_mode=True))
        side, hidden = 1 if min(frame.height, frame.width) <= 64 else 7, 64 * self.width
        head: nn.Module = nn.Linear(channels, classes)
        if side > 1:
            head = nn.Sequential(
                *(nn.Linear(channels * side**2, hidden), nn.ReLU(), nn.Dropout()),
                *(nn.Linear(hidden, hidden), nn.ReLU(), nn.Dropout()),
                nn.Linear(hidden, classes),
            )
        pool = nn.AdaptiveAvgPool2d(side)
        return nn.Sequential(
            OrderedDict(features=nn.Sequential(*features), avgpool=pool, flatten=nn.Flatten(), classifier=head)
        )
