"""Writing runs of values into a tensor."""

import torch
from torch import Tensor

_SHORTEST = 16


def write_rows(target: Tensor, index: Tensor, values: Tensor) -> None:
    """`target[index] = values` for rows of adjacent values. On a CPU, NumPy copies long rows faster than torch does."""
    if target.is_cpu and target.shape[1] >= _SHORTEST and values.stride(1) == 1 and values.dtype == target.dtype:
        target.view(torch.uint8).numpy()[index.numpy()] = values.view(torch.uint8).numpy()  # It lacks bfloat16.
        torch.autograd.graph.increment_version(target)  # The harness tells by the version that a tensor was changed.
    else:
        target.index_copy_(0, index, values)
