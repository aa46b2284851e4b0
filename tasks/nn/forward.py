"""Calling a hosted model on tensors, wherever it is loaded."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quintain.core.batching import Batcher
from quintain.core.steps import Array, Context, Model
from quintain.tasks.nn.devices import to_device


def tensor_forward(context: Context, model: Model, field: str | None = None) -> Callable[..., Tensor]:
    """`context.forward` for tensors. They stay on their device if the model is here and `takes_tensors`.

    Any other model is sent arrays. If it answers with records, `field` names the one to return.
    """
    forward = context.forward(model)

    def call(x: Tensor, seeds: Array | None, **arguments: Any) -> Tensor:
        if isinstance(forward, Batcher) and getattr(forward.loaded, "takes_tensors", False):
            return joined(forward.parts(x, seeds, **arguments))
        answer = forward(x.cpu().numpy(), seeds, **arguments)
        return to_device(np.require(answer[field] if field else answer, requirements=["C", "W"]), x.device)

    return call


def joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
