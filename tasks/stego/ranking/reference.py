"""Covers that trained nothing, against which a user's bag is judged: is it like them?"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import stats
from torch.nn import functional

from quintain.core import seeds
from quintain.core.steps import Array
from quintain.tasks.stego.planes import Domain
from quintain.tasks.stego.ranking.images import Images
from quintain.tasks.stego.ranking.innocent import InnocentBags, Scorer

_EMBEDDING_AXES = 4
_OUTLIERS, _PROCESSED = 0.005, 0.02
"""The shares of the reference's own images that are set aside: as too distant or compressed, and as processed."""
_OUTLIERS_ALLOWED = 0.04
"""The share of a user's images that may be expected to be."""
_LEAST_TRACE = 4.5
"""Chance seldom gives a `jpeg_trace` above this."""
_BAGS = 500
_USUAL, _FAMILIAR = 0.9, 0.998
"""Quantiles of that many bags: from the first a score is discounted, and beyond the second a bag is unfamiliar."""
_SHIFT_ALLOWED = 0.02
"""The squared distance between two sources' means, as a share of the variance of images, up to which they are alike."""
_DRIFT_ALLOWED = 0.25
"""The same for one measure of the images, in its standard deviations."""
_WIDENING = 4
"""A change of source moves the score further than it moves a typical feature: this many times, in variance."""


@dataclass(frozen=True)
class _Limits:
    """For bags of one size."""

    usual_distance: float
    distance: float


class Reference:
    """The covers of one source, and their stego versions at the largest payload of training.

    Embedding must not make a user unfamiliar. So distances leave out the few axes along which it moves the features,
    and each limit is the wider of those that covers and stego images need.
    """

    def __init__(self, covers: Images, stegos: Images, photos: Array, domain: Domain, score: Scorer, seed: int) -> None:
        self._covers, self.domain, self._seed = len(covers), domain, seed
        self._compression = covers.compression, stegos.compression
        self._mean = covers.whitened.mean(0)
        self._axes = _leading_axes(stegos.whitened - covers.whitened, seed)
        self._versions = [(self._residuals(each), each.processing) for each in (covers, stegos)]
        self._most_distant = max(_upper(np.square(x).sum(1), 1 - _OUTLIERS) for x, _ in self._versions)
        self._most_processed = max(_upper(processing, 1 - _PROCESSED) for _, processing in self._versions)
        self._variance = float(np.square(self._versions[0][0]).sum(1).mean())
        self._innocent = InnocentBags(covers.vectors, np.flatnonzero(~self.outlying(covers)), photos, score, seed)
        self._limits: dict[int, _Limits] = {}

    def compressed_otherwise(self, images: Images) -> Array:
        """Which images have been through a JPEG compression that the covers have not."""
        if self.domain == "jpeg":
            return ~np.isin(images.compression, self._compression[0])
        return np.asarray(images.compression > max(_LEAST_TRACE, _upper(self._compression[0], 1 - _OUTLIERS)))

    def faintly_compressed(self, bag: Images) -> bool:
        """Whether traces of JPEG that are too faint to show in one small image add up over the bag."""
        if self.domain == "jpeg" or not np.isfinite(self._compression).all():
            return False
        deviations = stats.norm.ppf(_FAMILIAR) * self._innocent.chance(len(bag)) ** 0.5 + 2 * _DRIFT_ALLOWED
        return bool(bag.compression.mean() > max(x.mean() + deviations * x.std() for x in self._compression))

    def outlying(self, images: Images) -> Array:
        distant = np.square(self._residuals(images)).sum(1) > self._most_distant
        return np.asarray(distant | (images.processing > self._most_processed))

    def too_many(self, outliers: int, images: int) -> bool:
        rate = min(0.5, _OUTLIERS_ALLOWED + 2 / self._covers)
        return bool(stats.binom.sf(outliers - 1, images, rate) < 1 - _FAMILIAR)

    def shift(self, bag: Images) -> float:
        """The squared distance of its mean from the covers'."""
        return float(np.square(self._residuals(bag).mean(0)).sum())

    def _distance(self, bag: Images) -> float:
        """That, in units of what chance would give."""
        return self.shift(bag) / self._variance / self._innocent.chance(len(bag))

    def too_far(self, bag: Images) -> bool:
        return self._distance(bag) > self._limits_for(len(bag)).distance

    def too_processed(self, processing: Array) -> bool:
        """From the `processing` of each image in a bag: on the whole, or in the highest fifth."""
        size = len(processing)
        bags = seeds.stream(self._seed, size, "processing").integers(self._covers, size=(_BAGS, size))
        limits = [
            np.quantile(_processing_of(x[bags]), _FAMILIAR, 1) + _DRIFT_ALLOWED * x.std() for _, x in self._versions
        ]
        return bool((_processing_of(processing) > np.max(limits, 0)).any())

    def test(self, bag: Images, level: float) -> tuple[float, float]:
        """As `InnocentBags.test`, allowing for how far the bag is from the covers."""
        excess = max(0, self._distance(bag) - self._limits_for(len(bag)).usual_distance)
        return self._innocent.test(bag.vectors, (1 + _WIDENING * excess) ** 0.5, level)

    def test_as_familiar(self, vectors: Array, level: float) -> tuple[float, float]:
        """As `InnocentBags.test`, with no allowance. Its chance is no evidence against a bag of another source."""
        return self._innocent.test(vectors, 1, level)

    def _residuals(self, images: Images) -> Array:
        x = images.whitened - self._mean
        return np.asarray(x - x @ self._axes @ self._axes.T)

    def _limits_for(self, size: int) -> _Limits:
        if size not in self._limits:
            bags, chance = self._innocent.draw(_BAGS, size, "familiar"), self._innocent.chance(size)
            means = (functional.embedding_bag(torch.from_numpy(bags), torch.from_numpy(x)) for x, _ in self._versions)
            distances = [each.square().sum(1).numpy() / self._variance / chance for each in means]
            self._limits[size] = _Limits(
                usual_distance=max(_upper(each, _USUAL) for each in distances),
                distance=max(_upper(each, _FAMILIAR) for each in distances) + _SHIFT_ALLOWED / chance,
            )
        return self._limits[size]


def _upper(values: Array, share: float) -> float:
    return float(np.quantile(values, share, method="higher"))


def _processing_of(bags: Array) -> Array:
    return np.stack([bags.mean(-1), np.sort(bags)[..., -max(1, bags.shape[-1] // 5) :].mean(-1)])


def _leading_axes(changes: Array, seed: int) -> Array:
    """(features, axes), by subspace iteration."""
    count = min(_EMBEDDING_AXES, changes.shape[1] // 2)
    axes = seeds.stream(seed, "axes").standard_normal((changes.shape[1], count), np.float32)
    for _ in range(8):
        axes = np.linalg.qr(changes.T @ (changes @ axes))[0]
    return axes
