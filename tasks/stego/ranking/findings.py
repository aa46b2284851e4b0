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


def examine(
    images: Images, rows: Array, references: Sequence[Reference], score: Scorer, users: int, false_alarms: float
) -> Finding:
    """Judge the user who has these rows of `images`, against the source that is nearest to theirs."""
    own = images[rows]
    reference = min(references, key=lambda each: each.shift(own))
    compressed = reference.compressed_otherwise(own)
    if compressed.mean() > 0.5 or reference.faintly_compressed(own[~compressed]):
        return Finding("unfamiliar", "its images were compressed as JPEG in a way that the covers were not")
    outlying = reference.outlying(own) & ~compressed
    count, kept = int((~compressed).sum()), ~(compressed | outlying)
    if not kept.any() or reference.too_many(int(outlying.sum()), count):
        return Finding("unfamiliar", "too many of its images are unlike any cover")
    if reference.too_processed(own.processing[~compressed]):
        return Finding("unfamiliar", "its images are noisier than the covers, or were edited")
    bag, rows = own[kept], rows[kept]
    if reference.too_far(bag):
        return Finding("unfamiliar", "its images come from another source than the covers")
    found = float(score(images.vectors, rows[None])[0])
    if count < FEWEST_IMAGES:
        return Finding("no evidence", f"it has under {FEWEST_IMAGES} images to judge", rows, found)
    deviations, chance = reference.test(bag, false_alarms / users / _MARGIN)
    p_value = min(1, chance * users * _MARGIN)
    return Finding("suspect" if p_value <= false_alarms else "no evidence", "", rows, found, deviations, p_value)
