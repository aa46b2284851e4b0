"""The black-box family's campaign file, and its expansion into cells and steps."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from pydantic import Field

from quintain.core.campaign import Campaign, Cell, Knowledge, OneOrMore, Planner, check_labels
from quintain.core.errors import QuintainError, blame
from quintain.core.steps import Needs, Ref
from quintain.tasks.blackbox.attack import Attack
from quintain.tasks.blackbox.attacks.none import NoAttack
from quintain.tasks.blackbox.defense import deploy
from quintain.tasks.blackbox.preflight import preflight
from quintain.tasks.blackbox.setting import Setting
from quintain.tasks.blackbox.shard_sizes import is_large, shard_sizes
from quintain.tasks.blackbox.steps.calibration import calibrated
from quintain.tasks.blackbox.steps.checks import add_check
from quintain.tasks.blackbox.steps.cost import Cost
from quintain.tasks.blackbox.steps.pictures import illustrated
from quintain.tasks.blackbox.steps.samples import split_for
from quintain.tasks.blackbox.steps.shard import Shard
from quintain.tasks.blackbox.steps.summary import Summarise, WorstCase
from quintain.tasks.blackbox.steps.sweep import Excerpt, Sweep
from quintain.tasks.blackbox.threat import Threat
from quintain.tasks.blackbox.transfer import Transfer
from quintain.tasks.images.data.section import ImageData
from quintain.tasks.images.defense import Defense, Undefended
from quintain.tasks.images.victims.victim import Victim
from quintain.tasks.querying.cells import Baseline, CellGroup, Rows, add_shards, check_entries, per_defense, shard_rows

_LIMITS = ("norm", "eps", "target", "levels")
"""The keys of a threat that say what counts as an adversarial example."""


class Blackbox(Campaign, family="blackbox"):
    """Attacks on image classifiers: data × victims × attacks × defenses."""

    data: ImageData
    victims: Annotated[tuple[Victim, ...], OneOrMore] = Field(min_length=1)
    threat: Annotated[tuple[Threat, ...], OneOrMore] = Field(min_length=1)
    attacks: Annotated[tuple[Attack, ...], OneOrMore] = Field(("auto",), min_length=1)  # type: ignore[arg-type]
    defenses: Annotated[tuple[Defense, ...], OneOrMore] = Field((Undefended(),), min_length=1)
    shard: int | None = Field(None, ge=1, le=4096)
    """Images per step. By default 1 to 8 for a large model on CPUs, more for a smaller one, and hundreds on GPUs."""

    def expand(self, planner: Planner) -> Iterator[Cell]:
        check_entries(self.victims, self.defenses, self.attacks)
        rows = self.data.rows(planner, self.seed)
        for index in range(len(self.victims)):
            yield from per_defense(self.defenses, functools.partial(self._cells, planner, rows, index))

    def _cells(self, planner: Planner, rows: list[int], index: int, which: int, baseline: Baseline) -> Iterator[Cell]:
        """One victim's cells behind one defense, under each threat."""
        swept = [key for key in Threat.model_fields if len({getattr(threat, key) for threat in self.threat}) > 1]
        threats = sorted(dict.fromkeys(self.threat), key=lambda threat: threat.eps)
        victim, budgets = self.victims[index], _budgets(threats)
        with blame(f"victims[{index}]"):
            setting = self._set_up(planner, victim, self.defenses[which], rows)
        smaller: dict[Any, tuple[Ref, ...]] = {}
        for threat in threats:
            values = {key: "none" if (value := getattr(threat, key)) is None else value for key in swept}
            own = dataclasses.replace(setting, threat=setting.possible(threat))
            params = {"threat": own.threat.dump(), "seed": self.seed}
            group = CellGroup(planner, victim, setting.defense, baseline, params, values)
            self._fill(group, own, budgets[threat], smaller)
            yield from group.cells(WorstCase)

    def _set_up(self, planner: Planner, victim: Victim, defense: Defense, rows: list[int]) -> Setting:
        deployed = deploy(defense, victim, planner, self.data, self.seed)
        defense = defense.prepare(planner, self.data, deployed, self.seed)
        test = self.data.split(planner, "test", deployed.frame, deployed.classes, rows)
        check = add_check(planner, deployed, test, rows, victim.title)
        setting = Setting(planner, self.data, self.seed, deployed, check, defense, self.threat[0], test, rows)
        return dataclasses.replace(setting, check=calibrated(setting))

    def _fill(
        self, group: CellGroup, setting: Setting, budgets: list[int], smaller: dict[Any, tuple[Ref, ...]]
    ) -> None:
        """Add each attack's cell under one threat. `smaller` holds each attack's shards at the last radius."""
        planner, defense = setting.planner, setting.defense
        for index, listed in self._members(setting.threat):
            with blame(f"attacks[{index}]"):
                attack = defense.adapt(listed) if listed.adaptive else listed
                threat = _threat_for(attack, setting)
                own = dataclasses.replace(setting, threat=threat)
                preflight(own)
                title = group.title(listed.title)
                prepared = attack.prepare(own)
                alone = attack.paced or "budget" in attack.threat
                shards = self._shards(own, prepared, [threat.budget] if alone else budgets, title)
            if isinstance(attack, NoAttack):
                group.add(listed, "oblivious", _cost(own, shards, title), shards, None, threat=threat.dump())
                continue
            series = (listed.title, threat.replace(eps=0.5, norm="l2"), threat.norm)
            knowledge = _knowledge(attack, defense)
            rows = group.rows(
                listed,
                knowledge,
                shards=shards,
                white_box=attack.access == "gradients",
                budget=threat.budget,
                same_labels=defense.seems_to_keep_labels,
                smaller_eps=smaller.get(series, ()),
            )
            step = Summarise(
                shards=shards,
                attack=rows,
                check=setting.check,
                minimum_norm=attack.minimises,
                preparation=prepared.preparation,
            )
            smaller[series] = shards
            summary = illustrated(own, planner.add(step, f"summarise {title}"), shards)
            limits = {key: value for key in _LIMITS if (value := getattr(threat, key)) != getattr(setting.threat, key)}
            params = {"attack": attack.dump(), "threat": threat.dump(), "own_threat": limits}
            group.add(listed, knowledge, summary, shards, rows, **params)

    def _members(self, threat: Threat) -> list[tuple[int, Attack]]:
        """The attacks with every suite expanded, each with its entry's place in the file."""
        members = []
        for index, entry in enumerate(self.attacks):
            with blame(f"attacks[{index}]"):
                members += [(index, member) for member in Transfer.of(entry).members(threat)]
        check_labels("attacks", [member for _, member in members])
        return members

    def _shards(self, setting: Setting, attack: Attack, budgets: list[int], title: str) -> tuple[Ref, ...]:
        """One step serves all the `budgets`, which ascend."""
        victim, threat, planner = setting.victim, setting.threat, setting.planner
        sizes = (self.shard, self.shard) if self.shard else shard_sizes(setting, attack)
        *smaller, budget = budgets

        def shard(rows: Rows) -> tuple[Shard, Needs]:
            step = (functools.partial(Sweep, smaller=smaller) if smaller else Shard)(
                network=victim.network,
                check=setting.check,
                defense=Undefended() if attack.access == "label" and setting.defense.keeps_labels else setting.defense,
                attack=attack.for_rows(rows),
                threat=threat.replace(budget=budget),
                split=split_for(setting, attack, rows),
                rows=rows,
                seed=self.seed,
            )
            seconds = len(rows) * attack.usual_queries(budget) * setting.seconds
            resident = attack.resident or (attack.batched and bool(smaller))  # A sweep's memory is beside its search.
            large = is_large(setting)
            threads = setting.victim.threads if large else 1
            return step, Needs(seconds=seconds, large=large, resident=resident, batched=attack.batched, threads=threads)

        refs = add_shards(planner, shard_rows(setting.rows, *sizes), f"{title}, images", shard)
        if threat.budget < budget:
            return tuple(planner.add(Excerpt(sweep=ref, budget=threat.budget), title) for ref in refs)
        return refs


