"""A plug-in family whose attacks play back a letter for each sample, through the code that real families share."""

import pyarrow as pa

from quintain.core.campaign import Campaign
from quintain.core.errors import QuintainError
from quintain.core.spec import Entry
from quintain.core.steps import Needs, Ref, Step
from quintain.core.summary import Summary
from quintain.tasks.querying.cells import CellGroup, add_shards, shard_rows
from quintain.tasks.querying.outcomes import Outcomes, error_warning, read_samples
from quintain.tasks.querying.worst_case import AttackRows, WorstCaseOf

OUTCOMES = {"s": "success", "f": "failure", "e": "error", "-": "skipped"}
"""`x` crashes the sample's whole shard."""


class Script(Entry, name="script"):
    kind = "scripted"
    letters: str = ""
    eps: float | None = None


class Play(Step, name="scripted.play"):
    rows: tuple[int, ...]
    letters: str

    def run(self, context):
        if "x" in self.letters:
            raise QuintainError("the shard crashed")
        columns = {
            "sample": self.rows,
            "outcome": [OUTCOMES[letter] for letter in self.letters],
            "queries": [1] * len(self.rows),
            "clean_correct": [letter != "-" for letter in self.letters],
            "error": pa.array(["it crashed" if letter == "e" else None for letter in self.letters], pa.string()),
        }
        return {"samples": pa.table(columns)}


class Summarise(Step, name="scripted.summarise"):
    shards: tuple[Ref, ...]

    def run(self, context):
        table = read_samples(context, self.shards)
        outcomes = Outcomes.of(table)
        warnings = error_warning(table, outcomes.success.n)
        return Summary(metrics=outcomes.report(1)[0], warnings=warnings).output(outcomes.scores)


class WorstCase(WorstCaseOf, name="scripted.worst-case"):
    pass


class Scripted(Campaign, family="scripted"):
    attacks: tuple[Script, ...]

    def expand(self, planner):
        group = CellGroup(planner, Script(label="model"), Script(label="none"), {"threat": {"eps": 0.1}})
        for attack in self.attacks:

            def shard(rows, attack=attack):
                return Play(rows=rows, letters="".join(attack.letters[row] for row in rows)), Needs()

            shards = add_shards(planner, shard_rows(range(len(attack.letters)), 4, 4), "samples", shard)
            summary, own = planner.add(Summarise(shards=shards), "summarise"), attack.eps and {"eps": attack.eps}
            group.add(attack, "oblivious", summary, shards, AttackRows.of(shards), own_threat=own)
        return group.cells(WorstCase)
