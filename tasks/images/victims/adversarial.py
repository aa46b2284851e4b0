"""Adversarial examples in training."""

from torch import Tensor, nn
from torch.nn import functional

from quintain.tasks.images.victims.hardening import Hardening
from quintain.tasks.nn.gradients import Ball, gradient_of, perturbed, pgd


class AdversarialExamples(Hardening, name="adversarial-examples"):
    """Replaces a share of each batch with L∞ examples against the current weights, half FGSM and half PGD."""

    eps: float
    steps: int
    share: float

    @property
    def cost(self) -> float:
        return self.share * (1 + self.steps) / 2

    def batch(self, module: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
        count = max(1, round(self.share * len(x)))
        fgsm, rest = slice(count // 2), slice(count // 2, count)
        mixed = x.clone()
        module.eval()  # Crafting must not move the batch norms' statistics.

        def loss(x: Tensor, rows: slice) -> Tensor:
            return -functional.cross_entropy(module(x), labels[rows], reduction="sum")

        if count > 1:
            ball = Ball(x[fgsm], self.eps)
            mixed[fgsm] = pgd(lambda x, _: gradient_of(lambda x: loss(x, fgsm), x), ball, x[fgsm], 1, self.eps)
        mixed[rest] = perturbed(lambda x: loss(x, rest), x[rest], self.eps, self.steps, 2.5 * self.eps / self.steps)
        module.train()
        return mixed
