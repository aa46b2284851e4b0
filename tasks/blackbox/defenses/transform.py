"""Input transformation."""

from typing import Self

from pydantic import Field, model_validator
from torch import Tensor

from quintain.core.spec import Number
from quintain.core.steps import Context
from quintain.tasks.blackbox.attack import Attack
from quintain.tasks.images.defense import Defense, Differentiable, TensorScorer, at_least
from quintain.tasks.images.victims.hardening import Hardening
from quintain.tasks.images.victims.smoothing import Smoothing


class Transform(Defense, name="transform"):
    """JPEG compression, then total-variation minimisation: at inference, and in training if the victim is trained.

    The baseline of the SAT paper, §4.1, after Guo, Rana, Cissé and van der Maaten, "Countering adversarial images
    using input transformations", ICLR 2018. Guo et al. drop random pixels before minimising; here every pixel is
    kept and the data term is squared (Rudin, Osher and Fatemi's model), so one input has one label.
    """

    quality: int | None = Field(75, ge=1, le=100)
    """The JPEG quality, or null for no JPEG."""
    weight: Number = Field(0.03, ge=0)
    """The weight of total variation against ½‖z − x‖², or 0 for no minimisation."""
    iterations: int = Field(10, ge=1)
    """Iterations of the minimisation."""

    @model_validator(mode="after")
    def _check_something_is_done(self) -> Self:
        if self.quality is None and not self.weight:
            raise ValueError("with no quality and no weight, it would change nothing.")
        return self

    @property
    def smoothing(self) -> Smoothing:
        return Smoothing(quality=self.quality, weight=self.weight, iterations=self.iterations)

    @property
    def hardening(self) -> tuple[Hardening, ...]:
        return (self.smoothing,)

    @property
    def needs_training(self) -> bool:
        return False

    def defend(self, victim: TensorScorer, context: Context) -> TensorScorer:
        smooth = self.smoothing.apply
        return lambda x, row_seeds: victim(smooth(x), row_seeds)

    def differentiable(self, victim: Differentiable, context: Context) -> Differentiable:
        """BPDA (Athalye, Carlini and Wagner, ICML 2018): the real transformation forwards, the identity backwards."""
        smooth = self.smoothing.apply

        def defended(x: Tensor) -> Tensor:
            return victim(smooth(x.detach()) + (x - x.detach()))

        return defended

    def adapt(self, attack: Attack) -> Attack:
        return at_least(attack, bpda=True)

    def countered_by(self, attack: Attack) -> bool:
        return getattr(attack, "bpda", False)
