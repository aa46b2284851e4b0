"""The contract of a change to how a victim is trained."""

from torch import Tensor, nn

from quintain.core.spec import Method


class Hardening(Method):
    """The part of a defense that acts in training. It stands apart so that an attack's code is no part of its key."""

    kind = "hardening"

    @property
    def cost(self) -> float:
        """The training time it adds, as a share of plain training's, for estimates."""
        return 0

    def modify(self, module: nn.Module) -> None:
        """Change the architecture in place, for training and for inference."""

    def batch(self, module: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
        """The images to learn from in place of `x`. It may draw from torch's global generator."""
        return x
