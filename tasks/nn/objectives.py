"""Training on several losses: an objective says what they are, and `train_objective` descends them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from quintain.core.steps import Context
from quintain.tasks.nn.devices import sized_by, to_device
from quintain.tasks.nn.fitting import Stateful, descend, fit, shuffled


class TrainingObjective(nn.Module):
    """Its submodules and buffers are all that training changes, so they are all that a checkpoint needs."""

    def begin(self, epoch: int) -> None:
        """Called before each epoch."""

    def losses(self, rows: Tensor, x: Tensor) -> Iterator[Tensor]:
        """A batch's losses, from its row numbers and its inputs, both on the device.

        Each is descended, by the weights that it reaches, before the next is asked for.
        """
        raise NotImplementedError


def train_objective(
    context: Context,
    objective: TrainingObjective,
    optimiser: torch.optim.Optimizer,
    schedule: torch.optim.lr_scheduler.LRScheduler | None,
    *,
    inputs: Callable[[Tensor], Tensor],
    rows: int,
    epochs: int,
    batch: int,
    seed: int,
    most: int | None = None,
) -> None:
    """Train on all the rows in each epoch, or on a draw of `most`. The schedule advances with each batch.

    `inputs` takes row numbers on the CPU, where the data is.
    """

    def batches(epoch: int) -> Sequence[Tensor]:
        objective.begin(epoch)
        return shuffled(rows, batch, most)

    @sized_by("batch")
    def update(chosen: Tensor) -> Tensor:
        losses = objective.losses(to_device(chosen, context.device), inputs(chosen))
        total = torch.stack([descend(loss, optimiser) for loss in losses]).sum()
        if schedule:
            schedule.step()
        return total

    parts: dict[str, Stateful] = {"objective": objective.train(), "optimiser": optimiser}
    fit(context, parts | ({"schedule": schedule} if schedule else {}), epochs, seed, batches, update)


@contextlib.contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    """Calls to the module in here train neither its weights nor its batch norms."""
    module.eval().requires_grad_(False)
    try:
        yield
    finally:
        module.train().requires_grad_(True)


def sign(x: Tensor) -> Tensor:
    """±1, with 0 as +1."""
    return torch.where(x >= 0, 1.0, -1.0).to(x.dtype)


def similar(first: Tensor, second: Tensor) -> Tensor:
    """1 for each pair of label rows that share a label, otherwise 0."""
    return (first @ second.T).clamp(max=1)


def likelihood(theta: Tensor, alike: Tensor) -> Tensor:
    """The negative log-likelihood of each pair, whose logit of being similar is θ."""
    return functional.softplus(theta) - alike * theta


def quantisation(h: Tensor) -> Tensor:
    """Each row's squared distance from its code."""
    return (h - sign(h)).square().sum(1)


def cosines(first: Tensor, second: Tensor) -> Tensor:
    return functional.normalize(first) @ functional.normalize(second).T
