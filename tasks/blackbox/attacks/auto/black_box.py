"""`auto` with scores or labels: choose for each image the searches that its answers can guide."""

from collections import defaultdict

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


def attack_with_queries(meter: Meter, context: Context) -> list[Array | None]:
    examples: list[Array | None] = [None] * len(meter.samples)
    groups = defaultdict(list)
    for owner, searches in enumerate(_choose(meter)):
        groups[searches].append(owner)
    for searches, members in groups.items():
        owners = np.array(members)
        for turn, search in enumerate(searches):
            divided = len(searches) > 1 and meter.threat.budget >= _DIVIDED_FROM
            budget = int(meter.threat.budget * _SHARES[turn]) if divided else meter.threat.budget
            unbroken = np.isin(owners, [] if meter.random else list(meter.seen), invert=True)
            owners = owners[unbroken & (meter.remaining()[owners] > 0)]
            if not len(owners):
                break
            with meter.stage(owners, budget, search.access, search.name) as part:
                found = search.craft(part, context)
            for owner, example in zip(owners.tolist(), found, strict=True):
                if example is not None and (examples[owner] is None or owner in meter.seen and not meter.random):
                    examples[owner], meter.stages[owner] = example, search.name
    return [example if meter.random else meter.seen.get(owner, example) for owner, example in enumerate(examples)]


def _choose(meter: Meter) -> list[tuple[QueryAttack, ...]]:
    """For each image, the search to run, and any to run after it."""
    count, threat = len(meter.samples), meter.threat
    confirm = _CONFIRMATIONS * meter.random
    if threat.norm == "l0":
        return [(OnePixel(confirm=confirm),)] * count
    on_labels: QueryAttack = (HopSkipJump if Rays().objection(threat) else Rays)(confirm=confirm)
    if meter.access == "label":
        return [(on_labels,)] * count

    chosen = [_on_scores(meter, Scores.SOUND, False, True)] * count
    owners = np.flatnonzero(meter.remaining() >= 3 * MOST_QUERIES)
    if not len(owners):
        return chosen
    with meter.stage(owners, MOST_QUERIES, meter.access, "probes") as part:
        probe = Probe(part)
        part.stages.update(dict.fromkeys(part.seen, "probes"))
    for row, owner in enumerate(owners.tolist()):
        scores, scale_free = Scores(probe.scores[row]), bool(probe.scale_free[row])
        searches = _on_scores(meter, scores, scale_free, probe.goal_shown[row])
        if scores == Scores.USELESS:
            searches, scale_free = (on_labels, searches[0]), False
        elif threat.norm == "linf" and threat.target is None and not meter.random:
            searches = (searches[0], on_labels)
        if findings := [*[_SCALE_FREE] * scale_free, *filter(None, [_NOTES.get(scores)])]:
            meter.notes[owner] = "; ".join(findings)
        chosen[owner] = searches
    return chosen


def _on_scores(meter: Meter, scores: Scores, scale_free: bool, goal_shown: bool) -> tuple[QueryAttack, ...]:
    threat = meter.threat
    settings = {
        "confirm": _CONFIRMATIONS * meter.random,
        "loss": "scale-free" if scale_free else None,
        "partial": meter.access == "top-k",
    }
    square, simba, nes, tiled = (kind.model_validate(settings) for kind in (Square, Simba, Nes, TiledNes))
    if not goal_shown:  # Only `nes` starts from an image of a class that does not show.
        return (nes,)
    if scores == Scores.NOISY and threat.norm == "linf":
        return (square.replace(horizon=_SLOW_SCHEDULE * threat.budget),)
    if scores in (Scores.NOISY, Scores.DROWNED):
        return (tiled,)
    if threat.norm == "linf":
        return square, tiled
    return (simba, square) if meter.images[0, 0].numel() <= _SMALL_IMAGE else (square, simba)
