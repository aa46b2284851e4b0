"""The contracts of an attack: batched, one sample at a time, and one sample at a time on a loss."""

from typing import Any, ClassVar

from pydantic import Field, ValidationError

from quintain.core.errors import QuintainError
from quintain.core.spec import Entry
from quintain.core.steps import Array, Context, Ref
from quintain.tasks.blackbox.harness.driver import Search as Search
from quintain.tasks.blackbox.harness.driver import drive
from quintain.tasks.blackbox.harness.losses import Loss, loss_of
from quintain.tasks.blackbox.harness.meter import Meter
from quintain.tasks.blackbox.sample import Sample
from quintain.tasks.blackbox.setting import Setting
from quintain.tasks.blackbox.threat import ACCESS, Access, Norm, Threat


class Attack(Entry):
    """Finds adversarial examples for a batch. The meter counts its queries and the judge grades its results."""

    kind = "attack"
    norms: ClassVar[tuple[Norm, ...]] = ("linf",)
    can_target: ClassVar[bool] = True
    transfers: ClassVar[bool] = False
    """Whether it crafts its examples on another model."""

    threat: dict[str, Any] = Field(default_factory=dict, exclude=True)
    """Keys of the campaign's threat to change for this attack alone."""
    adaptive: bool = Field(False, exclude=True)
    """Let each defense change this attack's settings into those known to work against it."""

    @property
    def access(self) -> Access:
        """What it must see of the model. It is shown no more."""
        raise NotImplementedError

    @property
    def resident(self) -> bool:
        """Whether it must run on a host's device, beside the models that it loads."""
        return self.access == "gradients"

    @property
    def preparation(self) -> Ref | None:
        """A step that queried the victim beforehand. Its `queries` output is reported apart from the budget."""
        return None

    def edits_locally(self, threat: Threat) -> bool:
        """Whether most queries are an earlier one with a small window changed, which is cheaper to answer."""
        return False

    @property
    def paced(self) -> bool:
        """Whether the budget may change its queries. If not, a sweep of budgets costs those of the largest alone."""
        return True

    def members(self, threat: Threat) -> list["Attack"]:
        """The attacks that this entry stands for. A suite has several."""
        return [self]

    def own_threat(self, threat: Threat) -> Threat:
        """The campaign's threat with this attack's changes."""
        try:
            return threat.replace(**self.threat)
        except ValidationError as error:
            raise QuintainError(f"its threat: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from error

    def objection(self, threat: Threat) -> str | None:
        """Why it cannot run under a threat, if it cannot."""
        if threat.norm not in self.norms:
            return (
                f"{self.name} works under {' or '.join(self.norms)}, not {threat.norm}. "
                f"Give it a threat of its own, such as `threat: {{norm: {self.norms[0]}, eps: …}}`."
            )
        if threat.access and ACCESS.index(self.access) > ACCESS.index(threat.access):
            return f"{self.name} needs access to {self.access}, but the threat allows only {threat.access}."
        if threat.target is not None and not self.can_target:
            return f"{self.name} cannot aim at a target class."
        return None

    def prepare(self, setting: Setting) -> "Attack":
        """Check the setting and schedule any steps that must come first; return the attack that reads them.

        A field that only this method fills is marked `repr=False`, which keeps it out of `quintain methods`.
        """
        return self

    def craft(self, meter: Meter, context: Context) -> list[Array | None]:
        """An image for each of `meter.samples`, or None where there is nothing to show the judge."""
        raise NotImplementedError


class QueryAttack(Attack):
    """An attack written for one image. The driver batches the searches and ends each when it succeeds."""

    repeats: int = Field(1, ge=1)
    """Send each candidate this many times and average the answers, against a random defense."""
    confirm: int = Field(0, ge=0)
    """Ask this many times more before believing a success; a clear majority must agree."""

    @property
    def access(self) -> Access:
        return "label"

    def search(self, sample: Sample) -> Search:
        raise NotImplementedError

    def measure(self, scores: Array, goals: Array, targeted: bool) -> Array | None:
        """The loss of each row, if the attack has one."""
        return None

    def craft(self, meter: Meter, context: Context) -> list[Array | None]:
        return drive(self, meter, self.search)


class ScoreAttack(QueryAttack):
    """A query attack that drives down `answer.loss`."""

    loss: Loss | None = None
    """By default `margin`, or `cross-entropy` when targeted. `scale-free` undoes SAT."""

    @property
    def access(self) -> Access:
        return "scores"

    def measure(self, scores: Array, goals: Array, targeted: bool) -> Array | None:
        return loss_of(self.loss or ("cross-entropy" if targeted else "margin"), scores, goals, targeted)
