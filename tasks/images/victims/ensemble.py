"""Several victims that answer as one."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from quintain.core.errors import QuintainError
from quintain.core.steps import Context
from quintain.tasks.images.victims.classifier import Classifier, as_logits, read_output
from quintain.tasks.images.victims.victim import Deployed, Network
from quintain.tasks.nn.seeding import seeded


def ensemble_of(members: Sequence[Deployed]) -> Deployed:
    """One victim that averages its members' probabilities. It takes images as the first member does."""
    first = members[0]
    for member in members:
        if member.access != "gradients":
            raise QuintainError("A model that only answers cannot be a member of an ensemble.")
        shapes = [f"{m.frame.channels}×{m.frame.height}×{m.frame.width}" for m in (first, member)]
        if shapes[0] != shapes[1]:
            raise QuintainError(f"The members of an ensemble take images of {' and '.join(shapes)}; they must agree.")
        if first.classes and member.classes and first.classes != member.classes:
            raise QuintainError("The members of an ensemble must have the same classes, in the same order.")
    optimize = all(member.network.optimize for member in members) and members[0].network.optimize
    network = EnsembleNetwork(members=tuple(members), optimize=optimize)
    weights = sum(member.weights for member in members)
    return first.replace(network=network, weights=weights, output="logits")


class EnsembleNetwork(Network, name="ensemble"):
    members: tuple[Deployed, ...]

    def build(self, context: Context) -> nn.Module:
        frame = self.members[0].frame
        modules, counts = [], set()
        for member in self.members:
            module = member.network.build(context)
            with seeded(0):
                probes = torch.rand(4, frame.channels, frame.height, frame.width).numpy()
                raw = Classifier(module, context.device, optimize=False)(probes, output="raw")
            output = read_output(module, raw) if member.output == "auto" else member.output
            modules.append(_Member(module, output, raw.shape[1]))
            counts.add(max(2, raw.shape[1]))
        if len(counts) > 1:
            raise QuintainError(f"The members of an ensemble have {sorted(counts)} classes; they must agree.")
        return _MeanProbability(modules).eval()


class _Member(nn.Module):
    def __init__(self, module: nn.Module, output: str, columns: int) -> None:
        super().__init__()
        self.module, self.form, self.columns = module, output, columns

    def forward(self, x: Tensor) -> Tensor:
        scores = self.module(x.clone())  # A member may change its input in place.
        return as_logits(scores.reshape(-1, self.columns).double(), self.form, self.columns).log_softmax(1)


class _MeanProbability(nn.Module):
    def __init__(self, members: Sequence[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([member(x) for member in self.members]).logsumexp(0) - math.log(len(self.members))
