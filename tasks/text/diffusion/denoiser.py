"""The denoiser: from noisy embeddings, the source text and the victim's gradient to a choice among candidates."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from quintain.core.steps import Array
from quintain.tasks.nn.devices import to_device
from quintain.tasks.text.candidates import SLOTS, substitutes
from quintain.tasks.text.diffusion.process import signal
from quintain.tasks.text.models.embeddings import WIDTH

WINDOW = 64


class Conditioning(NamedTuple):
    """Texts cut into windows: every tensor begins with (windows, WINDOW)."""

    candidates: Tensor
    """(…, SLOTS, WIDTH) embeddings. The first is the source's."""
    allowed: Tensor
    """(…, SLOTS). Padding allows only the first slot."""
    real: Tensor
    """(…) false for padding."""
    gains: Tensor
    """(…, SLOTS) the victim's gradient at the original along each substitution; zero where it is withheld."""

    @staticmethod
    def of(codes: Array, gains: Tensor | None) -> "Conditioning":
        """From one text's candidate codes, on the CPU. Its candidates are code points until it is `embedded`."""
        candidates, allowed = torch.tensor(codes), torch.from_numpy(substitutes(codes))
        gains = torch.zeros(codes.shape) if gains is None else (gains - gains[:, :1]) * allowed
        gains = (gains / (gains.square().sum() / allowed.sum().clamp(min=1)).sqrt().clamp(min=1e-30)).asinh()
        conditioning = Conditioning(*map(windows, (candidates, allowed, torch.ones_like(allowed[:, 0]), gains)))
        conditioning.allowed[..., 0] = True
        return conditioning

    @staticmethod
    def joined(parts: Sequence["Conditioning"]) -> "Conditioning":
        return Conditioning(*map(torch.cat, zip(*parts, strict=True)))

    def embedded(self, embed: Callable[[Array], Tensor]) -> "Conditioning":
        """On the device of the embeddings."""
        candidates = embed(self.candidates.numpy())
        return Conditioning(candidates, *(to_device(part, candidates.device) for part in self[1:]))

    def mixed(self, weights: Tensor) -> Tensor:
        """Σ w·E at each position."""
        return torch.matmul(weights[..., None, :], self.candidates).squeeze(-2)


def windows(rows: Tensor) -> Tensor:
    """(L, …) as (windows, WINDOW, …), padded with zeros."""
    padding = rows.new_zeros(-len(rows) % WINDOW, *rows.shape[1:])
    return torch.cat([rows, padding]).reshape(-1, WINDOW, *rows.shape[1:])


def embedder(vectors: Callable[[Array], Tensor], device: str) -> Callable[[Array], Tensor]:
    """Embeds code points, asking `vectors` for each only once."""
    ids, table = np.zeros(0x110000, np.int32), torch.zeros(1, WIDTH, device=device)

    def embed(codes: Array) -> Tensor:
        nonlocal table
        if len(new := np.unique(codes[ids[codes] == 0])):
            ids[new] = len(table) + np.arange(len(new))
            table = torch.cat([table, to_device(vectors(new), device)])
        return functional.embedding(to_device(ids[codes], device), table)

    return embed


class Denoiser(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.inputs = nn.Linear(3 * WIDTH + SLOTS + 2, width)
        self.position = nn.Parameter(torch.randn(WINDOW, width) * 0.1)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.outputs = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, WIDTH + SLOTS + 1))
        self.prior = nn.Parameter(torch.tensor([5.0] + [0] * (SLOTS - 1)))

    def forward(self, z: Tensor, t: Tensor, conditioning: Conditioning) -> Tensor:
        """Logits over each position's candidates. Their softmax w gives the prediction ẑ_0 = Σ w·E."""
        kept = signal(t).expand(*z.shape[:2], 1)
        gradient = conditioning.mixed(conditioning.gains) / SLOTS
        guided = conditioning.gains.flatten(1).any(dim=1)[:, None, None].expand_as(kept)
        source = conditioning.candidates[..., 0, :]
        x = torch.cat([z * kept.sqrt(), source, gradient, conditioning.gains, 4 * kept.sqrt(), guided], dim=2)
        x = self.inputs(x) + self.position
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=~conditioning.real)
        direction, slots, trust = self.outputs(x).split([WIDTH, SLOTS, 1], dim=2)
        # The second term is log q(z_t | candidate) up to a constant, so the network has only to learn the rest.
        query = direction / WIDTH**0.5 + z * kept.sqrt() / (1 - kept)
        logits = (conditioning.candidates @ query[..., None])[..., 0] + self.prior + slots + trust * conditioning.gains
        return logits.masked_fill(~conditioning.allowed, -1e4)  # type: ignore[no-any-return]
