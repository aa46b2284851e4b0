"""From per-query rows to metrics."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from quintain.core import metrics
from quintain.core.errors import QuintainError
from quintain.core.pictures import Picture
from quintain.core.steps import Array, Context, Output, Ref, Step
from quintain.core.summary import Curve, Metric, Summary

_WORST = {"map": min, "t_map": max, "i2t_map": min, "i2t_t_map": max}
_MEANS = (*_WORST, "psnr", "ssim")
_RESAMPLES = 2000

SAMPLES = pa.schema(
    {
        "sample": pa.int64(),
        "outcome": pa.string(),
        "queries": pa.int64(),
        "distance": pa.float64(),
        "attacked": pa.bool_(),
        "target": pa.int64(),
        **dict.fromkeys((*_MEANS, "purify_ms", "squared_change"), pa.float64()),
        "error": pa.string(),
    }
)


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
    return spread.replace(value=centre, low=spread.low and max(0, spread.low), n=len(values))


def summarise(
    table: pa.Table, curves: Sequence[Curve] = (), warnings: Iterable[str] = (), pictures: Sequence[Picture] = ()
) -> Output:
    outcomes, warnings = Counter(table["outcome"].to_pylist()), list(warnings)
    names = [name for name in _MEANS if table[name].null_count < len(table)]
    found = [bootstrap(name, table[name].drop_null().to_numpy()) for name in names]
    if len(times := table["purify_ms"].drop_null().to_numpy()):
        found.append(timing("purify_ms", times))
    if judged := outcomes["success"] + outcomes["failure"]:
        found.append(metrics.rate("success_rate", outcomes["success"], judged))
    if len(changes := table["squared_change"].drop_null().to_numpy()):
        squared = bootstrap("perceptibility", changes)
        roots = {key: value and value**0.5 for key in ("value", "low", "high") for value in [getattr(squared, key)]}
        found.append(squared.replace(**roots))
    if errors := Counter(table["error"].drop_null().to_pylist()):
        commonest = errors.most_common(1)[0][0]
        if errors.total() == len(table):
            raise QuintainError(f"Every query ended in error, most often because {commonest}.")
        found.append(metrics.rate("error_rate", errors.total(), len(table)))
        warnings.append(f"{errors.total()} queries ended in error and count for nothing; mostly {commonest}.")
    summary = Summary(metrics=tuple(found), curves=tuple(curves), warnings=tuple(warnings))
    return summary.output(table.select(["sample", *names]), pictures)


class WorstCase(Step, name="retrieval.worst-case"):
    """Each query's lowest average precision under any attack, and its highest for the target."""

    cells: tuple[Ref, ...]

    def run(self, context: Context) -> Output:
        tables = [context.table(cell, "samples").to_pylist() for cell in self.cells]
        rows = []
        for rivals in zip(*tables, strict=True):
            row = {"sample": rivals[0]["sample"], "error": next(filter(None, (r["error"] for r in rivals)), None)}
            row["outcome"] = min((r["outcome"] for r in rivals), key=("error", "success", "failure", "skipped").index)
            for name, worst in _WORST.items():
                values = [rival[name] for rival in rivals]
                row[name] = None if None in values else worst(values)
            rows.append(row)
        return summarise(pa.Table.from_pylist(rows, SAMPLES))
