"""The contracts of an attack: free to use the meter, a search on labels, and a search on a loss."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, ValidationError
from torch import Tensor

from quintain.core.campaign import OneOrMore
from quintain.core.errors import QuintainError
from quintain.core.spec import Entry
from quintain.core.steps import Array, Context, Ref
from quintain.tasks.blackbox.harness.batch import Batch, BatchSearch
from quintain.tasks.blackbox.harness.batch_driver import drive_batch
from quintain.tasks.blackbox.harness.driver import Search as Search
from quintain.tasks.blackbox.harness.driver import drive
from quintain.tasks.blackbox.harness.losses import Loss, loss_of, partial_loss
from quintain.tasks.blackbox.harness.meter import Meter
from quintain.tasks.blackbox.sample import Sample
from quintain.tasks.blackbox.setting import Setting
from quintain.tasks.blackbox.threat import ACCESS, Access, Norm, Threat
from quintain.tasks.images.victims.victim import Victim


class Attack(Entry):
    """Finds adversarial examples for a batch. The meter counts its queries and the judge grades its results."""

    kind = "attack"
    norms: ClassVar[tuple[Norm, ...]] = ("linf",)
    can_target: ClassVar[bool] = True
    transfers: ClassVar[bool] = False
    """Whether it crafts its examples on another model."""
    adapts_itself: ClassVar[bool] = False
    """Whether it finds its own counter to any defense, which marks its cells adaptive."""
    minimises: ClassVar[bool] = False
    """Whether a row's `distance` is the least that it could find, inside the radius or not."""

    threat: dict[str, Any] = Field(default_factory=dict, exclude=True)
    """Keys of the campaign's threat to change for this attack alone."""
    adaptive: bool = Field(False, exclude=True)
    """Let each defense change this attack's settings into those known to work against it."""
    surrogate: Annotated[tuple[Victim, ...], OneOrMore] = Field((), exclude=True)
    """Craft the examples on this model, or on several together, and only judge them on the victim."""

    @property
    def access(self) -> Access:
        """What it must see of the model. It is shown no more."""
        raise NotImplementedError

    @property
    def resident(self) -> bool:
        """Whether it must run on a host's device, beside the models that it loads."""
        return self.access == "gradients"

    @property
    def batched(self) -> bool:
        """Whether it works on a whole shard at once on the model's device, and so wants large shards."""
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

    @property
    def evades_detectors(self) -> bool:
        """Whether it steers by what is rejected. An attack on labels does, for a rejection is no success to it."""
        return self.access == "label"

    @property
    def reads_exemplars(self) -> bool:
        """Whether it may ask a sample for them. They are then shipped, and are in its steps' keys."""
        built_in = type(self).__module__.startswith("quintain.")
        return not built_in or (self.access in ("label", "top-k") and not self.transfers)

    @property
    def effort(self) -> int | None:
        """The budget that it takes where none is set, if that is not the threat's default."""
        return None

    def usual_queries(self, budget: int) -> float:
        """For estimates of time. About half the budget is spent, since skipped and broken samples stop early."""
        return budget / 2

    def members(self, threat: Threat) -> list["Attack"]:
        """The attacks that this entry stands for. A suite has several."""
        return [self]

    def own_threat(self, threat: Threat) -> Threat:
        """The campaign's threat with this attack's changes."""
        try:
            chosen = {"budget": self.effort} if self.effort and "budget" not in threat.model_fields_set else {}
            return threat.replace(**chosen | self.threat)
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

    def for_rows(self, rows: Sequence[int]) -> "Attack":
        """The prepared attack, without what only other shards than this one read."""
        return self

    def craft(self, meter: Meter, context: Context) -> list[Array | None]:
        """An image for each of `meter.samples`, or None where there is nothing to show the judge."""
        raise NotImplementedError


class QueryAttack(Attack):
    """An attack that is a `search` for one image, or a `search_batch` for many. A driver ends it at a success."""

    reads_scores: ClassVar[bool] = False

    repeats: int = Field(1, ge=1)
    """Send each candidate this many times and average the answers, against a random defense."""
    confirm: int = Field(0, ge=0)
    """Ask this many times more before believing a success; a clear majority must agree."""

    @property
    def access(self) -> Access:
        return "label"

    @property
    def batched(self) -> bool:
        return type(self).search is QueryAttack.search and type(self).search_batch is not QueryAttack.search_batch

    def search(self, sample: Sample) -> Search:
        raise NotImplementedError

    def search_batch(self, batch: Batch) -> BatchSearch:
        raise NotImplementedError

    def measure(self, scores: Tensor, goals: Tensor, targeted: bool) -> Tensor:
        """The loss of each row, for an attack that `reads_scores`."""
        raise NotImplementedError

    def craft(self, meter: Meter, context: Context) -> list[Array | None]:
        return drive_batch(self, meter) if self.batched else drive(self, meter, self.search)


class ScoreAttack(QueryAttack):
    """A query attack that drives down `answer.loss`."""

    reads_scores = True

    loss: Loss | None = None
    """By default `margin`, or `cross-entropy` when targeted. `scale-free` undoes SAT."""

    @property
    def access(self) -> Access:
        return "scores"

    def measure(self, scores: Tensor, goals: Tensor, targeted: bool) -> Tensor:
        measure = partial_loss if self.access == "top-k" else loss_of
        return measure(self.loss or ("cross-entropy" if targeted else "margin"), scores, goals, targeted)


class TopKAttack(ScoreAttack):
    """A score attack that makes do with the top k scores where it is shown no more."""

    partial: bool = False
    """See only the threat's `top_k` scores, as it does anyway under `top-k` access."""

    @property
    def access(self) -> Access:
        return "top-k" if self.partial else "scores"

    def members(self, threat: Threat) -> list[Attack]:
        return [self._under(self.own_threat(threat).access)]

    def craft(self, meter: Meter, context: Context) -> list[Array | None]:
        return ScoreAttack.craft(self._under(meter.access), meter, context)

    def _under(self, access: Access | None) -> Self:
        return self.replace(partial=True) if access == "top-k" else self
