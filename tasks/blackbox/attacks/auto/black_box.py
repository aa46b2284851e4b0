"""`auto` with scores or labels: choose for each image the searches that its answers can guide."""

from typing import NamedTuple

import numpy as np

from quintain.core.steps import Array, Context
from quintain.tasks.blackbox.attack import QueryAttack
from quintain.tasks.blackbox.attacks.auto.coordinates import Coordinates
from quintain.tasks.blackbox.attacks.auto.probing import FEWEST_QUERIES, MOST_QUERIES, Probe, Scores
from quintain.tasks.blackbox.attacks.hopskipjump import HopSkipJump
from quintain.tasks.blackbox.attacks.nes import Nes
from quintain.tasks.blackbox.attacks.one_pixel import OnePixel
from quintain.tasks.blackbox.attacks.rays import Rays
from quintain.tasks.blackbox.attacks.simba import Simba
from quintain.tasks.blackbox.attacks.square import Square
from quintain.tasks.blackbox.attacks.tiled_nes import TiledNes
from quintain.tasks.blackbox.harness.meter import Meter

_DIVIDED_FROM = 5000
"""From this budget on, a search gains little from its last queries, so they go to another of a different kind."""
_QUERIES_PER_VALUE = 3
"""From so many on, slopes are worth measuring one value at a time."""
_CONFIRMATIONS = 10
_SLOW_SCHEDULE = 20
"""Against noise, Square is paced for this many times the budget, so that its squares stay large enough to show."""
_SMALL_IMAGE = 64**2

_NOTES = {
    Scores.NOISY: "the scores are noisy, so squares were kept large",
    Scores.DROWNED: "the scores are drowned in noise, so probes were enlarged and averaged",
    Scores.STEPPED: "the scores move in steps, so small moves were avoided",
    Scores.CONSTANT: "the scores do not move, so labels were attacked",
    Scores.DISGUISED: "the scores do not show the way, so labels were attacked",
}
_DOUBTS = {
    Scores.DISGUISED: "the scores are disguised, and no counter got through",
    Scores.UNCHECKED: "the budget is too small to check that the scores are sound",
}
_ON_LABELS = (Scores.CONSTANT, Scores.DISGUISED)
_SCALE_FREE = "the scores carry a random factor, so a scale-free loss was used"


class _Finding(NamedTuple):
    scores: Scores = Scores.SOUND
    scale_free: bool = False
    goal_shown: bool = True


class _Stage(NamedTuple):
    search: QueryAttack | Coordinates
    share: float = 1
    """Of the budget, at most."""
    suffix: str = ""


def attack_with_queries(meter: Meter, context: Context) -> list[Array | None]:
    """Each image's success or, failing that, the best point of its searches."""
    examples: dict[int, Array] = {}
    lowest = np.full(len(meter.samples), np.inf)
    for finding, owners in _probed(meter).items():
        for search, share, suffix in _stages(meter, finding):
            unbroken = np.isin(owners, [] if meter.random else list(meter.seen), invert=True)
            if not len(owners := owners[unbroken & (meter.remaining()[owners] > 0)]):
                break
            name = search.name + suffix
            with meter.stage(owners, max(1, int(meter.threat.budget * share)), search.access, name) as part:
                found = search.craft(part, context)
                part.stages.update(dict.fromkeys(range(len(owners)), name))
            for owner, x, loss in zip(owners.tolist(), found, part.lowest, strict=True):
                if x is not None and (owner not in examples or loss < lowest[owner]):
                    examples[owner], lowest[owner] = x, loss
    # One answer of a random system proves nothing, so there a search's own choice comes first.
    examples = meter.seen | examples if meter.random else examples | meter.seen
    return [examples.get(owner) for owner in range(len(meter.samples))]


