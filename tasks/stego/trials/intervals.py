"""Intervals that allow for trials being drawn from one finite pool of covers.

More trials shrink the error of drawing, but never that of having these covers and not others. The second is found
by resampling photographs, and seeing how far the mean of a bag's per-image evidence moves. A normal model of bag
scores turns that into a change of each metric, and the two errors add in quadrature.
"""

from dataclasses import dataclass

import numpy as np
from numpy.polynomial import hermite_e
from scipy import special

from quintain.core import metrics
from quintain.core.steps import Array
from quintain.core.summary import Metric

_RESAMPLES = 200
_GAPS = np.linspace(-8, 12, 401)
_NODES, _WEIGHTS = hermite_e.hermegauss(96)


@dataclass(frozen=True)
class CoverError:
    """In standard deviations of an innocent user's score."""

    gap: float
    """How far a guilty user's score lies above an innocent one's."""
    of_gap: float
    """The standard error of that."""
    of_level: float
    """The standard error of an innocent user's mean score."""

    @staticmethod
    def estimate(covers: Array, stegos: Array, photos: Array, images: int, hidden: int, seed: int) -> "CoverError":
        """From each image's evidence as a cover and as a stego image."""
        photo = np.unique(photos, return_inverse=True)[1]
        centred = (covers - covers.mean()) / (covers.std() or 1)
        raised = (stegos - covers) / (covers.std() or 1) * hidden / images**0.5
        sums = np.stack([np.bincount(photo, each) for each in (np.ones(len(photo)), centred, centred**2, raised)], 1)
        rng, count = np.random.default_rng(seed), len(sums)
        totals = np.stack([np.bincount(rng.integers(count, size=count), None, count) @ sums for _ in range(_RESAMPLES)])
        _, mean, square, rise = (totals / totals[:, :1]).T
        gaps = rise / np.sqrt(np.maximum(square - mean**2, 1e-12))
        return CoverError(float(raised.mean()), float(gaps.std()), float(mean.std() * images**0.5))

    def top1(self, hits: int, trials: int, users: int) -> Metric:
        curve = special.ndtr(_GAPS[:, None] + _NODES) ** (users - 1) @ _WEIGHTS / _WEIGHTS.sum()
        return self._by_gap(metrics.rate("top1_accuracy", hits, trials, "higher"), curve)

    def rank(self, ranks: Array, users: int) -> Metric:
        beaten = metrics.mean("mean_rank", ((users - ranks) / (users - 1)).tolist(), "lower")
        found = self._by_gap(beaten, special.ndtr(_GAPS / 2**0.5))
        value, low, high = (
            None if x is None else users - x * (users - 1) for x in (found.value, found.high, found.low)
        )
        return found.replace(value=value, low=low, high=high)

    def flagged(self, guilty: Array, innocent: Array) -> tuple[Metric, Metric]:
        """The true- and false-positive rates, from whether each user was flagged."""
        true, false = (metrics.rate("", int(flags.sum()), flags.size) for flags in (guilty, innocent))
        curve = special.ndtr(_GAPS)
        error = float(np.hypot(self.of_level, self._of(_gap_of(true, curve) - _gap_of(false, curve))))
        return _widened(true, curve, error), _widened(false, curve, self.of_level)

    def _by_gap(self, metric: Metric, curve: Array) -> Metric:
        return _widened(metric, curve, self._of(_gap_of(metric, curve)))

    def _of(self, reached: float) -> float:
        """A detector that reaches a smaller gap than the mean evidence would is as much less moved by the pool."""
        reached = max(0.0, reached)
        return self.of_gap * (reached / self.gap if self.gap > reached else 1)


def _gap_of(metric: Metric, curve: Array) -> float:
    edge = 0.5 / (metric.n + 1)
    return float(np.interp(np.clip(metric.value or 0, edge, 1 - edge), curve, _GAPS))


def _widened(metric: Metric, curve: Array, error: float) -> Metric:
    """`curve` gives the metric at each of `_GAPS`, and `error` is a standard error along them."""
    if metric.value is None or metric.low is None or metric.high is None:
        return metric
    below, centre, above = np.interp(_gap_of(metric, curve) + 1.96 * error * np.array([-1, 0, 1]), _GAPS, curve)
    low = metric.value - np.hypot(metric.value - metric.low, centre - below)
    high = metric.value + np.hypot(metric.high - metric.value, above - centre)
    return metric.replace(low=max(0.0, float(low)), high=min(1.0, float(high)))
