"""Defenses that are one torch function, on images or on logits."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn import functional

from quintain.core import seeds
from quintain.core.campaign import Planner
from quintain.core.errors import QuintainError, SettingError
from quintain.core.live import LiveObject
from quintain.core.spec import Spec
from quintain.core.steps import Array, Context
from quintain.tasks.blackbox.attack import Attack
from quintain.tasks.images.data.section import ImageData
from quintain.tasks.images.defense import Defense, Differentiable, TensorScorer, at_least
from quintain.tasks.images.victims.classifier import as_logits
from quintain.tasks.images.victims.factory import Call
from quintain.tasks.images.victims.victim import Deployed
from quintain.tasks.nn.accelerate.fusion import random_state
from quintain.tasks.nn.borrowing import Borrowed
from quintain.tasks.nn.seeding import reseed, seeded

Function = Callable[[Tensor], Tensor]

_TRIED_ROWS, _TRIALS = 8, 8


class Behaviour(Spec):
    """What a function was seen to do on a few rows."""

    random: bool = False
    mixes_rows: bool = False
    """Whether a row's result depends on the others in its batch, as it does after `x / x.max()`."""
    has_gradient: bool = False
    probabilities: bool = False
    """Whether each row of the result sums to 1."""
    keeps_top: bool = False
    """Whether each row's largest value stays in its place."""

    @classmethod
    def of(cls, function: Function, rows: Tensor) -> "Behaviour":
        with seeded(0), torch.no_grad():
            before = random_state()
            first, *others = (function(rows) for _ in range(_TRIALS))
            random = before != random_state() or not all(_close(first, other) for other in others)
            mixes_rows = random or not all(
                _close(function(rows[i : i + 1]), first[i : i + 1]) for i in range(len(rows))
            )
        has_gradient = False
        with seeded(0), torch.enable_grad(), contextlib.suppress(Exception):  # It may leave torch in any way.
            x = rows.clone().requires_grad_()
            [gradient] = torch.autograd.grad(result := function(x), x, torch.randn_like(result))
            has_gradient = bool(gradient.any() and gradient.isfinite().all())
        probabilities = bool(first.min() >= 0) and _close(first.sum(1), torch.ones_like(first[:, 0]))
        keeps_top = rows.ndim == 2 and all(_same_labels(rows, result) for result in (first, *others))
        return cls(
            random=random,
            mixes_rows=mixes_rows,
            has_gradient=has_gradient,
            probabilities=probabilities,
            keeps_top=keeps_top,
        )


def _same_labels(logits: Tensor, shown: Tensor) -> bool:
    """A tie, as rounding makes, changes no label to speak of."""
    return logits.shape == shown.shape and torch.equal(shown.gather(1, logits.argmax(1, True)), shown.amax(1, True))


def _close(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a, b, rtol=1e-4, atol=1e-5, equal_nan=True)


