"""A model that is given images of another shape than its own."""

from torch import Tensor, nn
from torch.nn import functional

from quintain.core.steps import Context
from quintain.tasks.images.data.split import Frame
from quintain.tasks.images.victims.victim import Deployed, Network


def taking(frame: Frame, deployed: Deployed) -> Deployed:
    """The model behind a differentiable change from this frame's shape to its own, if they differ."""
    network = deployed.network
    if frame.shape != deployed.frame.shape:
        network = Resized(network=network, shape=deployed.frame.shape, optimize=network.optimize)
    return deployed.replace(network=network, frame=frame)


class Resized(Network, name="resized"):
    network: Network
    shape: tuple[int, int, int]

    def build(self, context: Context) -> nn.Module:
        return nn.Sequential(_Resize(self.shape), self.network.build(context))


class _Resize(nn.Module):
    def __init__(self, shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, x: Tensor) -> Tensor:
        x = x.mean(1, keepdim=True) if self.shape[0] == 1 else x.expand(-1, 3, -1, -1)
        return functional.interpolate(x, self.shape[1:], mode="bilinear", antialias=True)
