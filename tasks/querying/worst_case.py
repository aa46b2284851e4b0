"""The step behind the cell that leads a report."""

from typing import ClassVar

import pyarrow as pa

from quintain.core.doubts import unfinished
from quintain.core.errors import QuintainError
from quintain.core.steps import Context, Output, Step
from quintain.core.summary import Summary
from quintain.tasks.querying.outcomes import Outcomes
from quintain.tasks.querying.review import AttackRows, Review, review, rows_of


class WorstCaseOf(Step):
    """A family registers a subclass. A shard that fails leaves the others to count."""

    reading: ClassVar[type[Outcomes]] = Outcomes

    attacks: tuple[AttackRows, ...]

    def run(self, context: Context) -> Output:
        finished = [(attack, table) for attack in self.attacks if (table := rows_of(context, attack.shards))]
        if not finished:
            raise QuintainError("No attack finished.")
        found = review(context, finished)
        whole = sum(all(map(context.has, each.shards)) and not table["error"].drop_null() for each, table in finished)
        if whole < len(self.attacks):
            found.doubts.insert(0, unfinished(len(self.attacks) - whole, len(self.attacks)))
        return self.summarise([table for _, table in finished], found)

    def summarise(self, tables: list[pa.Table], found: Review) -> Output:
        worst = Outcomes.worst([self.reading.of(table) for table in tables])
        if worst.count("error") and not worst.count("success", "failure"):
            raise QuintainError("No attack finished on any sample.")
        metrics, curve = worst.report(max(attack.budget for attack in self.attacks))
        return Summary(metrics=tuple(metrics), curves=(curve,), **vars(found)).output(worst.scores)
