"""Which inputs a system turns away: by its detectors, or by an output that stands for rejection."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quintain.core.errors import QuintainError
from quintain.tasks.blackbox.detection import DetectionDefense, Load
from quintain.tasks.images.defense import Differentiable

REJECTED = -1
"""The label of an input that is turned away."""


def split_reject(outputs: Tensor, classes: int, column: int) -> tuple[Tensor, Tensor | None]:
    """The classes' logits and, if there is one more output, how far that `column` leads them."""
    if outputs.shape[1] == classes:
        return outputs, None
    if outputs.shape[1] != classes + 1:
        raise QuintainError(f"The defense gives {outputs.shape[1]} scores for {classes} classes.")
    column %= classes + 1
    logits = torch.cat([outputs[:, :column], outputs[:, column + 1 :]], 1)
    # A certain rejection leaves the classes nothing, which is an answer and not a fault.
    logits = logits.masked_fill(logits.isneginf().all(1, keepdim=True), torch.finfo(torch.float32).min)
    return logits, outputs[:, column] - logits.amax(1)


def detector_scores(detectors: Sequence[DetectionDefense], victim: Differentiable, load: Load, x: Tensor) -> Tensor:
    """(N, detectors)."""
    columns = []
    for detector in detectors:
        scores = torch.as_tensor(detector.scorer(victim, load)(x.clone()), device=x.device)
        if scores.numel() != len(x):
            raise QuintainError(f"{detector.title} must give one score for each image, not {tuple(scores.shape)}.")
        columns.append(scores.reshape(-1).double())
    return torch.stack(columns, 1)


def with_rejection(scores: Tensor, goals: Tensor, targeted: bool) -> Tensor:
    """The classes' log-probabilities, such that a margin on them leads past an output that rejects.

    That output's probability is what `scores` lack. While it leads by d, a fooled model's margin shows as 1 / (1 + d)
    at most. Counting it before the model is fooled would stop a search at a band of rejections along the boundary.
    """
    total = scores.logsumexp(1, keepdim=True).clamp(max=0)
    lead = (-total.expm1()).log() - scores.amax(1, keepdim=True)
    scores = scores - total
    own, (other, runner_up) = scores.gather(1, goals), scores.scatter(1, goals, -torch.inf).max(1, keepdim=True)
    winner, loser = (own, runner_up) if targeted else (other, goals)
    return scores.scatter_reduce(1, loser, torch.where(lead > 0, winner - 1 / (1 + lead), -torch.inf), "amax")
