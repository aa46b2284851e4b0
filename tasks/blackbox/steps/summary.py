"""From per-sample rows to metrics, curves and warnings."""

from collections import Counter

import pyarrow as pa

from quintain.core import metrics
from quintain.core.steps import Array, Context, Output, Ref, Step
from quintain.core.summary import Metric, Summary
from quintain.tasks.blackbox.harness.rejection import REJECTED
from quintain.tasks.blackbox.harness.system import Findings
from quintain.tasks.blackbox.steps.radii import by_radius
from quintain.tasks.querying.outcomes import Outcomes as Untargeted
from quintain.tasks.querying.outcomes import error_doubt, exactly, read_samples
from quintain.tasks.querying.review import AttackRows, review
from quintain.tasks.querying.worst_case import WorstCaseOf


class Outcomes(Untargeted):
    @staticmethod
    def _kept(table: pa.Table) -> Array:
        """A missed target may still be a wrong label."""
        prediction = table["prediction"].to_numpy()
        right: Array = (prediction == table["label"].to_numpy()) | (prediction == REJECTED)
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
    attack: AttackRows
    check: Ref
    minimum_norm: bool = False
    preparation: Ref | None = None
    """The step in which the attack queried the victim beforehand."""

    def run(self, context: Context) -> Output:
        table = read_samples(context, self.shards)
        outcomes = Outcomes.of(table)
        findings = Findings.read(context, self.check)
        found = review(context, [(self.attack, table)])
        found.doubts += error_doubt(table, outcomes.success.n)
        found.warnings += [*findings.mended, *chance_warning(outcomes.clean_accuracy, findings)]
        if aimless := int((table["target"].to_numpy() == table["label"].to_numpy()).sum()):
            found.warnings.append(f"{aimless} samples were skipped because the target is their true label.")

        measured, curve = outcomes.report(self.attack.budget)
        curves = [curve]
        if self.minimum_norm:
            median, accuracy = by_radius(table)
            measured, curves = [*measured, median], [curve, accuracy]
        judged = table.filter(pa.array(outcomes.judged))
        if judged["control"].drop_null():
            for name, column in (("ever_seen_rate", "ever_seen"), ("control_rate", "control")):
                if known := judged[column].drop_null().to_pylist():
                    measured.append(metrics.rate(name, sum(known), len(known), "lower"))
        if len(findings.thresholds) == 1:
            measured.append(exactly("rejection_threshold", findings.thresholds[0]))
        if fates := Counter(table["as_png"].drop_null().to_pylist()):
            measured.append(metrics.rate("png_survival_rate", fates["survives"], fates.total(), "lower"))
        if self.preparation:
            measured.append(exactly("training_queries", int(context.data(self.preparation, "queries"))))
        return Summary(metrics=tuple(measured), curves=tuple(curves), **vars(found)).output(outcomes.scores)


class WorstCase(WorstCaseOf, name="blackbox.worst-case"):
    reading = Outcomes
