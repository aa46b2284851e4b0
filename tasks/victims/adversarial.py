"""Adversarial examples in training."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from quintain.tasks.victims.hardening import Hardening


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
        fgsm, pgd = slice(count // 2), slice(count // 2, count)
        mixed = x.clone()
        module.eval()  # Crafting must not move the batch norms' statistics.
        if count > 1:
            mixed[fgsm] = self._ascend(module, x[fgsm], x[fgsm], labels[fgsm], 1, self.eps)
        start = (x[pgd] + torch.empty_like(x[pgd]).uniform_(-self.eps, self.eps)).clamp(0, 1)
        mixed[pgd] = self._ascend(module, x[pgd], start, labels[pgd], self.steps, 2.5 * self.eps / self.steps)
        module.train()
        return mixed

    def _ascend(self, module: nn.Module, clean: Tensor, x: Tensor, labels: Tensor, steps: int, size: float) -> Tensor:
        low, high = (clean - self.eps).clamp_min(0), (clean + self.eps).clamp_max(1)
        for _ in range(steps):
            x = x.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(functional.cross_entropy(module(x), labels, reduction="sum"), x)
            x = (x.detach() + size * gradient.sign()).clamp(low, high)
        return x
