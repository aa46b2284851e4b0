"""From per-query rows to metrics."""

from collections import Counter
from collections.abc import Callable, Sequence
from operator import itemgetter

import numpy as np
import pyarrow as pa

from quintain.core import metrics
from quintain.core.pictures import Picture
from quintain.core.steps import Array, Output
from quintain.core.summary import Curve, Metric, Summary
from quintain.core.work import Json
from quintain.core.worst_case import Scores, worst_scores
from quintain.tasks.querying.outcomes import error_doubt
from quintain.tasks.querying.review import Review
from quintain.tasks.querying.worst_case import WorstCaseOf

_PRECISIONS = {"map": True, "t_map": False, "i2t_map": True, "i2t_t_map": False}
_HIGHER_IS_BETTER = _PRECISIONS | {f"worst_draw_{name}": higher for name, higher in _PRECISIONS.items()}
_MEANS = (*_HIGHER_IS_BETTER, "psnr", "ssim")
_RESAMPLES = 2000

SAMPLES = pa.schema(
    {
        "sample": pa.int64(),
        "outcome": pa.string(),
        "queries": pa.int64(),
        "distance": pa.float64(),
        "attacked": pa.bool_(),
        "undefended_success": pa.bool_(),
        "target": pa.int64(),
        **dict.fromkeys((*_MEANS, "purify_ms", "squared_change"), pa.float64()),
        "doubt": pa.string(),
        "error": pa.string(),
    }
)


def over_draws(draws: Sequence[dict[str, float]]) -> dict[str, float]:
    """One query's mean of each average precision, and the defender's worst if there are several draws."""
    found = {}
    for name in draws[0]:
        values = [draw[name] for draw in draws]
        found[name] = sum(values) / len(values)
        if len(values) > 1:
            found[f"worst_draw_{name}"] = min(values) if _PRECISIONS[name] else max(values)
    return found


def bootstrap(name: str, values: Array) -> Metric:
    """A mean, with the percentile interval of resampling the queries."""
    if len(values) < 2:
        return metrics.mean(name, values.tolist())
    rng, n = np.random.default_rng(0), len(values)
    means = np.concatenate([values[rng.integers(n, size=(100, n))].mean(axis=1) for _ in range(_RESAMPLES // 100)])
    low, high = np.quantile(means, (0.025, 0.975)).tolist()
    return Metric(metric=name, value=float(values.mean()), low=low, high=high, n=n)


def timing(name: str, values: Array) -> Metric:
    """A mean time. The queries of a batch share one reading, so Student's interval counts batches and not queries."""
    readings, sizes = np.unique(values, return_counts=True)
    centre = float(values.mean())
    spread = metrics.mean(name, (centre + (readings - centre) * sizes / sizes.mean()).tolist())
    return spread.replace(value=centre, low=spread.low and max(0, spread.low), n=len(values), better="lower")


def summarise(
    table: pa.Table, review: Review, curves: Sequence[Curve] = (), pictures: Sequence[Picture] = ()
) -> Output:
    outcomes = Counter(table["outcome"].to_pylist())
    names = [name for name in _MEANS if table[name].null_count < len(table)]
    found = [
        bootstrap(name, table[name].drop_null().to_numpy()).replace(
            better="higher" if _HIGHER_IS_BETTER.get(name, True) else "lower"
        )
        for name in names
    ]
    if len(times := table["purify_ms"].drop_null().to_numpy()):
        found.append(timing("purify_ms", times))
    if judged := outcomes["success"] + outcomes["failure"]:
        found.append(metrics.rate("success_rate", outcomes["success"], judged, "lower"))
    if bare := table["undefended_success"].drop_null().to_pylist():
        found.append(metrics.rate("undefended_success_rate", sum(bare), len(bare)))
    if len(changes := table["squared_change"].drop_null().to_numpy()):
        squared = bootstrap("perceptibility", changes)
        roots = {key: value and value**0.5 for key in ("value", "low", "high") for value in [getattr(squared, key)]}
        found.append(squared.replace(**roots))
    review.doubts += error_doubt(table, len(table) - outcomes["error"])
    if outcomes["error"]:
        found.append(metrics.rate("error_rate", outcomes["error"], len(table), "lower"))
    summary = Summary(metrics=tuple(found), curves=tuple(curves), **vars(review))
    return summary.output(table.select(["sample", *names]), pictures)


class WorstCase(WorstCaseOf, name="retrieval.worst-case"):
    """Each query's lowest average precision under any attack, and its highest for the target."""

    def summarise(self, tables: list[pa.Table], found: Review) -> Output:
        attacks = [table.to_pylist() for table in tables]

        def worst(score: Callable[[Json], float | None], higher_is_better: bool) -> Scores:
            scores = ({row["sample"]: value for row in rows if (value := score(row)) is not None} for rows in attacks)
            return worst_scores(scores, higher_is_better)

        columns = {name: worst(itemgetter(name), higher) for name, higher in _HIGHER_IS_BETTER.items()}
        broken = worst(lambda row: {"success": 1, "failure": 0}.get(row["outcome"]), False)
        rows = []
        for first in attacks[0]:
            row = {name: scores.get(first["sample"]) for name, scores in columns.items()}
            outcome = {1: "success", 0: "failure", -1: "skipped"}[int(broken.get(first["sample"], -1))]
            ending = {"outcome": "error", "error": first["error"]} if row["map"] is None else {"outcome": outcome}
            rows.append({"sample": first["sample"], **row, **ending})
        return summarise(pa.Table.from_pylist(rows, SAMPLES), found)
