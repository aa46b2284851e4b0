"""From per-sample rows to metrics, curves and warnings."""

import pyarrow as pa

from quintain.core import metrics
from quintain.core.steps import Array, Context, Output, Ref, Step
from quintain.core.summary import Metric, Summary
from quintain.tasks.blackbox.harness.system import Findings
from quintain.tasks.querying.outcomes import Outcomes as Untargeted
from quintain.tasks.querying.outcomes import clearly_above, error_warning, exactly, read_samples
from quintain.tasks.querying.worst_case import WorstCaseOf


class Outcomes(Untargeted):
    @staticmethod
    def _kept(table: pa.Table) -> Array:
        """A missed target may still be a wrong label."""
        right: Array = table["prediction"].to_numpy() == table["label"].to_numpy()
        return right | table["target"].is_null().to_numpy()  # type: ignore[no-any-return]


def chance_warning(clean: Metric, findings: Findings) -> list[str]:
    if clean.n < 20 or clean.low is None or clean.low > 1 / findings.classes:
        return []
    return [
        "Clean accuracy is no better than chance. Check that the model takes pixels in [0, 1], "
        "normalises them itself, and numbers its classes as the data does."
    ]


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
        warnings = [*findings.mended, *error_warning(table, outcomes.success.n)]

        found, curve = outcomes.report(self.budget)
        judged = table.filter(pa.array(outcomes.judged))
        if len(judged) > judged["control"].null_count:
            for name, column in (("ever_seen_rate", "ever_seen"), ("control_rate", "control")):
                found.append(metrics.rate(name, judged[column].to_pylist().count(True), len(judged)))

        if self.preparation:
            found.append(exactly("training_queries", int(context.data(self.preparation, "queries"))))

        warnings += chance_warning(outcomes.clean_accuracy, findings)
        if aimless := int((table["target"].to_numpy() == table["label"].to_numpy()).sum()):
            warnings.append(f"{aimless} samples were skipped because the target is their true label.")
        if flat := judged["zero_gradient"].to_pylist().count(True):
            warnings.append(f"{flat} samples had a gradient of zero, so this attack may overstate robustness.")
        if self.scale_free and findings.classes < 3:
            warnings.append("With two classes the scale-free loss is constant, so this is a random search.")
        if self.smaller_eps and clearly_above(Outcomes.of(read_samples(context, self.smaller_eps)).success, found[2]):
            warnings.append("Success is lower than at a smaller eps, so this attack is failing at this one.")
        return Summary(metrics=tuple(found), curves=(curve,), warnings=tuple(warnings)).output(outcomes.scores)


class WorstCase(WorstCaseOf, name="blackbox.worst-case"):
    reading = Outcomes
