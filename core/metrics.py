"""Metrics, each with its n and a 95% interval."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from quintain.core.summary import Metric

_Z = 1.959963984540054


def rate(name: str, hits: int, n: int) -> Metric:
    """A share, with Wilson's score interval."""
    if n == 0:
        return Metric(metric=name, value=None, low=None, high=None, n=0)
    share = hits / n
    centre = (share + _Z**2 / (2 * n)) / (1 + _Z**2 / n)
    half = _Z * (share * (1 - share) / n + _Z**2 / (4 * n**2)) ** 0.5 / (1 + _Z**2 / n)
    low, high = (0.0 if hits == 0 else centre - half), (1.0 if hits == n else centre + half)
    return Metric(metric=name, value=share, low=low, high=high, n=n)


def median(name: str, values: Sequence[float], bounds: tuple[float, float]) -> Metric:
    """A median, between the order statistics that enclose the true one with at least 95% probability.

    Fewer than six values enclose nothing so surely; the interval is then `bounds`, all that is possible.
    """
    n = len(values)
    if n == 0:
        return Metric(metric=name, value=None, low=None, high=None, n=0)
    ordered = np.sort(np.asarray(values, dtype=float))
    rank = int(np.searchsorted(special.bdtr(np.arange(n), n, 0.5), 0.025, side="right"))
    low, high = (ordered[rank - 1], ordered[n - rank]) if rank else bounds
    return Metric(metric=name, value=float(np.median(ordered)), low=float(low), high=float(high), n=n)


def mean(name: str, values: Sequence[float]) -> Metric:
    """A mean, with Student's interval."""
    n = len(values)
    if n < 2:
        return Metric(metric=name, value=float(values[0]) if n else None, low=None, high=None, n=n)
    centre = float(np.mean(values))
    half = float(special.stdtrit(n - 1, 0.975) * np.std(values, ddof=1) / n**0.5)
    return Metric(metric=name, value=centre, low=centre - half, high=centre + half, n=n)


def difference(name: str, first: Sequence[float], second: Sequence[float]) -> Metric:
    """The mean of `second` − `first`, paired by position.

    Scores of 0 and 1 get the interval of Bonett and Price (2012), which stays open when no pair differs.
    """
    change = np.subtract(second, first, dtype=float)
    if not len(change) or not np.isin([first, second], (0, 1)).all():
        return mean(name, change.tolist())
    n = len(change) + 2
    up, down = ((change > 0).sum() + 1) / n, ((change < 0).sum() + 1) / n
    half = _Z * ((up + down - (up - down) ** 2) / n) ** 0.5
    low, high = max(-1.0, up - down - half), min(1.0, up - down + half)
    return Metric(metric=name, value=float(change.mean()), low=low, high=high, n=len(change))
