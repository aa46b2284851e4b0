"""Moving batches to a GPU and back with few waits, and saying what to lower when they do not fit."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from quintain.core.errors import QuintainError, out_of_memory
from quintain.core.steps import Array


def to_device(values: Array | Tensor, device: str | torch.device) -> Tensor:
    """The CPU's values on the device. From pinned memory, the copy joins a GPU's queue and waits for nothing."""
    tensor = torch.as_tensor(values)
    return tensor if str(device) == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def to_cpu(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Tensors of any shapes on the CPU, after one wait for them all."""
    parts = torch.cat([tensor.flatten() for tensor in tensors]).cpu().split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


@contextlib.contextmanager
def sized_by(setting: str) -> Iterator[None]:
    """Around work whose batches a setting decides. Splitting them unasked would change the result."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not out_of_memory(error):
            raise
        raise QuintainError(f"It ran out of memory. Lower `{setting}`.") from error