def _budgets(threats: Iterable[Threat]) -> dict[Threat, list[int]]:
    """For each threat, the budgets of all that differ from it in nothing else, in ascending order."""
    alike: dict[Threat, list[int]] = {}
    found = {}
    for threat in sorted(threats, key=lambda threat: threat.budget):
        found[threat] = alike.setdefault(threat.replace(budget=1), [])
        found[threat].append(threat.budget)
    return found


def _cost(setting: Setting, shards: tuple[Ref, ...], title: str) -> Ref:
    """The summary of the attack `none`."""
    step = Cost(
        shards=shards,
        network=setting.victim.network,
        check=setting.check,
        defense=setting.defense,
        split=setting.test,
        rows=tuple(setting.rows),
        seed=setting.seed,
    )
    needs = Needs(seconds=(len(setting.rows) + 2000) * setting.seconds, resident=True)
    return setting.planner.add(step, f"cost of {title}", needs)


def _threat_for(attack: Attack, setting: Setting) -> Threat:
    """The campaign's threat with the attack's own changes, if the attack can work under it."""
    threat = setting.possible(attack.own_threat(setting.threat))
    if objection := setting.objection(attack.access) or attack.objection(threat):
        raise QuintainError(objection)
    return threat


def _knowledge(attack: Attack, defense: Defense) -> Knowledge:
    if attack.transfers:
        return "transfer"
    return "adaptive" if attack.adapts_itself or defense.countered_by(attack) else "oblivious"
