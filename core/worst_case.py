"""The worst case over attacks. Tables, searches, verdicts and comparisons all take it from here."""

from collections.abc import Iterable, Mapping
from typing import Any

from quintain.core.campaign import WORST_CASE

Scores = dict[int, float]
"""One attack's score for each sample that it finished on."""


def worst_scores(attacks: Iterable[Scores], higher_is_better: bool = True) -> Scores:
    """Each sample's worst score under the attacks that finished on it. Only a sample that none judged is left out."""
    worse = min if higher_is_better else max
    found: Scores = {}
    for scores in attacks:
        for sample, score in scores.items():
            found[sample] = worse(found.get(sample, score), score)
    return dict(sorted(found.items()))


def own_threat(params: Mapping[str, Any]) -> str:
    """How a cell's attack leaves the campaign's threat, if it does. Only attacks alike in this share a worst case."""
    shown = {
        key: f"{value:g}" if isinstance(value, float) else value for key, value in params.get("own_threat", {}).items()
    }
    return ", ".join(f"{key}={'none' if value is None else value}" for key, value in sorted(shown.items()))


def is_worst_case(attack: str) -> bool:
    """Whether a label is that of a worst case, as `worst-case` and `worst-case(eps=0.3)` are."""
    return attack.partition("(")[0] == WORST_CASE
