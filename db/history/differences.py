"""The difference between two cells in one metric, and whether it is clear."""

import math
import statistics
from collections.abc import Mapping

from scipy import special

from quintain.core.metrics import dependence, difference
from quintain.core.work import Json
from quintain.core.worst_case import Scores, worst_scores
from quintain.db.history.verdicts import Verdict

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


def gain_rests_on(a: Verdict, b: Verdict, scores_a: Mapping[str, dict[str, Scores]], scores_b: Scores) -> list[str]:
    """The attacks that are in doubt on B alone, if B's worst case is not clearly ahead once A is spared them.

    An oblivious attack that works on A and not on B gives A's attacker more tries, and so lowers A's worst case even
    where B's defense is worth nothing. `scores_a` holds each of A's cells by its summary's key.
    """
    doubted = {cell.attacker for cell in b.attacks if cell.doubts}
    finished = [cell for cell in a.attacks if cell.score]
    spared = [cell for cell in finished if cell.attacker in doubted and not cell.doubts]
    rest = [cell for cell in finished if cell not in spared]
    if spared and rest and b.lead and (later := b.lead.score):
        higher, metric = later["better"] != "lower", later["metric"]
        worst = worst_scores((scores_a.get(cell.summary_key, {}).get(metric, {}) for cell in rest), higher)
        strongest = min(rest, key=lambda cell: cell.merit)
        if clear_sign(between(strongest.metrics[metric], later, worst, scores_b)) == (1 if higher else -1):
            return []
    return [cell.attacker for cell in spared]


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
