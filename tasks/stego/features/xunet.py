"""XuNet."""

from torch import Tensor, nn

from quintain.tasks.stego.cnn import Cnn, GlobalMean, HighPass, convolution


class _Absolute(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.abs()


class XuNet(Cnn, name="xunet"):
    """Five small convolutions on the KV residual: 128 features.

    Xu, Wu and Shi, "Structural Design of Convolutional Neural Networks for Steganalysis", 2016. It is trained with
    AdamW, not SGD.
    """

    width = 128
    seconds = 0.1

    def build(self) -> nn.Module:
        pool = nn.AvgPool2d(5, 2, 2)
        first, norm = convolution(1, 8, 5)
        return nn.Sequential(
            *(HighPass(), first, _Absolute(), norm, nn.Tanh(), pool),
            *(convolution(8, 16, 5), nn.Tanh(), pool),
            *(convolution(16, 32, 1), nn.ReLU(True), pool),
            *(convolution(32, 64, 1), nn.ReLU(True), pool),
            *(convolution(64, 128, 1), nn.ReLU(True), GlobalMean()),
        )
