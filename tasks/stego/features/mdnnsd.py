"""MDNNSD."""

from torch import nn

from quintain.tasks.stego.cnn import Cnn, GlobalMean, HighPass, Residual, convolution


def _block(channels: int, outputs: int, stride: int = 1, dilation: int = 1) -> nn.Module:
    first, second = convolution(channels, outputs, 3, stride, dilation), convolution(outputs, outputs, 3, 1, dilation)
    shortcut = convolution(channels, outputs, 1, stride) if stride > 1 else None
    return nn.Sequential(Residual(nn.Sequential(first, nn.ReLU(True), second), shortcut), nn.ReLU(True))


class Mdnnsd(Cnn, name="mdnnsd"):
    """Residual and dilated residual blocks that tell covers and each training payload apart: 320 features.

    Zheng, Zhong, Wu and Jiang, "Steganographer Detection based on Multiclass Dilated Residual Networks", ICMR 2018.
    The layers are a reconstruction from its abstract, not the authors' own.
    """

    width = 320
    tells_payloads = True
    seconds = 0.15

    def build(self) -> nn.Module:
        return nn.Sequential(
            *(HighPass(), convolution(1, 16, 3), nn.ReLU(True)),
            *(_block(16, 16, stride=2), _block(16, 32, stride=2), _block(32, 64, stride=2)),
            *(_block(64, 64, dilation=2), _block(64, 64, dilation=4)),
            *(convolution(64, 320, 1), nn.ReLU(True), GlobalMean()),
        )
