"""The difference between two cells in one metric, and whether it is clear."""

import math
import statistics

from scipy import special

from quintain.core.metrics import dependence, difference
from quintain.core.work import Json
from quintain.core.worst_case import Scores

_TAIL = 0.025


def between(a: Json, b: Json, scores_a: Scores, scores_b: Scores) -> Json:
    """B − A with its 95% interval. It is paired, unless so few samples are shared that the two whole sets say more."""
    shared = [sample for sample in scores_a if sample in scores_b]
    if not shared or 2 * len(shared) < min(len(scores_a), len(scores_b)):
        return {**_unpaired(a, b), "paired": False}
    first, second = [scores_a[sample] for sample in shared], [scores_b[sample] for sample in shared]
    widening = dependence([(a, list(scores_a.values())), (b, list(scores_b.values()))])
    change = difference("", first, second, widening).model_dump(include={"value", "low", "high", "n"})
    return {"a": statistics.fmean(first), "b": statistics.fmean(second), **change, "paired": True}


def _unpaired(a: Json, b: Json) -> Json:
    """From the two intervals, by Newcombe's (1998) square-and-add rule."""
    value, low, high = b["value"] - a["value"], None, None
    if None not in (a["low"], a["high"], b["low"], b["high"]):
        low = value - math.hypot(b["value"] - b["low"], a["high"] - a["value"])
        high = value + math.hypot(b["high"] - b["value"], a["value"] - a["low"])
    return {"a": a["value"], "b": b["value"], "value": value, "low": low, "high": high, "n": min(a["n"], b["n"])}


def clear_sign(change: Json, margin: float = 0, tests: int = 1) -> int:
    """1 if a difference is clearly above `margin`, −1 if clearly below its negative, and otherwise 0.

    As one of several `tests`, it gets that share of the error (Bonferroni), and its interval widens to match.
    """
    low, high = change["low"], change["high"]
    if low is None or high is None:
        return 0
    freedom = max(1, change["n"] - 1)
    stretch = special.stdtrit(freedom, _TAIL / tests) / special.stdtrit(freedom, _TAIL)
    centre = (low + high) / 2 if change["paired"] else change["value"]
    return int(centre + stretch * (low - centre) > margin) - int(centre + stretch * (high - centre) < -margin)
