"""Residual networks."""

from collections import OrderedDict
from typing import Any, ClassVar

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from quintain.tasks.images.data.split import Frame
from quintain.tasks.images.victims.training import Trainable


class _NarrowProjection(nn.Conv2d):
    """A strided 1×1 convolution that subsamples first.

    With AVX-512 and several threads, oneDNN's own crashes in the backward pass when the channels do not fill a vector.
    """

    def forward(self, x: Tensor) -> Tensor:
        return functional.conv2d(x[..., :: self.stride[0], :: self.stride[1]], self.weight)


class ResNet18(Trainable, name="resnet18"):
    """ResNet-18, with torchvision's blocks and parameter names.

    He, Zhang, Ren and Sun, "Deep residual learning for image recognition", CVPR 2016. Images of up to 64 pixels
    get the usual stem for CIFAR: one 3×3 convolution with no stride and no pooling.
    """

    depths: ClassVar[tuple[int, ...]] = (2, 2, 2, 2)
    bottleneck: ClassVar[bool] = False

    width: int = Field(64, ge=1)
    """Channels of the first stage. Each later stage has twice as many."""

    def architecture(self, frame: Frame, classes: int) -> nn.Module:
        from torchvision.models.resnet import BasicBlock, Bottleneck

        block: Any = Bottleneck if self.bottleneck else BasicBlock
        small, channels = min(frame.height, frame.width) <= 64, self.width
        kernel, stride = (3, 1) if small else (7, 2)
        layers: dict[str, nn.Module] = {
            "conv1": nn.Conv2d(frame.channels, channels, kernel, stride, kernel // 2, bias=False),
            "bn1": nn.BatchNorm2d(channels),
            "relu": nn.ReLU(),
            "maxpool": nn.Identity() if small else nn.MaxPool2d(3, 2, 1),
        }
        for stage, depth in enumerate(self.depths):
            planes, blocks = self.width * 2**stage, []
            for index in range(depth):
                stride, out = 2 if stage and not index else 1, planes * block.expansion
                shortcut = None
                if stride > 1 or channels != out:
                    projection = _NarrowProjection if channels % 16 else nn.Conv2d
                    shortcut = nn.Sequential(projection(channels, out, 1, stride, bias=False), nn.BatchNorm2d(out))
                blocks.append(block(channels, planes, stride, shortcut))
                channels = out
            layers[f"layer{stage + 1}"] = nn.Sequential(*blocks)
        layers |= {"avgpool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(channels, classes)}
        return nn.Sequential(OrderedDict(layers))


class ResNet50(ResNet18, name="resnet50"):
    """ResNet-50, with torchvision's blocks and parameter names.

    He, Zhang, Ren and Sun, "Deep residual learning for image recognition", CVPR 2016. The stride is in each
    block's 3×3 convolution, as in torchvision. Images of up to 64 pixels get a 3×3 stem with no stride or pooling.
    """

    depths = (3, 4, 6, 3)
    bottleneck = True
