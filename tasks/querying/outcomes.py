"""From the four outcomes of each sample to accuracy, success and the worst case over attacks."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from quintain.core import metrics
from quintain.core.errors import QuintainError
from quintain.core.steps import Array, Context, Ref
from quintain.core.summary import Curve, Metric
from quintain.core.worst_case import worst_scores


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
    rejected: Array
    """1 if the clean sample is turned away, 0 if not, NaN if the model cannot do that or gave no answer."""

    @classmethod
    def of(cls, table: pa.Table) -> Self:
        outcome = table["outcome"].to_numpy()
        clean = table["clean_correct"].cast(pa.float64()).to_numpy()
        robust = (clean == 1) & ~np.isin(outcome, ["success", "error"]) & cls._kept(table)
        rejected = np.full(len(table), np.nan)
        if "clean_rejected" in table.column_names:
            rejected = table["clean_rejected"].cast(pa.float64()).to_numpy()
        return cls(table["sample"].to_numpy(), outcome, table["queries"].to_numpy(), clean, robust, rejected)

    @staticmethod
    def _kept(table: pa.Table) -> Array:
        """Whether each sample is still answered correctly if its attack failed."""
        return np.ones(len(table), bool)

    @classmethod
    def worst(cls, cells: Sequence[Self]) -> Self:
        """A sample counts as broken if any attack broke it, at the fewest queries that any of them took."""
        samples = np.unique(np.concatenate([cell.sample for cell in cells]))

        def column(read: Callable[[Self], tuple[Array, Array]], higher_is_better: bool = True) -> Array:
            """`read` gives an attack's values and which of them count. Where none does, the result is NaN."""
            scores = (
                dict(zip(cell.sample[counted].tolist(), values[counted].tolist(), strict=True))
                for cell in cells
                for values, counted in [read(cell)]
            )
            found = worst_scores(scores, higher_is_better)
            return np.array([found.get(sample, np.nan) for sample in samples.tolist()], float)

        robust = column(lambda cell: (cell.robust, cell.outcome != "error"))
        broken = column(lambda cell: (cell.outcome == "success", cell.judged), higher_is_better=False)
        outcome = np.select([broken == 1, broken == 0, robust >= 0], ["success", "failure", "skipped"], "error")
        queries = column(lambda cell: (cell.queries, cell.outcome == "success"))
        clean = column(lambda cell: (cell.clean, cell.clean >= 0))
        rejected = column(lambda cell: (cell.rejected, cell.rejected >= 0), higher_is_better=False)
        return cls(samples, outcome, queries, clean, robust == 1, rejected)

    @property
    def judged(self) -> Array:
        return np.isin(self.outcome, ["success", "failure"])

    def count(self, *outcomes: str) -> int:
        return int(np.isin(self.outcome, outcomes).sum())

    @property
    def clean_accuracy(self) -> Metric:
        return metrics.rate("clean_accuracy", int(np.nansum(self.clean)), int(np.isfinite(self.clean).sum()), "higher")

    @property
    def clean_rejection(self) -> list[Metric]:
        """The rate, for a model that can reject."""
        n = int(np.isfinite(self.rejected).sum())
        return [metrics.rate("clean_rejection_rate", int(np.nansum(self.rejected)), n, "lower")] if n else []

    @property
    def success(self) -> Metric:
        return metrics.rate("success_rate", self.count("success"), self.count("success", "failure"), "lower")

    @property
    def scores(self) -> pa.Table:
        columns = {
            "clean_accuracy": pa.array(self.clean, from_pandas=True),
            "robust_accuracy": pa.array(self.robust.astype(float), mask=self.outcome == "error"),
            "success_rate": pa.array((self.outcome == "success").astype(float), mask=~self.judged),
        }
        if self.clean_rejection:
            columns["clean_rejection_rate"] = pa.array(self.rejected, from_pandas=True)
        return pa.table({"sample": self.sample, **columns})

    def report(self, budget: int) -> tuple[list[Metric], Curve]:
        spent = np.sort(self.queries[self.outcome == "success"])
        found = [
            self.clean_accuracy,
            metrics.rate("robust_accuracy", int(self.robust.sum()), len(self.outcome) - self.count("error"), "higher"),
            *self.clean_rejection,
            self.success,
            metrics.median("median_queries", spent.tolist(), (0, budget), "higher"),
        ]
        if self.count("error"):
            found.append(metrics.rate("error_rate", self.count("error"), len(self.outcome), "lower"))
        x = np.unique(np.geomspace(1, budget, 60).round())
        y = np.searchsorted(spent, x, side="right") / max(1, self.success.n)
        return found, Curve(name="success_by_queries", x_label="queries", x=x.tolist(), y=y.tolist())


def read_samples(context: Context, shards: tuple[Ref, ...]) -> pa.Table:
    return pa.concat_tables(context.table(shard, "samples") for shard in shards)


def error_doubt(table: pa.Table, finished: int) -> list[str]:
    """What to say of the samples that ended in error. A cell with those, and none that `finished`, has failed."""
    errors = Counter(table["error"].drop_null().to_pylist())
    if not errors:
        return []
    commonest = errors.most_common(1)[0][0]
    if not finished:
        raise QuintainError(f"Every attacked sample ended in error, most often because {commonest}.")
    return [f"{errors.total()} samples ended in error and count for nothing; mostly {commonest}."]


def exactly(name: str, value: float) -> Metric:
    """A count, which has no error."""
    return Metric(metric=name, value=value, low=value, high=value, n=1)
