"""What an attack or a defense may ask for while a campaign is planned."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from quintain.core.errors import QuintainError
from quintain.core.steps import Needs, Ref
from quintain.tasks.text.attack import Attack
from quintain.tasks.text.chinese.lexicon import LexiconFiles
from quintain.tasks.text.data.corpus import PartName
from quintain.tasks.text.defense import Defense, Undefended
from quintain.tasks.text.models.language import SentenceModel
from quintain.tasks.text.shard import Shard
from quintain.tasks.text.threat import Threat
from quintain.tasks.text.victims.victim import Deployed, PlanContext, Victim

PAIRS = 900
_LONGEST_PAIR = 160
_LARGE_SECONDS = 5e-5


@dataclass(frozen=True)
class Setting:
    planning: PlanContext
    files: LexiconFiles
    lexicon: Ref
    threat: Threat
    victim: Victim
    shard: int | None = None

    @functools.cached_property
    def plain(self) -> Deployed:
        """The victim without any defense."""
        return self.victim.deploy(self.planning)

    @property
    def gradients(self) -> bool:
        """Whether an attack can have the victim's gradients."""
        return self.victim.differentiable and self.threat.access == "gradients"

    def of_own(self, victim: Victim) -> "Setting":
        """The setting in which the attacker works on a model of its own."""
        return dataclasses.replace(self, victim=victim, threat=self.threat.replace(access="gradients"))

    def pairs(self, attacks: Sequence[Attack], count: int) -> tuple[Ref, ...]:
        """Shards that attack `count` training texts, each with one of the attacks, on the undefended victim."""
        attacks = attacks or [Attack.parse(name) for name in ("whd", "pgas", *["greedy-gradient"] * self.gradients)]
        documents = self.planning.contents.parts["train"].values()
        if not documents:
            raise QuintainError("It learns from attacks on training texts, and `data` has none.")
        # Long texts cost the most to attack, and teach a model of 64-character windows no more.
        rows = [each.row for each in sorted(documents, key=lambda each: len(each.text) > _LONGEST_PAIR)][:count]
        plain = dataclasses.replace(self, threat=self.threat.replace(encoder=None), shard=None)
        return tuple(
            ref
            for index, attack in enumerate(attacks)
            for ref in plain.shards(
                attack,
                self.plain,
                Undefended(),
                "train",
                rows[index :: len(attacks)],
                f"training pairs by {attack.title} on {self.victim.title}",
            )[1]
        )

    def shards(
        self, attack: Attack, target: Deployed, defense: Defense, part: PartName, rows: Sequence[int], title: str
    ) -> tuple[Attack, tuple[Ref, ...]]:
        """The attack as prepared, and the steps that run it. More rows move no boundary between them."""
        own = self.of_own(attack.surrogate) if attack.surrogate else self
        if attack.gradients and not own.gradients:
            cause = f"{own.victim.title} gives none" if own.threat.access == "gradients" else "the threat denies them"
            raise QuintainError(f"{attack.name} needs gradients, but {cause}. Give it a `surrogate`, such as char-cnn.")
        prepared, threat = attack.prepare(own), self.threat
        queried = own.plain if attack.surrogate else target
        large = queried.seconds > _LARGE_SECONDS
        size, documents, refs = self.shard or (5 if large else 50), self.planning.contents.parts[part], []
        for start in range(0, len(rows), size):
            step = Shard(
                network=target.network,
                surrogate=queried.network if attack.surrogate else None,
                encoder=threat.encoder and SentenceModel(model=threat.encoder),
                defense=defense,
                attack=prepared,
                threat=threat,
                lexicon=self.lexicon,
                corpus=self.planning.corpus,
                part=part,
                rows=tuple(rows[start : start + size]),
            )
            seconds = sum(len(documents[row].text) for row in step.rows) * queried.seconds * threat.budget / 2
            needs = Needs(seconds=seconds, large=large, resident=attack.gradients or attack.loads_model)
            refs.append(self.planning.planner.add(step, f"{title}, texts {start + 1}-{start + len(step.rows)}", needs))
        return prepared, tuple(refs)
