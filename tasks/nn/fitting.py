"""The training loop of every model: seeded by epoch, checkpointed and resumable."""

import io
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import safetensors.torch
import torch
from torch import Tensor, nn

from quintain.core import seeds
from quintain.core.errors import QuintainError
from quintain.core.steps import Array, Context, Ref
from quintain.tasks.nn.devices import to_device
from quintain.tasks.nn.seeding import deterministic_kernels, seeded
from quintain.tasks.nn.threads import sleeping_threads


class Stateful(Protocol):
    """A module, an optimiser or a schedule."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def fit[Batch](
    context: Context,
    parts: Mapping[str, Stateful],
    epochs: int,
    seed: int,
    batches: Callable[[int], Sequence[Batch]],
    update: Callable[[Batch], Tensor],
    resumable: bool = True,
) -> float:
    """Call `update`, which returns its loss, on each of `batches(epoch)`. Returns the seconds that took.

    Both may draw from torch's global generator. It is seeded for each epoch, and `parts` are checkpointed after
    each, so a step that resumes ends with the same weights. Anything else that lasts between epochs must be a
    buffer of one of the `parts`. A step has one checkpoint, so one that fits several times is not `resumable`.
    """
    done, seconds = 0, 0.0
    if resumable and (saved := context.restore()):
        state = torch.load(io.BytesIO(saved), map_location="cpu", weights_only=True)
        done, seconds = state["epochs"], state["seconds"]
        for name, part in parts.items():
            part.load_state_dict(state["parts"][name])

    clock = clock_for(context.device)
    for epoch in range(done, epochs):
        start = clock()
        with seeded(seeds.derive(seed, "epoch", epoch)), deterministic_kernels(context.device), sleeping_threads():
            planned = batches(epoch)
            for index, batch in enumerate(planned):
                context.progress((epoch + index / len(planned)) / epochs)
                loss = update(batch)
        if not loss.isfinite():
            raise QuintainError(f"Training diverged in epoch {epoch + 1}. Lower the `rate`.")
        seconds += clock() - start
        if resumable:
            buffer = io.BytesIO()
            states = {name: part.state_dict() for name, part in parts.items()}
            torch.save({"epochs": epoch + 1, "seconds": seconds, "parts": states}, buffer)
            context.checkpoint(buffer.getvalue())
    return seconds


def descend(
    loss: Tensor, optimiser: torch.optim.Optimizer, schedule: torch.optim.lr_scheduler.LRScheduler | None = None
) -> Tensor:
    """One update. Returns the loss, detached."""
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if schedule:
        schedule.step()
    return loss.detach()


def batch_count(rows: int, batch: int) -> int:
    """How many equal batches of at most about `batch` rows there are. None has one row, which BatchNorm refuses."""
    return max(1, min(-(-rows // batch), rows // 2))


def shuffled(rows: int, batch: int, most: int | None = None) -> Sequence[Tensor]:
    """An epoch's batches of row numbers: all of them, or a draw of `most`."""
    drawn = torch.randperm(rows)[:most]
    return drawn.tensor_split(batch_count(len(drawn), batch))


def images_of(pixels: Array, rows: Tensor, device: str) -> Tensor:
    """Some rows of `Split.decoded` on the device, in [0, 1]. They travel as bytes."""
    return (to_device(pixels[rows.numpy()], device) / 255).contiguous(memory_format=torch.channels_last)


def saved_weights(module: nn.Module) -> bytes:
    return safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in module.state_dict().items()})


def load_weights(module: nn.Module, context: Context, ref: Ref, name: str = "weights") -> None:
    """From an earlier step's `saved_weights`."""
    module.load_state_dict(safetensors.torch.load(context.data(ref, name)))


def clock_for(device: str) -> Callable[[], float]:
    """On a CPU, this thread's time: that of an idle machine, whatever else is running."""
    return time.thread_time if device == "cpu" else time.perf_counter
