"""The step behind the cell that leads a report."""

from collections.abc import Sequence
from typing import ClassVar, Self

import pyarrow as pa

from quintain.core.errors import QuintainError
from quintain.core.spec import Spec
from quintain.core.steps import Context, OptionalRef, Output, Ref, Step
from quintain.core.summary import Summary
from quintain.tasks.querying.outcomes import Outcomes, clearly_above, read_samples


class AttackRows(Spec):
    """Where one attack's per-sample rows are. A shard that fails leaves the others to count."""

    shards: tuple[OptionalRef, ...]
    white_box: bool = False
    budget: int = 1

    @classmethod
    def of(cls, shards: Sequence[Ref], white_box: bool = False, budget: int = 1) -> Self:
        return cls(shards=tuple(OptionalRef(key=shard.key) for shard in shards), white_box=white_box, budget=budget)


class WorstCaseOf(Step):
    """A family registers a subclass."""

    reading: ClassVar[type[Outcomes]] = Outcomes

    attacks: tuple[AttackRows, ...]

    def run(self, context: Context) -> Output:
        finished, doubts = [], []
        whole = 0
        for attack in self.attacks:
            if shards := tuple(filter(context.has, attack.shards)):
                finished.append((attack, table := read_samples(context, shards)))
                whole += shards == attack.shards and not table["error"].drop_null()
        if whole < len(self.attacks):
            doubts.append(
                f"{len(self.attacks) - whole} of the {len(self.attacks)} attacks did not finish on every sample, "
                "so the worst case may be worse."
            )
        if not finished:
            raise QuintainError("No attack finished.")
        return self.summarise(finished, doubts)

    def summarise(self, finished: list[tuple[AttackRows, pa.Table]], doubts: list[str]) -> Output:
        black, white = (
            [self.reading.of(table) for attack, table in finished if attack.white_box == side] for side in (False, True)
        )
        worst = Outcomes.worst(black + white)
        if worst.count("error") and not worst.count("success", "failure"):
            raise QuintainError("No attack finished on any sample.")
        found, curve = worst.report(max(attack.budget for attack in self.attacks))
        if black and white and clearly_above(Outcomes.worst(black).success, Outcomes.worst(white).success):
            doubts.append("Black-box attacks beat the white-box ones, so the gradients are probably masked.")
        return Summary(metrics=tuple(found), curves=(curve,), warnings=tuple(doubts)).output(worst.scores)
