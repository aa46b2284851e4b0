"""The text family's campaign file, and its expansion into cells and steps."""

import functools
from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from quintain.core.campaign import Campaign, Cell, Knowledge, OneOrMore, Planner, Roles
from quintain.core.errors import blame
from quintain.core.steps import Model
from quintain.tasks.querying.cells import Baseline, CellGroup, check_entries, per_defense
from quintain.tasks.text.attack import Attack
from quintain.tasks.text.chinese.lexicon import LexiconFiles
from quintain.tasks.text.data.corpus import TextData
from quintain.tasks.text.defense import Defense, Undefended
from quintain.tasks.text.models.language import CausalModel, TrigramModel
from quintain.tasks.text.models.pretrained import BERT, Pretrained
from quintain.tasks.text.scheduling import attack_shards
from quintain.tasks.text.setting import Setting
from quintain.tasks.text.summary import Summarise, WorstCase
from quintain.tasks.text.tasks import TaskName
from quintain.tasks.text.threat import Threat
from quintain.tasks.text.victims.victim import PlanContext, Victim


class Text(Campaign, family="text"):
    """Attacks on Chinese text models: data × victims × attacks × defenses."""

    roles = Roles(protocol=("task", "data", "threat"), threat=("edit rate {edit_rate}", "· {budget} queries"))

    task: TaskName = "sentiment"
    data: TextData
    victims: Annotated[tuple[Victim, ...], OneOrMore] = Field(min_length=1)
    threat: Threat = Threat()
    attacks: Annotated[tuple[Attack, ...], OneOrMore] = Field(min_length=1)
    defenses: Annotated[tuple[Defense, ...], OneOrMore] = Field((Undefended(),), min_length=1)
    lexicon: LexiconFiles = LexiconFiles()
    embeddings: Pretrained | None = Pretrained(model=BERT)
    """Whose character embeddings the models trained here start from. With `null` they are random."""
    language_model: Pretrained | None = None
    """A causal language model, for perplexity. By default character trigrams of the training texts."""
    shard: int | None = Field(None, ge=1, le=4096)
    """Texts per step. By default 5 for a large model on CPUs, otherwise 50."""

    def expand(self, planner: Planner) -> Iterator[Cell]:
        check_entries(self.victims, self.defenses, self.attacks)
        planning = PlanContext(planner, self.data.corpus(self.task, self.seed), self.embeddings)
        with blame("data"):
            for reason, count in planning.contents.skipped.items():
                planner.note(f"Skipped {count:,} of the data's records because {reason}.")
            self.data.attacked(planning.contents)
        with blame("threat.encoder"):
            threat = self.threat.replace(encoder=self.threat.encoder and self.threat.encoder.pinned())
        language, lexicon = self._language(planning), self.lexicon.schedule(planner, planning.corpus)
        for index, victim in enumerate(self.victims):
            setting = Setting(planning, self.lexicon, lexicon, threat, victim, self.shard)
            with blame(f"victims[{index}]"):
                _ = setting.plain
            yield from per_defense(self.defenses, functools.partial(self._cells, setting, language))

    def _language(self, planning: PlanContext) -> Model | None:
        if self.language_model:
            with blame("language_model"):
                return CausalModel(model=self.language_model.pinned())
        if planning.contents.parts["train"]:
            return TrigramModel(corpus=planning.corpus)
        planning.planner.note("Perplexity is not measured: it needs training texts, or a `language_model`.")
        return None

    def _cells(self, setting: Setting, language: Model | None, which: int, baseline: Baseline) -> list[Cell]:
        """One defense's cells, led by the worst case over the attacks."""
        planner, contents = setting.planning.planner, setting.planning.contents
        defense, budget = self.defenses[which], self.threat.budget
        with blame(f"defenses[{which}]"):
            target, standing = defense.deploy(setting)
        params = {"threat": self.threat.dump(), "task": self.task, "seed": self.seed}
        group = CellGroup(planner, setting.victim, defense, baseline, params)
        for index, attack in enumerate(self.attacks):
            title = group.title(attack.title)
            with blame(f"attacks[{index}]"):
                prepared, shards = attack_shards(
                    setting, attack, target, standing, *self.data.attacked(contents), title
                )
            knowledge, white_box = _knowledge(prepared, defense), prepared.gradients and not attack.surrogate
            rows = group.rows(attack, knowledge, shards=shards, white_box=white_box, budget=budget)
            step = Summarise(
                shards=shards,
                attack=rows,
                classes=contents.classes,
                language=language,
                preparation=prepared.preparation,
            )
            group.add(attack, knowledge, planner.add(step, f"summarise {title}"), shards, rows)
        return group.cells(WorstCase)


def _knowledge(attack: Attack, defense: Defense) -> Knowledge:
    if attack.surrogate:
        return "transfer"
    return "adaptive" if attack.gradients and defense.in_gradient else "oblivious"
