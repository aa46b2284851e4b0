"""The contract of a defense of an image model."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal, final

import numpy as np
from torch import Tensor

from quintain.core.campaign import Planner
from quintain.core.spec import Entry
from quintain.core.steps import Array, Context
from quintain.tasks.images.data.section import ImageData
from quintain.tasks.images.data.split import Frame
from quintain.tasks.images.victims.hardening import Hardening
from quintain.tasks.images.victims.victim import Deployed, Victim
from quintain.tasks.nn.devices import to_device

Scorer = Callable[[Array, Array], Array]
"""Images (N, C, H, W) and a uint64 seed per row, to float64 logits (N, classes)."""
TensorScorer = Callable[[Tensor, Array], Tensor]
"""The same, with the images and the logits on the model's device."""
Differentiable = Callable[[Tensor], Tensor]

_AGAINST_NOISE: dict[str, dict[str, float]] = {
    "nes": {"sigma": 0.05, "momentum": 0.97},
    "square": {"horizon": 20_000},
    "tiled-nes": {},
}
"""Where an attack's probes can be enlarged, that does more than asking twice."""


class Defense(Entry):
    """Changes how the victim is made, what it is shown, what it answers, or all three."""

    kind = "defense"
    stage: ClassVar[Literal["input", "model", "output"]] = "input"
    """Where it acts at inference, which gives its place in a chain."""

    @classmethod
    def parse(cls, value: Any, context: Any = None) -> Any:
        """Also reads a list as a chain."""
        return super().parse({"name": "chain", "of": value} if isinstance(value, list | tuple) else value, context)

    @property
    def randomises_labels(self) -> bool:
        """Whether one input can get two labels. If so, the judge takes a majority of fresh draws."""
        return False

    @property
    def keeps_inputs(self) -> bool:
        """Whether the victim sees each query as it was sent."""
        return self.stage != "input"

    @property
    def keeps_labels(self) -> bool:
        """Whether every label is the victim's own. A label-only attack then shares the undefended victim's rows."""
        return False

    @property
    def seems_to_keep_labels(self) -> bool:
        """Whether it `keeps_labels`, or did on trial. It is then in doubt wherever it seems to add robustness."""
        return self.keeps_labels

    @property
    def hardening(self) -> tuple[Hardening, ...]:
        """What it changes in the training of a victim that the campaign trains."""
        return ()

    @property
    def needs_training(self) -> bool:
        """Whether it is nothing without its `hardening`, and so refuses a pretrained victim."""
        return bool(self.hardening)

    @property
    def victim_calls(self) -> int:
        """How often it runs the victim for one image, apart from any defenses inside it."""
        return 1

    def seconds(self, frame: Frame) -> float:
        """Roughly what it adds to an image's time on one CPU core."""
        return 0

    def companions(self, victim: Victim) -> tuple[Victim, ...]:
        """Other models whose probabilities are averaged with the victim's."""
        return ()

    def prepare(self, planner: Planner, data: ImageData, victim: Deployed, seed: int) -> "Defense":
        """Schedule any steps that must come first, and return the defense that reads them."""
        return self

    def defend(self, victim: TensorScorer, context: Context) -> TensorScorer:
        """The defended scorer. It leaves its input unchanged, and a row's randomness comes from its seed alone."""
        return victim

    def wrap(self, victim: Scorer, context: Context) -> Scorer:
        """`defend` on NumPy arrays. A defense writes one of the two."""
        return _on_arrays(self.defend(_on_tensors(victim), context), "cpu")

    @final
    def around(self, victim: TensorScorer, context: Context) -> TensorScorer:
        """The defended scorer, from whichever of `defend` and `wrap` the defense has."""
        if type(self).wrap is Defense.wrap:
            return self.defend(victim, context)
        return _on_tensors(self.wrap(_on_arrays(victim, context.device), context))

    def differentiable(self, victim: Differentiable, context: Context) -> Differentiable:
        """What an adaptive gradient attack descends. It may draw from torch's global generator."""
        return victim

    @property
    def has_stand_in(self) -> bool:
        """Whether `differentiable` stands for all that it does to labels. If not, `auto` differentiates it unaided."""
        own = {
            name
            for name in ("defend", "wrap", "differentiable")
            if getattr(type(self), name) is not getattr(Defense, name)
        }
        return self.keeps_labels or not own or "differentiable" in own

    def adapt(self, attack: Any) -> Any:
        """The attack as someone who knows this defense would set it. By default, it averages over any noise."""
        if not self.randomises_labels:
            return attack
        return at_least(attack, bpda=True, eot=8, confirm=10, **_AGAINST_NOISE.get(attack.name, {"repeats": 2}))

    def countered_by(self, attack: Any) -> bool:
        """Whether the attack's settings take this defense into account, which marks a cell adaptive."""
        if not self.randomises_labels:
            return False
        if attack.access == "gradients":
            return getattr(attack, "bpda", False) and getattr(attack, "eot", 1) > 1
        return getattr(attack, "repeats", 1) > 1 or getattr(attack, "confirm", 0) > 0


class Undefended(Defense, name="none"):
    """The victim as it is."""

    stage = "model"


def _on_arrays(scorer: TensorScorer, device: str) -> Scorer:
    return lambda x, row_seeds: scorer(to_device(np.array(x, np.float32, order="C"), device), row_seeds).cpu().numpy()


def _on_tensors(scorer: Scorer) -> TensorScorer:
    def score(x: Tensor, row_seeds: Array) -> Tensor:
        with np.errstate(all="ignore"):
            return to_device(np.array(scorer(x.to("cpu", copy=True).numpy(), row_seeds), float, order="C"), x.device)

    return score


def calls_per_query(defense: Defense) -> int:
    """The most images that the victim is shown for one query."""
    return math.prod(part.victim_calls for part in defense.parts(Defense))


def at_least[AnyAttack: Entry](attack: AnyAttack, **settings: float) -> AnyAttack:
    """The attack with each of these settings that it has raised to the given value. True is above False."""
    fields = type(attack).model_fields
    return attack.replace(
        **{key: max(value, getattr(attack, key) or 0) for key, value in settings.items() if key in fields}
    )
