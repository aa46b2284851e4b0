"""From the four outcomes of each sample to accuracy, success and the worst case over attacks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa

from quintain.core import metrics
from quintain.core.errors import QuintainError
from quintain.core.steps import Array, Context, Output, Ref, Step
from quintain.core.summary import Curve, Metric, Summary


@dataclass
class Outcomes:
    """The columns that metrics are computed from."""

    sample: Array
    outcome: Array
    queries: Array
    clean: Array
    """1 if the clean sample is answered correctly, 0 if not, NaN if the model gave no answer."""
    robust: Array
    """Whether it is still answered correctly."""

    @classmethod
    def of(cls, table: pa.Table) -> Self:
        outcome = table["outcome"].to_numpy()
        clean = table["clean_correct"].cast(pa.float64()).to_numpy()
        robust = (clean == 1) & ~np.isin(outcome, ["success", "error"]) & cls._kept(table)
        return cls(table["sample"].to_numpy(), outcome, table["queries"].to_numpy(), clean, robust)

    @staticmethod
    def _kept(table: pa.Table) -> Array:
        """Whether each sample is still answered correctly if its attack failed."""
        return np.ones(len(table), bool)

    @classmethod
    def worst(cls, cells: Sequence[Self]) -> Self:
        """A sample counts as broken if any attack broke it, at the fewest queries that any of them took."""
        outcome = np.stack([cell.outcome for cell in cells])  # (attacks, samples)
        broken = outcome == "success"
        # An attack that ended in error might have succeeded, so the others' failures prove nothing.
        unbroken = np.where((outcome == "error").any(axis=0), "error", outcome[0])
        merged = np.where(broken.any(axis=0), "success", unbroken)
        queries = np.where(broken, [cell.queries for cell in cells], np.inf).min(axis=0)
        robust = np.all([cell.robust for cell in cells], axis=0)
        return cls(cells[0].sample, merged, queries, cells[0].clean, robust)

    def count(self, *outcomes: str) -> int:
        return int(np.isin(self.outcome, outcomes).sum())

    @property
    def clean_accuracy(self) -> Metric:
        return metrics.rate("clean_accuracy", int(np.nansum(self.clean)), int(np.isfinite(self.clean).sum()))

    @property
    def success(self) -> Metric:
        return metrics.rate("success_rate", self.count("success"), self.count("success", "failure"))

    @property
    def scores(self) -> pa.Table:
        judged = np.isin(self.outcome, ["success", "failure"])
        columns = {
            "clean_accuracy": pa.array(self.clean, from_pandas=True),
            "robust_accuracy": pa.array(self.robust.astype(float), mask=self.outcome == "error"),
            "success_rate": pa.array((self.outcome == "success").astype(float), mask=~judged),
        }
        return pa.table({"sample": self.sample, **columns})

    def report(self, budget: int) -> tuple[list[Metric], Curve]:
        spent = np.sort(self.queries[self.outcome == "success"])
        found = [
            self.clean_accuracy,
            metrics.rate("robust_accuracy", int(self.robust.sum()), len(self.outcome) - self.count("error")),
            self.success,
            metrics.median("median_queries", spent.tolist(), (0, budget)),
        ]
        if self.count("error"):
            found.append(metrics.rate("error_rate", self.count("error"), len(self.outcome)))
        x = np.unique(np.geomspace(1, budget, 60).round())
        y = np.searchsorted(spent, x, side="right") / max(1, self.success.n)
        return found, Curve(name="success_by_queries", x_label="queries", x=x.tolist(), y=y.tolist())


def read_samples(context: Context, shards: tuple[Ref, ...]) -> pa.Table:
    return pa.concat_tables(context.table(shard, "samples") for shard in shards)


def error_warning(table: pa.Table, outcomes: Outcomes) -> list[str]:
    """What to say of the samples that ended in error. A cell of nothing else has failed."""
    errors = Counter(table["error"].drop_null().to_pylist())
    if not errors:
        return []
    commonest = errors.most_common(1)[0][0]
    if not outcomes.count("success", "failure"):
        raise QuintainError(f"Every attacked sample ended in error, most often because {commonest}.")
    return [f"{errors.total()} samples ended in error and count for nothing; mostly {commonest}."]


def clearly_above(first: Metric, second: Metric) -> bool:
    return first.low is not None and second.value is not None and first.low > second.value


def exactly(name: str, value: float) -> Metric:
    """A count, which has no error."""
    return Metric(metric=name, value=value, low=value, high=value, n=1)


class WorstCaseOf(Step):
    """The cell that leads a report. A family registers a subclass."""

    reading: ClassVar[type[Outcomes]] = Outcomes

    black_box: tuple[tuple[Ref, ...], ...]
    white_box: tuple[tuple[Ref, ...], ...]
    budget: int

    def run(self, context: Context) -> Output:
        black, white = (
            [self.reading.of(read_samples(context, cell)) for cell in cells]
            for cells in (self.black_box, self.white_box)
        )
        worst = Outcomes.worst(black + white)
        if worst.count("error") and not worst.count("success", "failure"):
            raise QuintainError("No sample was judged under every attack.")
        found, curve = worst.report(self.budget)
        warnings = []
        if black and white and clearly_above(Outcomes.worst(black).success, Outcomes.worst(white).success):
            warnings.append("Black-box attacks beat the white-box ones, so the gradients are probably masked.")
        return Summary(metrics=tuple(found), curves=(curve,), warnings=tuple(warnings)).output(worst.scores)
