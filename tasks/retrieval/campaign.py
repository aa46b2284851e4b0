"""The retrieval family's campaign file, and its expansion into cells and steps."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from quintain.core.campaign import Campaign, Cell, Knowledge, OneOrMore, Planner, Roles
from quintain.core.errors import QuintainError, SettingError, blame, suggest
from quintain.core.steps import Needs, Step
from quintain.tasks.images.defense import Defense, Undefended
from quintain.tasks.images.purifiers.purifier import Purifier
from quintain.tasks.querying.cells import Baseline, CellGroup, check_entries, per_defense, shard_rows
from quintain.tasks.retrieval.attack import Clean, HashAttack, Target
from quintain.tasks.retrieval.data import RetrievalData
from quintain.tasks.retrieval.database import Collection, encode
from quintain.tasks.retrieval.hasher import Hasher
from quintain.tasks.retrieval.ranking import Convention
from quintain.tasks.retrieval.routes import Route
from quintain.tasks.retrieval.score import Score
from quintain.tasks.retrieval.shards import Craft, Queries, add_purification, after
from quintain.tasks.retrieval.summary import WorstCase
from quintain.tasks.retrieval.threat import Threat

_CHEAP_SECONDS = 0.005


class Retrieval(Campaign, family="retrieval"):
    """Targeted attacks on hashing retrieval: data × hash models × attacks × purifiers."""

    headline = "map"
    roles = Roles(protocol=("data", "threat", "metric"))

    data: RetrievalData
    victims: Annotated[tuple[Hasher, ...], OneOrMore] = Field(min_length=1)
    threat: Threat = Threat()
    attacks: Annotated[tuple[HashAttack, ...], OneOrMore] = Field(min_length=1)
    defenses: Annotated[tuple[Defense, ...], OneOrMore] = Field((Undefended(),), min_length=1)
    metric: Convention = Convention()
    """Which definition of MAP."""
    shard: int | None = Field(None, ge=1, le=4096)
    """Queries per step that attacks or purifies. By default 8, up to 32 for a small model, or 64 on GPUs."""

    def expand(self, planner: Planner) -> Iterator[Cell]:
        check_entries(self.victims, self.defenses, self.attacks)
        for index, defense in enumerate(self.defenses):
            if not isinstance(defense, Purifier | Undefended):
                raise SettingError(
                    f"defenses[{index}]", f"{defense.title} defends classifiers. Use a purifier, such as retpur."
                )
        planner.note(f"MAP counts {self.metric.title}. See `metric`.")
        expansion = _Expansion(self, planner, self.data.rows(planner, self.seed))
        for index, victim in enumerate(self.victims):
            with blame(f"victims[{index}]"):
                target = expansion.target(victim)
            yield from per_defense(self.defenses, functools.partial(expansion.cells, victim, target))


@dataclass
class _Expansion:
    campaign: Retrieval
    planner: Planner
    rows: list[int]

    def __post_init__(self) -> None:
        self._targets: list[tuple[Hasher, Target]] = []

    def target(self, victim: Hasher) -> Target:
        """A hash model with its encoded database."""
        for known, target in self._targets:
            if known == victim:
                return target
        campaign, planner, data = self.campaign, self.planner, self.campaign.data
        encoder = victim.deploy(planner, data, campaign.seed)
        collection = Collection(
            queries=data.part_for(planner, "test", encoder.frame, ()),
            database=data.part_for(planner, "database", encoder.frame),
            classes=data.class_count(planner, encoder.frame),
            rule=campaign.threat.target,
            seed=campaign.seed,
        )
        collection.targets(planner, self.rows[:1])
        codes = encode(planner, encoder, collection.database, f"the database with {victim.title}")
        threat = campaign.threat
        target = Target(encoder=encoder, codes=codes, collection=collection, norm=threat.norm, eps=threat.eps)
        self._targets.append((victim, target))
        return target

    def cells(self, victim: Hasher, target: Target, which: int, baseline: Baseline) -> list[Cell]:
        """One defense's cells."""
        campaign = self.campaign
        with blame(f"defenses[{which}]"):
            defense = campaign.defenses[which].prepare(self.planner, campaign.data, target.encoder, campaign.seed)
        params = {"threat": campaign.threat.dump(), "metric": campaign.metric.dump(), "seed": campaign.seed}
        purifier = defense if isinstance(defense, Purifier) else None
        group = CellGroup(self.planner, victim, purifier.replace(model=None) if purifier else defense, baseline, params)
        for index, attack in enumerate(campaign.attacks):
            with blame(f"attacks[{index}]"):
                self._add(group, victim, target, attack, purifier)
        return group.cells(WorstCase)

    def _add(
        self, group: CellGroup, victim: Hasher, target: Target, attack: HashAttack, purifier: Purifier | None
    ) -> None:
        campaign, planner, title = self.campaign, self.planner, group.title(attack.title)
        source = self._source(attack) or victim
        known = self.target(source).replace(purifier=purifier if attack.adaptive else None)
        if known.encoder.frame.shape != target.encoder.frame.shape:
            raise QuintainError(f"{source.title} and {victim.title} take images of different sizes. Set `data.size`.")
        # A gradient through a purifier takes too much memory for more than a few images.
        most = 8 if known.purifier else 64 if planner.gpu else 32 if known.encoder.seconds < _CHEAP_SECONDS else 8
        cuts = shard_rows(self.rows, campaign.shard or (most if planner.gpu else 8), campaign.shard or most)
        clean = [Queries(split=target.collection.queries.only(planner, rows), rows=rows) for rows in cuts]
        share = 0 if isinstance(attack, Clean) else campaign.threat.share
        crafted = self._craft(attack, known, clean, f"{attack.title} on {source.title}") if share else []
        transferred = known.encoder != target.encoder
        knowledge: Knowledge = "transfer" if transferred else "adaptive" if known.purifier else "oblivious"
        rows = group.rows(attack, knowledge)
        step = Score(
            attack=rows,
            encoder=target.encoder,
            codes=target.codes,
            collection=target.collection,
            metric=campaign.metric,
            threat=campaign.threat,
            attacked=self._purify(purifier, crafted, title),
            spared=self._purify(purifier, clean if share < 1 else [], f"clean images + {group.defense.title}"),
            bound=attack.bound,
            gradients=attack.gradients(known),
        )
        passes = sum(map(len, (step.attacked or step.spared)[0].purified))
        seconds = 0.2 + len(self.rows) * (0.002 + (2 + passes) * target.encoder.seconds)
        ref = planner.add(step, f"score {title}", Needs(seconds=seconds))
        samples = (ref, *(shard.step for shard in crafted if shard.step))  # Those hold the `examples`.
        params = {"source": transferred and source.dump(), "own_threat": None if attack.bound else {"eps": None}}
        group.add(
            attack, knowledge, ref, samples, None if isinstance(attack, Clean) else rows.replace(shards=[ref]), **params
        )

    def _source(self, attack: HashAttack) -> Hasher | None:
        if not isinstance(attack.source, str):
            return attack.source
        victims = {victim.title: victim for victim in self.campaign.victims}
        if attack.source not in victims:
            raise QuintainError(
                f"its `source` '{attack.source}' is not among the victims. {suggest(attack.source, victims)}"
            )
        return victims[attack.source]

    def _craft(self, attack: HashAttack, known: Target, shards: list[Queries], title: str) -> list[Queries]:
        prepared = attack.replace(source=None).prepare(self.planner, self.campaign.data, known)
        purifier = known.purifier
        each = known.encoder.seconds + (purifier.seconds(known.encoder.frame) / purifier.votes if purifier else 0)

        def craft(queries: Queries) -> tuple[Step, Needs]:
            needs = Needs(seconds=0.1 + 3 * len(queries.rows) * attack.gradients(known) * each, resident=True)
            return Craft(attack=prepared, target=known, queries=queries), needs

        return after(self.planner, shards, title, craft)

    def _purify(self, purifier: Purifier | None, shards: list[Queries], title: str) -> tuple[Route, ...]:
        """Each pass through the purifier is a step, which any number of draws and votes shares."""
        if not purifier:
            return tuple(Route(sent=sent) for sent in shards)
        draws = self.campaign.threat.draws if purifier.randomises_labels else 1
        passes = [
            add_purification(self.planner, purifier, shards, title, self.campaign.seed, draw)
            for draw in range(draws * purifier.votes)
        ]
        return tuple(
            Route(sent=sent, purified=tuple(itertools.batched(purified, purifier.votes)))
            for sent, *purified in zip(shards, *passes, strict=True)
        )
