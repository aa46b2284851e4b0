"""The Adversarial Robustness Toolbox's evasion attacks, under Quintain's meter and judge."""

import contextlib
import inspect
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, TypeAdapter, field_validator
from torch import Tensor, nn

from quintain.core.errors import QuintainError, blames_sample, require, suggest
from quintain.core.spec import Number
from quintain.core.steps import Array, Context
from quintain.tasks.blackbox.attack import Attack
from quintain.tasks.blackbox.harness.meter import Meter
from quintain.tasks.blackbox.setting import Setting
from quintain.tasks.blackbox.threat import Access, Threat
from quintain.tasks.nn.seeding import seeded

_LABEL_ONLY = ("BoundaryAttack", "GeoDA", "HopSkipJump", "SignOPTAttack")
_SCORES = ("PixelAttack", "SimBA", "SpatialTransformation", "SquareAttack", "ThresholdAttack", "ZooAttack")
_NEEDS_START = ("BoundaryAttack", "HopSkipJump")


class Art(Attack, name="art"):
    """Runs one of ART's evasion attacks, an image at a time, until it succeeds, ends or spends the budget.

    Nicolae et al., "Adversarial Robustness Toolbox v1.0.0", 2018. `eps`, `norm` and `targeted` come from the
    threat. Queries are clipped to the pixel range. A forward pass and its backward pass are a query each, and
    the backward pass goes through the bare victim. A result outside the threat's radius is a failure.
    """

    norms = ("linf", "l2", "l0")

    attack: str
    """The class in `art.attacks.evasion`, such as `HopSkipJump`."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """Its keyword arguments."""
    output: Literal["logits", "probabilities"] | None = None
    """The form of the scores that it sees. By default probabilities for `SimBA`, otherwise logits."""

    @field_validator("settings")
    @classmethod
    def _read_fractions(cls, settings: dict[str, Any]) -> dict[str, Any]:
        read = dict(settings)
        for key, value in settings.items():
            if isinstance(value, str) and "/" in value:
                with contextlib.suppress(ValueError):
                    read[key] = TypeAdapter(Number).validate_python(value)
        return read

    @property
    def title(self) -> str:
        return self.label or f"art/{self.attack}"

    @property
    def access(self) -> Access:
        return "label" if self.attack in _LABEL_ONLY else "scores" if self.attack in _SCORES else "gradients"

    @property
    def reads_exemplars(self) -> bool:
        return self.attack in _NEEDS_START

    def prepare(self, setting: Setting) -> "Art":
        frame = setting.victim.frame
        self._build(nn.Flatten(), (frame.channels, frame.height, frame.width), 10, setting.threat)
        return self

    def craft(self, meter: Meter, context: Context) -> list[Array | None]:
        return [self._run(meter, owner) for owner in range(len(meter.samples))]

    def _build(self, model: nn.Module, shape: tuple[int, ...], classes: int, threat: Threat) -> Any:
        known: dict[str, Any] = dict(inspect.getmembers(require("art.attacks.evasion", "art"), inspect.isclass))
        if self.attack not in known:
            raise QuintainError(f"ART has no evasion attack '{self.attack}'. {suggest(self.attack, known)}")
        accepted = list(inspect.signature(known[self.attack]).parameters)[1:]
        targeted = threat.target is not None
        fixed = {"eps": threat.eps, "norm": {"linf": np.inf, "l2": 2, "l0": 0}[threat.norm], "targeted": targeted}
        for key in self.settings:
            if key in fixed:
                raise QuintainError(f"'{key}' comes from the threat. Set it there, not in `settings`.")
            if key not in accepted:
                raise QuintainError(f"{self.attack} has no setting '{key}'. {suggest(key, accepted)}")
        if targeted and "targeted" not in accepted:
            raise QuintainError(f"{self.attack} cannot aim at a target class.")
        given = {"verbose": False, "eps_step": threat.eps / 4, **self.settings, **fixed}
        estimator = require("art.estimators.classification", "art").PyTorchClassifier(
            model, nn.CrossEntropyLoss(), shape, classes, clip_values=(0, 1), device_type="cpu"
        )
        try:
            return known[self.attack](estimator, **{key: given[key] for key in accepted if key in given})
        except Exception as error:  # ART reports a bad setting with errors of many types.
            raise QuintainError(f"ART refused to set up {self.attack}: {error}") from error

    def _run(self, meter: Meter, owner: int) -> Array | None:
        sample, threat = meter.samples[owner], meter.threat
        output = self.output or ("probabilities" if self.attack == "SimBA" else "logits")
        model, extra = _Metered(meter, owner, output == "probabilities"), {}
        if sample.target is not None and self.attack in _NEEDS_START and len(starts := sample.exemplars()):
            extra["x_adv_init"] = starts[:1]
        with seeded(int(sample.rng.integers(2**63))):
            # Setting up may query the model, so it stands in blank until then.
            attack = self._build(model, sample.image.shape, meter.classes, threat)
            model.live = True
            try:
                goal = np.eye(1, meter.classes, sample.goal, np.float32)
                model.consider(attack.generate(sample.image[None].copy(), goal, **extra))
            except _Over:
                pass
            except Exception as error:
                if not blames_sample(error):
                    raise
                meter.errors.setdefault(owner, f"ART raised {error!r}")
        return model.latest if meter.random else meter.seen.get(owner, model.latest)


class _Over(BaseException):
    """Unwinds an attack that has succeeded or spent its budget, past any `except Exception` in it."""


class _Metered(nn.Module):
    """One sample's share of the meter, as the torch model that ART expects."""

    def __init__(self, meter: Meter, owner: int, probabilities: bool) -> None:
        super().__init__()
        self.meter, self.owner, self.probabilities = meter, owner, probabilities
        self.live = False
        self.latest: Array | None = None
        """The last image that the attack showed from inside the radius."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.live:
            return torch.zeros(len(x), self.meter.classes)
        scores: Tensor = _Query.apply(x.float(), self)
        return scores.exp() if self.probabilities else scores

    def consider(self, x: Array) -> None:
        last, image = np.clip(x[-1:], 0, 1).astype(np.float32), self.meter.samples[self.owner].image
        if 0 < self.meter.threat.distance(last, image)[0] <= self.meter.threat.radius:
            self.latest = last[0]

    def ask(self, x: Array) -> Array:
        meter, allowed = self.meter, self.meter.left(self.owner)
        self.consider(x)
        if not allowed:
            raise _Over
        reply = meter.ask(np.full(min(allowed, len(x)), self.owner), x[:allowed])
        if len(x) > allowed or self.owner in meter.errors or (reply.hits.any() and not meter.random):
            raise _Over
        return (
            np.where(np.arange(meter.classes) == reply.labels[:, None], 0, -30)
            if reply.scores is None
            else reply.scores
        )

    def slope(self, x: Array, weights: Tensor) -> Array:
        if self.meter.left(self.owner) < len(x):
            raise _Over
        owners = np.full(len(x), self.owner)
        return self.meter.gradient(owners, x, lambda logits, _: logits.log_softmax(1) * weights.to(logits), False)[0]


class _Query(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, model: _Metered) -> Tensor:
        ctx.model, ctx.x = model, x.detach().clamp(0, 1).contiguous().numpy()
        return torch.from_numpy(model.ask(ctx.x)).float()

    @staticmethod
    def backward(ctx: Any, *weights: Tensor) -> tuple[Tensor, None]:
        return torch.from_numpy(ctx.model.slope(ctx.x, weights[0])), None
