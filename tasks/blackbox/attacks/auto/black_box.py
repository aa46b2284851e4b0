"""`auto` with scores or labels: choose for each image the searches that its answers can guide."""

from typing import NamedTuple

import numpy as np

from quintain.core.steps import Array, Context
from quintain.tasks.blackbox.attack import QueryAttack
from quintain.tasks.blackbox.attacks.auto.probing import MOST_QUERIES, Probe, Scores
from quintain.tasks.blackbox.attacks.hopskipjump import HopSkipJump
from quintain.tasks.blackbox.attacks.nes import Nes
from quintain.tasks.blackbox.attacks.one_pixel import OnePixel
from quintain.tasks.blackbox.attacks.rays import Rays
from quintain.tasks.blackbox.attacks.simba import Simba
from quintain.tasks.blackbox.attacks.square import Square
from quintain.tasks.blackbox.attacks.tiled_nes import TiledNes
from quintain.tasks.blackbox.harness.meter import Meter

_DIVIDED_FROM, _SHARES = 5000, (0.7, 0.3)
"""From this budget on, a search gains little from its last queries, so they go to another of a different kind."""
_CONFIRMATIONS = 10
_SLOW_SCHEDULE = 20
"""Against noise, Square is paced for this many times the budget, so that its squares stay large enough to show."""
_SMALL_IMAGE = 64**2

_NOTES = {
    Scores.NOISY: "the scores are noisy, so squares were kept large",
    Scores.DROWNED: "the scores are drowned in noise, so probes were enlarged and averaged",
    Scores.USELESS: "the scores do not show the way, so labels were attacked",
}
_SCALE_FREE = "the scores carry a random factor, so a scale-free loss was used"


class _Finding(NamedTuple):
    scores: Scores = Scores.SOUND
    scale_free: bool = False
    goal_shown: bool = True


def attack_with_queries(meter: Meter, context: Context) -> list[Array | None]:
    """Each image's success or, failing that, the best point of its first search."""
    examples: dict[int, Array] = {}
    for finding, owners in _probed(meter).items():
        searches = _searches(meter, finding)
        divided = len(searches) > 1 and (meter.threat.budget >= _DIVIDED_FROM or bool(meter.system.detectors))
        for search, share in zip(searches, _SHARES if divided else (1, 1), strict=False):
            unbroken = np.isin(owners, [] if meter.random else list(meter.seen), invert=True)
            if not len(owners := owners[unbroken & (meter.remaining()[owners] > 0)]):
                break
            with meter.stage(owners, int(meter.threat.budget * share), search.access, search.name) as part:
                found = search.craft(part, context)
                part.stages.update(dict.fromkeys(range(len(owners)), search.name))
            examples = {owner: x for owner, x in zip(owners.tolist(), found, strict=True) if x is not None} | examples
    # One answer of a random system proves nothing, so there a search's own choice comes first.
    examples = meter.seen | examples if meter.random else examples | meter.seen
    return [examples.get(owner) for owner in range(len(meter.samples))]


def _probed(meter: Meter) -> dict[_Finding, Array]:
    """The images, by what their scores are good for. Those whose budget is too small to ask are taken on trust."""
    findings = [_Finding()] * len(meter.samples)
    owners = np.flatnonzero(meter.remaining() >= 3 * MOST_QUERIES)
    if len(owners) and meter.access != "label" and meter.threat.norm != "l0":
        with meter.stage(owners, MOST_QUERIES, meter.access, "probes") as part:
            probe = Probe(part)
            part.stages.update(dict.fromkeys(part.seen, "probes"))
        for row, owner in enumerate(owners.tolist()):
            scores = Scores(probe.scores[row])
            scale_free = bool(probe.scale_free[row]) and scores != Scores.USELESS
            findings[owner] = _Finding(scores, scale_free, bool(probe.goal_shown[row]))
            if note := "; ".join(filter(None, [_SCALE_FREE * scale_free, _NOTES.get(scores)])):
                meter.notes[owner] = note
    return {each: np.flatnonzero([own == each for own in findings]) for each in dict.fromkeys(findings)}


def _searches(meter: Meter, finding: _Finding) -> tuple[QueryAttack, ...]:
    """The search to run, and any to run after it."""
    threat, confirm = meter.threat, _CONFIRMATIONS * meter.random
    if threat.norm == "l0":
        return (OnePixel(confirm=confirm),)
    on_labels: QueryAttack = (HopSkipJump if Rays().objection(threat) else Rays)(
        confirm=confirm, repeats=1 + meter.random
    )
    if meter.access == "label":
        return (on_labels,)

    settings = {
        "confirm": confirm,
        "loss": "scale-free" if finding.scale_free else None,
        "partial": meter.access == "top-k",
    }
    square, simba, nes, tiled = (kind.model_validate(settings) for kind in (Square, Simba, Nes, TiledNes))
    if finding.scores == Scores.USELESS and finding.goal_shown:
        return (on_labels,) if meter.random else (on_labels, square)
    if not finding.goal_shown:  # Only `nes` starts from an image of a class that does not show.
        return (nes,)
    # With several queries for each value, averaging finds the whole gradient, which no greedy search outdoes.
    if finding.scores == Scores.NOISY and threat.norm == "linf" and threat.budget < 4 * meter.images[0].numel():
        return (square.replace(horizon=_SLOW_SCHEDULE * threat.budget),)
    if finding.scores != Scores.SOUND:
        return (tiled,)
    if threat.norm == "linf":
        first, second = square, on_labels if threat.target is None else tiled
    else:
        first, second = (simba, square) if meter.images[0, 0].numel() <= _SMALL_IMAGE else (square, simba)
    if meter.system.detectors:  # The scores do not show what is rejected, but a search on labels keeps clear of it.
        second = on_labels
    return (first,) if meter.random else (first, second)