class FunctionDefense(Defense):
    call: Call | None = None
    """The function, as `defense.py:name`."""
    arguments: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the function."""
    live: LiveObject | None = Field(None, repr=False)
    """The function, where `evaluate` was given one."""
    behaviour: Behaviour = Field(Behaviour(), repr=False)

    @model_validator(mode="after")
    def _check_there_is_a_function(self) -> Self:
        if not (self.call or self.live):
            raise ValueError("needs `call`, such as defense.py:blur.")
        return self

    @property
    def title(self) -> str:
        return self.label or (self.call.function if self.call else self.name)

    @property
    def randomises_labels(self) -> bool:
        return self.behaviour.random

    @property
    def has_stand_in(self) -> bool:
        return False  # Its own gradient may cover only a part of it.

    def adapt(self, attack: Attack) -> Attack:
        adapted: Attack = super().adapt(attack)
        return at_least(adapted, bpda=True)

    def countered_by(self, attack: Attack) -> bool:
        return super().countered_by(attack) if self.randomises_labels else getattr(attack, "bpda", False)

    def _load(self) -> Function:
        """The function, which here keeps its input intact and answers with a tensor beside it."""
        own: Any = self.call.load() if self.call else self.live and self.live.get()
        Borrowed().add(own)  # For evaluation mode. Nobody wants a file's modules back, and `evaluate` keeps its own.

        def function(x: Tensor) -> Tensor:
            result = own(x.clone(), **self.arguments)
            if not isinstance(result, Tensor | np.ndarray) or result.ndim != x.ndim or len(result) != len(x):
                got = f"shape {tuple(result.shape)}" if hasattr(result, "shape") else type(result).__name__
                raise QuintainError(f"Given a tensor of shape {tuple(x.shape)}, {self.title} returned {got}.")
            return torch.as_tensor(result).to(x)

        return function

    def _observed(self, rows: Tensor) -> Self:
        errors = []
        for device in ("cpu", "cuda")[: 1 + torch.cuda.is_available()]:  # What it holds may be on a GPU.
            try:
                behaviour = Behaviour.of(self._load(), rows.to(device))
                return self.replace(behaviour=behaviour, call=self.call and self.call.sealed())
            except QuintainError as error:
                raise SettingError("defenses", str(error)) from error
            except Exception as error:
                errors.append(error)
        raise SettingError(
            "defenses", f"Given a tensor of shape {tuple(rows.shape)}, {self.title} raised {errors[0]!r}."
        )

    def _apply(self, function: Function, x: Tensor, row_seeds: Array | None = None) -> Tensor:
        """A random function takes one row at a time. Or a draw for the whole batch would be all that the judge saw."""
        if not self.behaviour.mixes_rows:
            return function(x)
        if row_seeds is None or not self.behaviour.random:
            return torch.cat([function(row) for row in x.split(1)])
        results = []
        with seeded(0):
            for row, seed in zip(x.split(1), seeds.mix(row_seeds, 0).tolist(), strict=True):
                reseed(seed)
                results.append(function(row))
        return torch.cat(results)


class OnImages(FunctionDefense, name="on-images"):
    """Your own torch function from images (N, C, H, W) in [0, 1] to the images that the victim sees."""

    def prepare(self, planner: Planner, data: ImageData, victim: Deployed, seed: int) -> Defense:
        rows = (np.arange(_TRIED_ROWS) % len(data.reader(planner, "test").labels)).tolist()
        images, _ = data.split(planner, "test", victim.frame, victim.classes, rows).load(planner, rows)
        images[1::2] /= 2  # Rows that all reach white would hide a scaling by the batch's brightest pixel.
        return self._observed(torch.from_numpy(images))

    def defend(self, victim: TensorScorer, context: Context) -> TensorScorer:
        function = self._load()
        return lambda x, row_seeds: victim(self._apply(function, x, row_seeds), row_seeds)

    def differentiable(self, victim: Differentiable, context: Context) -> Differentiable:
        """The function's own gradient or, where it has none, the identity's (BPDA)."""
        apply = functools.partial(self._apply, self._load())

        def straight_through(x: Tensor) -> Tensor:
            shown = apply(x.detach()).detach()
            if x.shape[2:] != shown.shape[2:]:
                x = functional.interpolate(x, shown.shape[2:], mode="bilinear")
            return shown + (x - x.detach()) if x.shape == shown.shape else shown

        return lambda x: victim((apply if self.behaviour.has_gradient else straight_through)(x))


class OnLogits(FunctionDefense, name="on-logits"):
    """Your own torch function from the victim's logits (N, classes) to the logits or probabilities that are shown."""

    stage = "output"

    @property
    def seems_to_keep_labels(self) -> bool:
        return self.behaviour.keeps_top

    def prepare(self, planner: Planner, data: ImageData, victim: Deployed, seed: int) -> Defense:
        labels = data.split(planner, "test", victim.frame, victim.classes, ()).labels(planner)
        width = victim.outputs or len(victim.classes or ()) or max(2, int(labels.max()) + 1)
        spreads = np.geomspace(0.1, 30, _TRIED_ROWS)[:, None]
        logits = torch.tensor(seeds.stream(0, "logits").normal(0, spreads, (_TRIED_ROWS, width)), dtype=torch.float32)
        return self._observed(logits)

    def _as_logits(self, result: Tensor) -> Tensor:
        output = "probabilities" if self.behaviour.probabilities else "logits"
        return as_logits(result.double(), output, result.shape[1])

    def defend(self, victim: TensorScorer, context: Context) -> TensorScorer:
        function = self._load()
        return lambda x, row_seeds: self._as_logits(self._apply(function, victim(x, row_seeds).float(), row_seeds))

    def differentiable(self, victim: Differentiable, context: Context) -> Differentiable:
        """The function's own gradient or, where it has none, the victim's logits."""
        if not self.behaviour.has_gradient:
            return victim
        function = self._load()
        return lambda x: self._as_logits(self._apply(function, victim(x).float()))