def _probed(meter: Meter) -> dict[_Finding, Array]:
    """The images, by what their scores are good for. Finding that out takes no more than half of the budget."""
    count = len(meter.samples)
    if meter.access == "label" or meter.threat.norm == "l0":
        return {_Finding(): np.arange(count)}
    findings = [_Finding(Scores.UNCHECKED)] * count
    if len(owners := np.flatnonzero(meter.remaining() >= 2 * FEWEST_QUERIES)):
        with meter.stage(owners, min(MOST_QUERIES, meter.threat.budget // 2), meter.access, "probes") as part:
            probe = Probe(part)
            part.stages.update(dict.fromkeys(part.seen, "probes"))
        for row, owner in enumerate(owners.tolist()):
            scores = Scores(probe.scores[row])
            scale_free = bool(probe.scale_free[row]) and scores not in _ON_LABELS
            findings[owner] = _Finding(scores, scale_free, bool(probe.goal_shown[row]))
    for owner, finding in enumerate(findings):
        if note := "; ".join(filter(None, [_SCALE_FREE * finding.scale_free, _NOTES.get(finding.scores)])):
            meter.notes[owner] = note
        if finding.scores in _DOUBTS:
            meter.doubts[owner] = _DOUBTS[finding.scores]
    return {each: np.flatnonzero([own == each for own in findings]) for each in dict.fromkeys(findings)}


def _stages(meter: Meter, finding: _Finding) -> list[_Stage]:
    threat, confirm = meter.threat, _CONFIRMATIONS * meter.random
    if threat.norm == "l0":
        return [_Stage(OnePixel(confirm=confirm))]
    on_labels: QueryAttack = (HopSkipJump if Rays().objection(threat) else Rays)(
        confirm=confirm, repeats=1 + meter.random
    )
    if meter.access == "label":
        return [_Stage(on_labels)]

    settings = {
        "confirm": confirm,
        "loss": "scale-free" if finding.scale_free else None,
        "partial": meter.access == "top-k",
    }
    square, simba, nes, tiled = (kind.model_validate(settings) for kind in (Square, Simba, Nes, TiledNes))
    values, small = meter.images[0].numel(), meter.images[0, 0].numel() <= _SMALL_IMAGE
    first: QueryAttack
    second: QueryAttack
    if not finding.goal_shown:  # Only `nes` starts from an image of a class that does not show.
        return [_Stage(nes)]
    # With several queries for each value, averaging finds the whole gradient, which no greedy search outdoes.
    if finding.scores in (Scores.NOISY, Scores.STEPPED) and threat.norm == "linf" and threat.budget < 4 * values:
        first, second = square.replace(horizon=_SLOW_SCHEDULE * threat.budget), on_labels
    elif finding.scores == Scores.STEPPED and threat.norm == "linf" and threat.target is None:
        first, second = on_labels, tiled
    elif finding.scores in (Scores.NOISY, Scores.STEPPED, Scores.DROWNED):
        first, second = tiled, on_labels
    elif finding.scores in _ON_LABELS:
        first, second = on_labels, square
    elif threat.norm == "linf":
        first, second = square, on_labels if threat.target is None else tiled
    else:
        first, second = (simba, square) if small else (square, simba)
    if meter.random:
        return [_Stage(first)]
    if meter.system.detectors:  # The scores do not show what is rejected, but a search on labels keeps clear of it.
        return [_Stage(first, 0.7), _Stage(second if first is on_labels else on_labels, 0.3)]

    divided = threat.budget >= _DIVIDED_FROM
    several_shown = meter.access != "top-k" or threat.top_k > 1
    ample = small and several_shown and threat.budget >= _QUERIES_PER_VALUE * values
    if first is square and threat.norm == "linf" and ample:
        slopes = _Stage(Coordinates(square), max(0.3, (_QUERIES_PER_VALUE + 1) * values / threat.budget))
        return [_Stage(square, 0.1), slopes, _Stage(square, 0.35 if divided else 0.85, " again"), _Stage(second)]
    return [_Stage(first, 0.7 if divided else 1), _Stage(second, 0.3 if divided else 1)]
