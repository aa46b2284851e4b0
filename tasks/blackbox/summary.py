"""From per-sample rows to metrics, curves and warnings."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from quintain.core import metrics
from quintain.core.errors import QuintainError
from quintain.core.steps import Array, Context, Output, Ref, Step
from quintain.core.summary import Curve, Metric, Summary
from quintain.tasks.blackbox.checks import Findings


@dataclass
class Outcomes:
    """The columns that metrics are computed from."""

    sample: Array
    outcome: Array
    queries: Array
    clean: Array
    """1 if the clean image is classified correctly, 0 if not, NaN if the model gave no answer."""
    robust: Array
    """Whether the image is still classified correctly. A missed target may still be a wrong label."""

    @staticmethod
    def of(table: pa.Table) -> "Outcomes":
        outcome = table["outcome"].to_numpy()
        clean = table["clean_correct"].cast(pa.float64()).to_numpy()
        kept = table["prediction"].to_numpy() == table["label"].to_numpy()
        untargeted = table["target"].is_null().to_numpy()
        robust = (clean == 1) & ~np.isin(outcome, ["success", "error"]) & (kept | untargeted)
        return Outcomes(table["sample"].to_numpy(), outcome, table["queries"].to_numpy(), clean, robust)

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


def chance_warning(clean: Metric, findings: Findings) -> list[str]:
    if clean.n < 20 or clean.low is None or clean.low > 1 / findings.classes:
        return []
    return [
        "Clean accuracy is no better than chance. Check that the model takes pixels in [0, 1], "
        "normalises them itself, and numbers its classes as the data does."
    ]


def _clearly_above(first: Metric, second: Metric) -> bool:
    return first.low is not None and second.value is not None and first.low > second.value


class Summarise(Step, name="blackbox.summarise"):
    shards: tuple[Ref, ...]
    check: Ref
    budget: int
    scale_free: bool = False
    smaller_eps: tuple[Ref, ...] = ()
    """The same cell at the next smaller radius, where the campaign sweeps it."""
    preparation: Ref | None = None
    """The step in which the attack queried the victim beforehand."""

    def run(self, context: Context) -> Output:
        table = read_samples(context, self.shards)
        outcomes = Outcomes.of(table)
        findings = Findings.read(context, self.check)
        warnings = list(findings.mended)
        if errors := Counter(table["error"].drop_null().to_pylist()):
            commonest = errors.most_common(1)[0][0]
            if not outcomes.count("success", "failure"):
                raise QuintainError(f"Every attacked sample ended in error, most often because {commonest}.")
            warnings.append(f"{errors.total()} samples ended in error and count for nothing; mostly {commonest}.")

        found, curve = outcomes.report(self.budget)
        judged = table.filter(pa.array(np.isin(outcomes.outcome, ["success", "failure"])))
        if len(judged) > judged["control"].null_count:
            for name, column in (("ever_seen_rate", "ever_seen"), ("control_rate", "control")):
                found.append(metrics.rate(name, judged[column].to_pylist().count(True), len(judged)))

        if self.preparation:
            spent = int(context.data(self.preparation, "queries"))
            found.append(Metric(metric="training_queries", value=spent, low=spent, high=spent, n=1))

        warnings += chance_warning(outcomes.clean_accuracy, findings)
        if aimless := int((table["target"].to_numpy() == table["label"].to_numpy()).sum()):
            warnings.append(f"{aimless} samples were skipped because the target is their true label.")
        if flat := judged["zero_gradient"].to_pylist().count(True):
            warnings.append(f"{flat} samples had a gradient of zero, so this attack may overstate robustness.")
        if self.scale_free and findings.classes < 3:
            warnings.append("With two classes the scale-free loss is constant, so this is a random search.")
        if self.smaller_eps and _clearly_above(Outcomes.of(read_samples(context, self.smaller_eps)).success, found[2]):
            warnings.append("Success is lower than at a smaller eps, so this attack is failing at this one.")
        return Summary(metrics=tuple(found), curves=(curve,), warnings=tuple(warnings)).output(outcomes.scores)


class WorstCase(Step, name="blackbox.worst-case"):
    """A sample counts as broken if any attack broke it, at the fewest queries that any of them took."""

    black_box: tuple[tuple[Ref, ...], ...]
    white_box: tuple[tuple[Ref, ...], ...]
    budget: int

    def run(self, context: Context) -> Output:
        black, white = (
            [Outcomes.of(read_samples(context, cell)) for cell in cells] for cells in (self.black_box, self.white_box)
        )
        worst = _worst(black + white)
        if worst.count("error") and not worst.count("success", "failure"):
            raise QuintainError("No sample was judged under every attack.")
        found, curve = worst.report(self.budget)
        warnings = []
        if black and white and _clearly_above(_worst(black).success, _worst(white).success):
            warnings.append("Black-box attacks beat the white-box ones, so the gradients are probably masked.")
        return Summary(metrics=tuple(found), curves=(curve,), warnings=tuple(warnings)).output(worst.scores)


def _worst(cells: list[Outcomes]) -> Outcomes:
    outcome = np.stack([cell.outcome for cell in cells])  # (attacks, samples)
    broken = outcome == "success"
    # An attack that ended in error might have succeeded, so the others' failures prove nothing.
    merged = np.where(broken.any(axis=0), "success", np.where((outcome == "error").any(axis=0), "error", outcome[0]))
    queries = np.where(broken, [cell.queries for cell in cells], np.inf).min(axis=0)
    robust = np.all([cell.robust for cell in cells], axis=0)
    return Outcomes(cells[0].sample, merged, queries, cells[0].clean, robust)
