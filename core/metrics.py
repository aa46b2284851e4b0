"""Metrics, each with its n and a 95% interval."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from quintain.core.summary import Direction, Metric

_Z = 1.959963984540054
_DEPENDENT = 1.15
"""Below this, a wider interval is only another method's, such as a bootstrap's."""


def rate(name: str, hits: int, n: int, better: Direction = None) -> Metric:
    """A share, with Wilson's score interval."""
    if n == 0:
        return Metric(metric=name, value=None, low=None, high=None, n=0, unit="fraction", better=better)
    share = hits / n
    centre = (share + _Z**2 / (2 * n)) / (1 + _Z**2 / n)
    half = _Z * (share * (1 - share) / n + _Z**2 / (4 * n**2)) ** 0.5 / (1 + _Z**2 / n)
    low, high = (0.0 if hits == 0 else centre - half), (1.0 if hits == n else centre + half)
    return Metric(metric=name, value=share, low=low, high=high, n=n, unit="fraction", better=better)


def median(name: str, values: Sequence[float], bounds: tuple[float, float], better: Direction = None) -> Metric:
    """A median, between the order statistics that enclose the true one with at least 95% probability.

    Fewer than six values enclose nothing so surely; the interval is then `bounds`, all that is possible.
    """
    n = len(values)
    if n == 0:
        return Metric(metric=name, value=None, low=None, high=None, n=0, better=better)
    ordered = np.sort(np.asarray(values, dtype=float))
    rank = int(np.searchsorted(special.bdtr(np.arange(n), n, 0.5), 0.025, side="right"))
    low, high = (ordered[rank - 1], ordered[n - rank]) if rank else bounds
    return Metric(metric=name, value=float(np.median(ordered)), low=float(low), high=float(high), n=n, better=better)


def mean(name: str, values: Sequence[float], better: Direction = None, least: float = -np.inf) -> Metric:
    """A mean, with Student's interval, which is cut off at the `least` that a value can be."""
    n = len(values)
    if n < 2:
        return Metric(metric=name, value=float(values[0]) if n else None, low=None, high=None, n=n, better=better)
    centre = float(np.mean(values))
    half = float(special.stdtrit(n - 1, 0.975) * np.std(values, ddof=1) / n**0.5)
    return Metric(metric=name, value=centre, low=max(least, centre - half), high=centre + half, n=n, better=better)


def difference(name: str, first: Sequence[float], second: Sequence[float], widening: float = 1) -> Metric:
    """The mean of `second` − `first`, paired by position, with its interval stretched by `widening`.

    Scores of 0 and 1 get the interval of Bonett and Price (2012), which stays open when no pair differs.
    """
    change = np.subtract(second, first, dtype=float)
    found = mean(name, change.tolist())
    if len(change) and np.isin([first, second], (0, 1)).all():
        n = len(change) + 2
        up, down = ((change > 0).sum() + 1) / n, ((change < 0).sum() + 1) / n
        half = _Z * ((up + down - (up - down) ** 2) / n) ** 0.5
        found = found.replace(low=max(-1.0, up - down - half), high=min(1.0, up - down + half))
    if found.value is None or found.low is None or found.high is None:
        return found
    centre = found.value
    return found.replace(low=centre + widening * (found.low - centre), high=centre + widening * (found.high - centre))


def dependence(cells: Iterable[tuple[Mapping[str, Any], Sequence[float]]]) -> float:
    """How much wider some metrics' own intervals are than their scores would make them, were those independent.

    Trials that share their covers are not independent, and a difference is taken to suffer from that as much.
    """
    reported = independent = 0.0
    for row, scores in cells:
        plain = rate("", int(sum(scores)), len(scores)) if set(scores) <= {0, 1} else mean("", scores)
        if None not in (row["low"], row["high"]) and plain.low is not None and plain.high is not None:
            reported, independent = reported + row["high"] - row["low"], independent + plain.high - plain.low
    return reported / independent if reported > _DEPENDENT * independent > 0 else 1
