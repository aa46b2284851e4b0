"""From a feature per character to each task's choices. Padding never changes an answer."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_FARTHEST_PAIR = 6


class BiLSTM(nn.Module):
    """Two passes over padded rows, which on a CPU are several times as fast as one over packed rows."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.ahead, self.back = (nn.LSTM(inputs, outputs // 2, batch_first=True) for _ in range(2))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        order = (mask.long().sum(dim=1, keepdim=True) - 1 - torch.arange(x.shape[1], device=x.device)) % x.shape[1]
        rows = torch.arange(len(x), device=x.device)[:, None]
        # cuDNN differentiates an LSTM only in training mode, and an attack differentiates it in the other.
        with torch.backends.cudnn.flags(enabled=self.training or not x.requires_grad, allow_tf32=False):
            return torch.cat([self.ahead(x)[0], self.back(x[rows, order])[0][rows, order]], dim=2)


class Classify(nn.Module):
    """A linear model of each feature's mean and, with `peaks`, its maximum."""

    def __init__(self, width: int, classes: int, peaks: bool) -> None:
        super().__init__()
        self.peaks = peaks
        self.linear = nn.Sequential(nn.Dropout(0.3), nn.Linear(width * (1 + peaks), classes))

    def forward(self, features: Tensor, mask: Tensor, ends: Tensor) -> Tensor:
        pooled = (mask[:, None] @ features)[:, 0] / mask.sum(dim=1, keepdim=True).clamp(min=1)
        if self.peaks:  # A mean varies less than a maximum does.
            pooled = torch.cat([4 * pooled, (features + (mask[..., None] - 1) * 1e4).amax(dim=1)], dim=1)
        return self.linear(pooled)  # type: ignore[no-any-return]


class Tag(nn.Module):
    """Begin-inside-outside tags, in one layer for causes and one for effects."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, 6)
        self.linear.bias.data = torch.tensor([3.0, 0, 0] * 2)

    def forward(self, features: Tensor, mask: Tensor, ends: Tensor) -> Tensor:
        return self.linear(features)[mask > 0].view(-1, 3)  # type: ignore[no-any-return]


class Pair(nn.Module):
    """A joint scorer of (emotion, cause) clauses, from both clauses in their context and the distance between them."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.context = BiLSTM(width, 64)
        self.dropout = nn.Dropout(0.3)
        self.emotion, self.cause = nn.Linear(width + 64, 32), nn.Linear(width + 64, 32)
        self.distance = nn.Embedding(2 * _FARTHEST_PAIR + 1, 32)
        self.score = nn.Linear(32, 1)
        self.score.bias.data.fill_(-4)

    def forward(self, features: Tensor, mask: Tensor, ends: Tensor) -> Tensor:
        counts = ends.sum(dim=1, keepdim=True) + 1
        most = int(counts.max())
        clause = torch.where(mask > 0, ends.cumsum(dim=1) - ends.long(), most)
        # Along the first dimension of a matrix, torch's CPU kernel is some forty times as fast as along any other.
        rows = clause + (most + 1) * torch.arange(len(clause), device=clause.device)[:, None]
        flat = features.flatten(0, 1)
        pooled = flat.new_zeros(len(clause) * (most + 1), flat.shape[1]).scatter_reduce(
            0, rows.view(-1, 1).expand_as(flat), flat, "amax", include_self=False
        )
        pooled = pooled.unflatten(0, (-1, most + 1))[:, :most]
        index = torch.arange(most, device=features.device)
        real = index < counts
        pooled = self.dropout(pooled)
        clauses = torch.cat([pooled, self.context(pooled, real)], dim=2)
        distance = self.distance((index - index[:, None]).clamp(-_FARTHEST_PAIR, _FARTHEST_PAIR) + _FARTHEST_PAIR)
        hidden = self.emotion(clauses)[:, :, None] + self.cause(clauses)[:, None] + distance
        scores, pairs = self.score(hidden.relu()).flatten(1), (real[:, :, None] & real[:, None]).flatten(1)
        if not self.training:
            # Every document has a pair, so the threshold drops until the best one passes it.
            padded = functional.pad(scores.masked_fill(~pairs, -1e4), (0, 1), value=-1e4)
            scores = scores - padded.topk(2).values.mean(dim=1, keepdim=True).clamp(max=0)
        return functional.pad(scores[pairs][:, None], (1, 0))
