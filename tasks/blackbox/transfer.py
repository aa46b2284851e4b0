"""An attack that is crafted on other models than the victim."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import Field

from quintain.core import seeds, stored_examples
from quintain.core.campaign import OneOrMore
from quintain.core.errors import QuintainError, blame
from quintain.core.spec import Spec
from quintain.core.steps import Array, Context, Needs, Ref
from quintain.tasks.blackbox.attack import Attack
from quintain.tasks.blackbox.defense import deploy
from quintain.tasks.blackbox.harness.meter import Meter
from quintain.tasks.blackbox.setting import Setting
from quintain.tasks.blackbox.shard_sizes import shard_sizes
from quintain.tasks.blackbox.steps.checks import add_check
from quintain.tasks.blackbox.steps.crafting import Craft
from quintain.tasks.blackbox.steps.samples import split_for
from quintain.tasks.blackbox.threat import Access, Threat
from quintain.tasks.images.defense import Undefended
from quintain.tasks.images.victims.ensemble import ensemble_of
from quintain.tasks.images.victims.resized import taking
from quintain.tasks.images.victims.small_cnn import SmallCnn
from quintain.tasks.images.victims.victim import Victim
from quintain.tasks.querying.cells import Rows, add_shards, shard_rows


class Crafted(Spec):
    rows: Rows
    step: Ref


class Transfer(Attack, name="transfer"):
    """An attack on one or more surrogates, with all its steps. `surrogate:` on any attack is short for it.

    Several surrogates are attacked through the mean of their probabilities, as in Liu, Chen, Liu and Song, "Delving
    into transferable adversarial examples and black-box attacks", ICLR 2017. The victim is never queried.
    """

    norms = ("linf", "l2", "l0")
    transfers = True

    attack: Attack = Field("pgd")  # type: ignore[assignment]
    """What is run on the surrogates. It must read their scores or gradients."""
    models: Annotated[tuple[Victim, ...], OneOrMore] = Field((SmallCnn(),), min_length=1)
    """The surrogates, written as victims are."""
    crafted: tuple[Crafted, ...] = Field((), repr=False)

    @classmethod
    def of(cls, attack: Attack) -> Attack:
        """The attack, or that on its `surrogate`."""
        if not attack.surrogate:
            return attack
        inner = attack.replace(surrogate=(), threat={})
        return cls(attack=inner, models=attack.surrogate, label=attack.title, threat=attack.threat)

    @property
    def access(self) -> Access:
        return "label"

    def members(self, threat: Threat) -> list[Attack]:
        members = self.attack.members(threat.replace(access=None))
        return [self.replace(attack=each, label=self.label if len(members) == 1 else each.title) for each in members]

    def own_threat(self, threat: Threat) -> Threat:
        return self.attack.replace(threat=self.attack.threat | self.threat).own_threat(threat)

    def objection(self, threat: Threat) -> str | None:
        if self.attack.access == "label" or self.attack.transfers:
            return f"{self.attack.name} takes no surrogate. Use an attack on scores or gradients, such as pgd."
        return self.attack.objection(threat.replace(access=None))

    def prepare(self, setting: Setting) -> Self:
        own = self._on_surrogates(setting)
        if own.objection(self.attack.access):
            raise QuintainError(f"{self.attack.name} needs {self.attack.access}, which its surrogate does not give.")
        attack = self.attack.prepare(own)

        def craft(rows: Rows) -> tuple[Craft, Needs]:
            step = Craft(
                network=own.victim.network,
                check=own.check,
                defense=own.defense,
                attack=attack,
                threat=own.threat,
                split=split_for(own, attack, rows),
                rows=rows,
                seed=own.seed,
            )
            return step, Needs(seconds=len(rows) * min(own.threat.budget, 1000) * own.seconds, resident=True)

        shards = shard_rows(own.rows, *shard_sizes(own, attack))
        steps = add_shards(own.planner, shards, f"{self.title} on its surrogate, images", craft)
        return self.replace(crafted=[Crafted(rows=rows, step=step) for rows, step in zip(shards, steps, strict=True)])

    def _on_surrogates(self, setting: Setting) -> Setting:
        """It holds nothing of the victim but the shape of its images, so victims that agree in that share the steps."""
        planner, data, frame, members = setting.planner, setting.data, setting.victim.frame, []
        for place, model in enumerate(self.models):
            with blame("surrogate"):  # With the victim's seed, a surrogate of its architecture would be the victim.
                deployed = deploy(Undefended(), model, planner, data, seeds.derive(setting.seed, "surrogate", place))
            if deployed.access != "gradients":
                raise QuintainError(f"The surrogate {model.title} only answers. A surrogate must be a torch model.")
            members.append(taking(frame, deployed))
        surrogate = ensemble_of(members) if len(members) > 1 else members[0]
        classes = surrogate.classes, setting.victim.classes
        if setting.threat.target is not None and all(classes) and classes[0] != classes[1]:
            raise QuintainError("To aim at a target, the surrogate needs the victim's classes, in their order.")
        test = data.split(planner, "test", frame, surrogate.classes, setting.rows)
        check = add_check(planner, surrogate, test, setting.rows, "the surrogate")
        threat = setting.threat.replace(access=None)
        return dataclasses.replace(
            setting, victim=surrogate, check=check, defense=Undefended(), threat=threat, test=test
        )

    def for_rows(self, rows: Sequence[int]) -> Self:
        wanted = set(rows)
        return self.replace(crafted=[part for part in self.crafted if not wanted.isdisjoint(part.rows)])

    def craft(self, meter: Meter, context: Context) -> list[Array | None]:
        owners = {sample.row: owner for owner, sample in enumerate(meter.samples)}
        examples: dict[int, Array] = {}
        for part in self.crafted:
            examples |= stored_examples.by_sample(functools.partial(context.table, part.step), owners)
            for row in context.table(part.step, "samples", ["sample", "doubt", "error"]).to_pylist():
                if row["sample"] in owners and row["error"]:
                    meter.errors[owners[row["sample"]]] = f"on the surrogate, {row['error']}"
                elif row["sample"] in owners and row["doubt"]:
                    meter.doubts[owners[row["sample"]]] = row["doubt"]
        return [examples.get(sample.row) for sample in meter.samples]
