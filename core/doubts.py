"""Doubts: reasons why a figure may flatter the defender. A figure in doubt is never called better, and passes no gate.

A doubt is a sentence. A cell's summary raises those that its samples show, and the plan adds `NO_ADAPTIVE_ATTACK`.
"""

from collections.abc import Sequence
from typing import NamedTuple

NO_ADAPTIVE_ATTACK = "No adaptive attack is behind this figure, so it may overstate the defense."

NOTHING_TO_TRY = "the attack had nothing to try"
"""For `meter.doubts`. A doubt that starts so, unlike any other, ends where another attack did try."""

FAILS_UNDEFENDED = "the attack fails even without the defense"
"""It too ends where another attack tried."""


class CellDoubts(NamedTuple):
    is_worst_case: bool
    done: bool
    doubts: Sequence[str]


def unfinished(count: int, attacks: int) -> str:
    return f"{count} of the {attacks} attacks did not finish on every sample, so the worst case may be worse."


def of_worst_case(cells: Sequence[CellDoubts]) -> list[str]:
    """The doubts about the worst of some cells of one defender: its worst-case cell's, or else those of its attacks."""
    if worst := [cell for cell in cells if cell.is_worst_case and cell.done]:
        return list(worst[0].doubts)
    attacks = [cell for cell in cells if not cell.is_worst_case]
    done = [cell.doubts for cell in attacks if cell.done]
    found = [unfinished(len(attacks) - len(done), len(attacks))] if len(done) < len(attacks) else []
    met = any(NO_ADAPTIVE_ATTACK not in doubts for doubts in done)
    found += [doubt for doubts in done for doubt in doubts if not (met and doubt == NO_ADAPTIVE_ATTACK)]
    return list(dict.fromkeys(found))


def about(metric: str, doubts: Sequence[str] | None) -> list[str]:
    """Those of a cell's doubts that bear on a metric. None bears on what was measured before the attack."""
    return [] if metric.startswith("clean_") else list(doubts or ())
