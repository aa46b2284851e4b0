"""What may be said of one user."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from quintain.core.steps import Array
from quintain.tasks.stego.ranking.images import Images
from quintain.tasks.stego.ranking.innocent import Scorer
from quintain.tasks.stego.ranking.reference import Reference

FEWEST_IMAGES = 10
"""With fewer, another source cannot be told from chance."""
MOST_JUDGED = 500
_MARGIN = 2
"""The far tail of innocent scores rests on a few covers, so with some sets of covers it is this much too thin."""
_ORDINARY = 0.05
"""A bag scores as innocent ones do if at least this share of them score higher."""
UNCALIBRATED = "it scores above chance, but so do innocent JPEG files that were compressed before or edited"


@dataclass(frozen=True)
class Finding:
    finding: Literal["suspect", "no evidence", "unfamiliar"]
    reason: str = ""
    rows: Array | None = None
    """The images that were scored."""
    score: float | None = None
    deviations: float = -np.inf
    p_value: float | None = None
    """The chance that some user of an innocent folder of this size looks as guilty."""
    familiar: bool = True
    """False for a user who is unlike the covers, and was cleared by re-embedding."""


def examine(
    images: Images, rows: Array, references: Sequence[Reference], score: Scorer, users: int, false_alarms: float
) -> Finding:
    """Judge the user who has these rows of `images`, against the source that is nearest to theirs."""
    own, level = images[rows], false_alarms / users / _MARGIN
    reference = min(references, key=lambda each: each.shift(own))
    compressed = reference.compressed_otherwise(own)
    kept = ~(compressed | reference.outlying(own))
    if reason := _difference(own, compressed, kept, reference):
        if (deviations := _cleared(own, reference, level)) is None:
            return Finding("unfamiliar", reason)
        reason += ", but a payload that was added to them showed, and they have no such sign"
        found = float(score(images.vectors, rows[None])[0])
        return Finding("no evidence", reason, rows, found, deviations, familiar=False)
    bag, rows = own[kept], rows[kept]
    found = float(score(images.vectors, rows[None])[0])
    if (~compressed).sum() < FEWEST_IMAGES:
        return Finding("no evidence", f"it has under {FEWEST_IMAGES} images to judge", rows, found)
    deviations, chance = reference.test(bag, level)
    p_value = min(1, chance * users * _MARGIN)
    if p_value > false_alarms:
        return Finding("no evidence", "", rows, found, deviations, p_value)
    if reference.domain == "jpeg":
        return Finding("unfamiliar", UNCALIBRATED)
    return Finding("suspect", "", rows, found, deviations, p_value)


def _difference(own: Images, compressed: Array, kept: Array, reference: Reference) -> str | None:
    """How a user's images are unlike the covers, if they are."""
    if compressed.mean() > 0.5 or reference.faintly_compressed(own[~compressed]):
        return "its images were compressed as JPEG in a way that the covers were not"
    if not kept.any() or reference.too_many(int((~kept & ~compressed).sum()), int((~compressed).sum())):
        return "too many of its images are unlike any cover"
    if reference.too_processed(own.processing[~compressed]):
        return "its images are noisier than the covers, or were edited"
    if reference.too_far(own[kept]):
        return "its images come from another source than the covers"
    return None


def _cleared(own: Images, reference: Reference, level: float) -> float | None:
    """The deviations of a bag that scores as innocent ones do, and would be suspect with a payload added.

    Re-embedding shows whether the detector works on images of another source: Lerch-Hostalot and Megías, ARES 2023.
    They also accuse by it, with a second classifier. Here it only clears, since no rate of false alarms is known for
    such a source, and faint noise answers to re-embedding as a payload does.
    """
    # A JPEG file, whose trace is infinite, may hide a payload in coefficients that a spatial detector does not read.
    if own.reembedded is None or len(own) < FEWEST_IMAGES or np.isinf(own.compression).any():
        return None
    deviations, chance = reference.test_as_familiar(own.vectors, _ORDINARY)
    if chance < _ORDINARY or reference.test_as_familiar(own.reembedded, level)[1] > level:
        return None
    return deviations
