"""Transfer from a substitute model."""

import functools
from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from quintain.core.errors import QuintainError
from quintain.core.spec import Number
from quintain.core.steps import Array, Context, Needs, Ref
from quintain.tasks.blackbox import probes
from quintain.tasks.blackbox.attack import Attack
from quintain.tasks.blackbox.attacks.stealing import Copy, Steal
from quintain.tasks.blackbox.harness.losses import loss_of
from quintain.tasks.blackbox.harness.meter import Meter
from quintain.tasks.blackbox.setting import Setting
from quintain.tasks.blackbox.threat import Access
from quintain.tasks.images.victims.small_cnn import SmallCnn
from quintain.tasks.images.victims.training import Trainable
from quintain.tasks.images.victims.victim import count_weights, row_seconds
from quintain.tasks.nn.devices import sized_by, to_device
from quintain.tasks.nn.gradients import Ball, gradient_of, pgd

Loss = Callable[[Tensor], Tensor]
"""The copy's loss at each image of a batch."""

_MOST_QUERIES = 10**7


class Substitute(Attack, name="substitute"):
    """Trains a copy of the defended victim on its answers, then attacks the copy with gradients.

    Papernot, McDaniel, Goodfellow, Jha, Celik and Swami, "Practical black-box attacks against machine
    learning", AsiaCCS 2017; on the copy, FGSM (Goodfellow, Shlens and Szegedy, ICLR 2015), MI-FGSM (Dong et
    al., CVPR 2018) or Carlini and Wagner's L2 attack (IEEE S&P 2017). The copy keeps its weights from round
    to round. `cw` has a fixed c, and its tanh spans only the threat's box. The queries that train the copy
    are outside the budget, and are reported as `training_queries`.
    """

    norms = ("linf", "l2")
    transfers = True

    method: Literal["fgsm", "mi-fgsm", "cw"] = "mi-fgsm"
    """The attack on the copy."""
    architecture: Trainable = SmallCnn()
    """The copy: any trainable victim. Its `epochs` are for each round."""
    answers: Literal["scores", "label"] = "scores"
    """What the copy learns from."""
    images: int = Field(150, ge=2)
    """Images of `data.train` to start from."""
    rounds: int = Field(4, ge=0, le=20)
    """Augmentations. Each doubles the set, so training takes `images` × 2^`rounds` queries."""
    stride: Number = Field(0.1, gt=0)
    """λ, the step of the augmentation."""
    steps: int | None = Field(None, ge=1)
    """Iterations: by default 10 for `mi-fgsm` and 50 for `cw`."""
    decay: Number = Field(1, ge=0)
    """μ, the momentum of `mi-fgsm`."""
    c: Number = Field(10, gt=0)
    """The weight of the margin against the squared distance in `cw`."""
    confidence: Number = Field(20, ge=0)
    """κ, the margin that `cw` aims for. Larger ones transfer better."""
    trained: Copy | None = Field(None, repr=False)

    @property
    def access(self) -> Access:
        return self.answers

    @property
    def resident(self) -> bool:
        return True

    @property
    def preparation(self) -> Ref | None:
        return self.trained.weights if self.trained else None

    def prepare(self, setting: Setting) -> "Substitute":
        frame, recipe, queries = setting.victim.frame, self.architecture, self.images * 2**self.rounds
        if queries > _MOST_QUERIES:
            raise QuintainError(
                f"Training would take {queries:,} queries; the most is {_MOST_QUERIES:,}. Cut `rounds`."
            )
        step = Steal(
            network=setting.victim.network,
            check=setting.check,
            defense=setting.defense,
            architecture=recipe,
            split=setting.data.split(setting.planner, "train", frame, None),
            answers=self.answers,
            images=self.images,
            rounds=self.rounds,
            stride=self.stride,
            seed=setting.seed,
        )
        with torch.device("meta"):
            seconds = 10 * recipe.epochs * queries * row_seconds(count_weights(recipe.architecture(frame, 10)), frame)
        needs = Needs(seconds=seconds, resident=True, threads=recipe.threads)
        weights = setting.planner.add(step, f"train a substitute behind {setting.defense.title}", needs)
        return self.replace(trained=Copy(architecture=recipe, frame=frame, weights=weights))

    @sized_by("shard")
    def craft(self, meter: Meter, context: Context) -> list[Array | None]:
        assert self.trained, "`prepare` schedules the copy."
        copy, threat = context.load(self.trained), meter.threat

        def loss(goals: Tensor, done: float, x: Tensor) -> Tensor:
            context.progress(done)
            targeted, logits = threat.target is not None, copy.differentiable(x)
            if self.method == "cw":
                return loss_of("margin", logits, goals, targeted).clamp_min(-self.confidence)
            return loss_of("cross-entropy", logits.log_softmax(1), goals, targeted)

        descend = self.carlini_wagner if self.method == "cw" else self.momentum
        examples: list[Array | None] = []
        for rows in probes.blocks(len(meter.samples), meter.samples[0].image):
            images = to_device(np.stack([sample.image for sample in meter.samples[rows]]), context.device)
            own = functools.partial(loss, to_device(meter.goals[rows], context.device), rows.start / len(meter.samples))
            examples.extend(descend(own, Ball(images, threat.eps, threat.norm)).cpu().numpy())
        return examples

    def momentum(self, loss: Loss, ball: Ball) -> Tensor:
        """MI-FGSM. With one step it is FGSM."""
        steps = 1 if self.method == "fgsm" else self.steps or 10
        velocity = torch.zeros_like(ball.centre)

        def heading(x: Tensor, step: int) -> Tensor:
            gradient = gradient_of(loss, x)
            return velocity.mul_(self.decay).add_(gradient / gradient.abs().sum((1, 2, 3), True).clamp_min(1e-37))

        return pgd(heading, ball, ball.centre, steps, ball.eps / steps)

    def carlini_wagner(self, loss: Loss, ball: Ball) -> Tensor:
        """Adam on ‖x − image‖² + c·max(margin, −κ), where x = middle + half·tanh(w)."""
        x = images = ball.centre
        reach, rate = (ball.eps, 0.2) if ball.norm == "linf" else (1, 0.2 * ball.eps / images[0].numel() ** 0.5)
        low, high = (images - reach).clamp_min(0), (images + reach).clamp_max(1)
        middle, half = (high + low) / 2, (high - low) / 2
        w = ((images - middle) / half.clamp_min(1e-12)).clamp(-0.99, 0.99).atanh()
        optimiser = torch.optim.Adam([w], rate)
        for _ in range(self.steps or 50):
            w.grad = (2 * (x - images) + self.c * gradient_of(loss, x)) * half * (1 - w.tanh() ** 2)
            optimiser.step()
            x = ball.project(middle + half * w.tanh())
        return x
