"""Prototype networks: from a target's meaning to the code that best stands for it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

MAPS = (64, 16, 16)


class LabelPrototype(nn.Module):
    """ProS-GAN's, which ATRDH shares."""

    def __init__(self, classes: int, bits: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(classes, 4096), nn.ReLU(), nn.Linear(4096, 512))
        self.code, self.labels = nn.Linear(512, bits), nn.Linear(512, classes)

    def forward(self, labels: Tensor, texts: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """The target's features, its code, and its labels as those features tell them."""
        features = self.embed(labels)
        return features, self.code(features).tanh(), self.labels(features).sigmoid()


class FusedPrototype(nn.Module):
    """TA-DCH's, which gates between a target's labels and its text."""

    def __init__(self, classes: int, bits: int, words: int) -> None:
        super().__init__()
        self.from_labels, self.from_text = _unfolding(classes, MAPS[0]), _unfolding(words, MAPS[0])
        self.gates = nn.ModuleList(_Gate(MAPS[0]) for _ in range(2))
        self.pool = nn.Sequential(nn.Conv2d(MAPS[0], 32, 4, 4), nn.ReLU(), nn.Flatten())
        self.code, self.labels = nn.Linear(512, bits), nn.Linear(512, classes)

    def forward(self, labels: Tensor, texts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As `LabelPrototype`, but the features are maps."""
        first, second = self.from_labels(labels), self.from_text(functional.normalize(texts))
        fused = first + second
        for gate in self.gates:
            fused = second.lerp(first, gate(fused))
        pooled = self.pool(fused)
        return fused, self.code(pooled).tanh(), self.labels(pooled).sigmoid()


def _unfolding(inputs: int, channels: int) -> nn.Module:
    """From a vector to 16×16 maps."""
    layers = [nn.Linear(inputs, 512), nn.ReLU(), nn.Unflatten(1, (32, 4, 4))]
    return nn.Sequential(
        *layers, nn.ConvTranspose2d(32, 32, 4, 2, 1), nn.ReLU(), nn.ConvTranspose2d(32, channels, 4, 2, 1)
    )


class _Gate(nn.Module):
    """Attention from each position and from the whole map."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.local, self.whole = (
            nn.Sequential(nn.Conv2d(channels, channels // 4, 1), nn.ReLU(), nn.Conv2d(channels // 4, channels, 1))
            for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.sigmoid(self.local(x) + self.whole(x.mean((2, 3), keepdim=True)))
