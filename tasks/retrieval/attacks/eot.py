"""Adaptive attacks, which descend through the purifier."""

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from quintain.core import seeds
from quintain.core.spec import Number
from quintain.tasks.images.diffusion.sampler import Noise
from quintain.tasks.images.purifiers.purifier import LoadedPurifier, Purifier
from quintain.tasks.images.victims.noise import RowNoise
from quintain.tasks.nn.devices import sized_by
from quintain.tasks.nn.gradients import gradient_of, pgd
from quintain.tasks.retrieval.attack import Batch, HashAttack, Target


class PgdEot(HashAttack, name="pgd-eot"):
    """Descends towards DHTA's anchor through a shortened purifier, guidance included, averaging over its noise.

    Lee and Kim, "Robust evaluation of diffusion-based adversarial purification", ICCV 2023, with the loss of a hash
    attack. The result is scored on the whole purifier, under noise that the attack never saw. With no purifier it
    is plain PGD. A purifier's vote is the mean of the very tanh that this descends, so each step has its gradient.
    """

    adaptive = True

    steps: int = Field(200, ge=1)
    """Steps of steepest descent."""
    step: Number = Field(0.25, gt=0)
    """The step size, as a share of eps."""
    draws: int = Field(20, ge=1)
    """Draws of the purifier's noise whose gradients are averaged in each step; no fewer than its `votes`."""
    calls: int | None = Field(5, ge=1)
    """The most calls to the denoiser in the attacker's copy of the purifier, or null for the defender's own number."""
    items: int = Field(9, ge=1)
    """Database items with exactly the target's labels, which vote on the anchor."""

    def gradients(self, target: Target) -> int:
        return self.steps * self._draws(target)

    def _draws(self, target: Target) -> int:
        purifier = target.purifier
        return max(self.draws, purifier.votes) if purifier and purifier.randomises_labels else 1

    def through(self, purifier: Purifier, loaded: LoadedPurifier, x: Tensor, noise: Noise) -> Tensor:
        return purifier.purify(loaded, x, noise)

    @sized_by("shard")
    def craft(self, batch: Batch) -> Tensor:
        context, target, ball, anchors = batch.context, batch.target, batch.ball, batch.anchors(self.items)
        purifier = target.purifier.shortened(self.calls) if target.purifier and self.calls else target.purifier
        loaded = context.load(purifier.model) if purifier and purifier.model else None
        size = loaded.batch_size(ball.centre.cpu().numpy()) if loaded else len(batch.rows)
        own = np.array([seeds.derive(target.collection.seed, row, "attack") for row in batch.rows], np.uint64)
        noises = {start: RowNoise(own[start : start + size]).like for start in range(0, len(own), size)}

        def part(x: Tensor, start: int) -> Tensor:
            def loss(x: Tensor) -> Tensor:
                seen = self.through(purifier, loaded, x, noises[start]) if purifier and loaded else x
                return -(anchors[start : start + size] * batch.output(seen).tanh()).mean(1)

            return gradient_of(loss, x[start : start + size])

        def slope(x: Tensor, step: int) -> Tensor:
            total = torch.zeros_like(x)
            for _ in range(self._draws(target)):
                context.progress(step / self.steps)
                total += torch.cat([part(x, start) for start in noises])
            return total

        return pgd(slope, ball, ball.centre, self.steps, self.step * ball.eps)


class BpdaEot(PgdEot, name="bpda-eot"):
    """Runs the purifier forwards and takes it for the identity backwards, averaging over its noise.

    Athalye, Carlini and Wagner, "Obfuscated gradients give a false sense of security", ICML 2018, with the settings
    of DiffPure's evaluation and the loss of a hash attack.
    """

    steps: int = Field(50, ge=1)
    """Steps of steepest descent."""
    draws: int = Field(15, ge=1)
    """Draws of the purifier's noise whose gradients are averaged in each step; no fewer than its `votes`."""
    calls: int | None = Field(None, ge=1)
    """The most calls to the denoiser in the attacker's copy of the purifier, or null for the defender's own number."""

    def through(self, purifier: Purifier, loaded: LoadedPurifier, x: Tensor, noise: Noise) -> Tensor:
        with torch.no_grad():
            purified = purifier.purify(loaded, x.detach(), noise)
        return purified + (x - x.detach())
