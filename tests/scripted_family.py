"""A plug-in family whose attacks play back a letter for each sample, through the code that real families share."""

import functools

import pyarrow as pa
from pydantic import Field

from quintain.core.campaign import Campaign
from quintain.core.errors import QuintainError
from quintain.core.spec import Entry
from quintain.core.steps import Needs, Ref, Step
from quintain.core.summary import Summary
from quintain.tasks.querying.cells import CellGroup, add_shards, per_defense, shard_rows
from quintain.tasks.querying.outcomes import Outcomes, error_doubt, read_samples
from quintain.tasks.querying.review import AttackRows, review
from quintain.tasks.querying.worst_case import WorstCaseOf

OUTCOMES = {"s": "success", "f": "failure", "e": "error", "-": "skipped", **dict.fromkeys("zid", "failure")}
"""`z` is a zero gradient, `i` nothing to try and `d` the attack's own doubt. `x` crashes the sample's whole shard."""


class Script(Entry, name="script"):
    kind = "scripted"
    letters: str = ""
    eps: float | None = None
    white_box: bool = False
    adaptive: bool = False
    undefended: str = ""
    """Its letters without the defense, if they differ."""


class Undefended(Script, name="none"):
    pass


class Play(Step, name="scripted.play"):
    rows: tuple[int, ...]
    letters: str

    def run(self, context):
        if "x" in self.letters:
            raise QuintainError("the shard crashed")
        columns = {
            "sample": self.rows,
            "outcome": [OUTCOMES[letter] for letter in self.letters],
            "queries": [int(letter != "i") for letter in self.letters],
            "distance": pa.nulls(len(self.rows), pa.float64()),
            "zero_gradient": [letter == "z" for letter in self.letters],
            "doubt": pa.array(
                ["no counter got through" if each == "d" else None for each in self.letters], pa.string()
            ),
            "clean_correct": [letter != "-" for letter in self.letters],
            "error": pa.array(["it crashed" if letter == "e" else None for letter in self.letters], pa.string()),
        }
        return {"samples": pa.table(columns)}


class Summarise(Step, name="scripted.summarise"):
    shards: tuple[Ref, ...]
    attack: AttackRows

    def run(self, context):
        table = read_samples(context, self.shards)
        outcomes, found = Outcomes.of(table), review(context, [(self.attack, table)])
        found.doubts += error_doubt(table, outcomes.success.n)
        return Summary(metrics=outcomes.report(1)[0], **vars(found)).output(outcomes.scores)


class WorstCase(WorstCaseOf, name="scripted.worst-case"):
    pass


class Scripted(Campaign, family="scripted"):
    attacks: tuple[Script, ...]
    defenses: tuple[Script, ...] = (Undefended(),)
    data: dict[str, str] = Field(default_factory=dict)

    def expand(self, planner):
        return per_defense(self.defenses, functools.partial(self._cells, planner))

    def _cells(self, planner, which, baseline):
        defense = self.defenses[which]
        group = CellGroup(planner, Script(label="model"), defense, baseline, {"threat": {"eps": 0.1}})
        for attack in self.attacks:
            letters = (defense.name == "none" and attack.undefended) or attack.letters

            def shard(rows, letters=letters):
                return Play(rows=rows, letters="".join(letters[row] for row in rows)), Needs()

            shards = add_shards(planner, shard_rows(range(len(letters)), 4, 32), "samples", shard)
            knowledge = "adaptive" if attack.adaptive else "oblivious"
            rows = group.rows(attack, knowledge, shards=shards, white_box=attack.white_box)
            summary = planner.add(Summarise(shards=shards, attack=rows), "summarise")
            group.add(attack, knowledge, summary, shards, rows, own_threat=attack.eps and {"eps": attack.eps})
        return group.cells(WorstCase)
