"""Covers that trained nothing, against which a user's bag is judged: is it like them, and is its score unusual?"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy import stats
from torch.nn import functional

from quintain.core import seeds
from quintain.core.steps import Array
from quintain.tasks.stego.planes import Domain
from quintain.tasks.stego.ranking.images import Images

Scorer = Callable[[Array, Array], Array]
"""A score for each bag, from the images' vectors and (bags, images) row numbers."""

_EMBEDDING_AXES = 4
_OUTLIERS = 0.005
"""The share of the reference's own images that each test of single images sets aside."""
_PROCESSED = 0.02
_OUTLIERS_ALLOWED = 0.04
_LEAST_TRACE = 4.5
_FAMILIAR_BAGS = 500
_USUAL, _FAMILIAR = 0.9, 0.998
_SHIFT_ALLOWED = 0.02
"""The squared distance between two sources' means, as a share of the variance of images, up to which they are alike."""
_PROCESSING_ALLOWED = 0.25
"""In standard deviations of single images."""
_WIDENING = 4
"""A change of source moves the score further than it moves a typical feature: this many times, in variance."""
_BATCH = 200
_ENOUGH_HIGHER = 10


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
        self._score, self._domain, self._seed = score, domain, seed
        self._compression = covers.compression, stegos.compression
        self._mean = covers.whitened.mean(0)
        self._axes = _leading_axes(stegos.whitened - covers.whitened, seed)
        self._versions = [(self._residuals(each), each.processing) for each in (covers, stegos)]
        self._most_distant = max(_upper(np.square(x).sum(1), 1 - _OUTLIERS) for x, _ in self._versions)
        self._most_processed = max(_upper(processing, 1 - _PROCESSED) for _, processing in self._versions)
        self._variance = float(np.square(self._versions[0][0]).sum(1).mean())

        typical = np.flatnonzero(~self.outlying(covers))
        photo = np.unique(photos[typical], return_inverse=True)[1]
        self._vectors, self._rows = covers.vectors, typical[photo.argsort(kind="stable")]
        self._tiles = np.bincount(photo)
        alone = score(self._vectors, typical[:, None])
        self._worst, self._worst_score = typical[alone.argmax()], alone.max()
        self._limits: dict[int, _Limits] = {}
        self._innocent: dict[tuple[int, int], Array] = {}

    def compressed_otherwise(self, images: Images) -> Array:
        """Which images have been through a JPEG compression that the covers have not."""
        if self._domain == "jpeg":
            return ~np.isin(images.compression, self._compression[0])
        return np.asarray(images.compression > max(_LEAST_TRACE, _upper(self._compression[0], 1 - _OUTLIERS)))

    def faintly_compressed(self, bag: Images) -> bool:
        """Whether traces of JPEG that are too faint to show in one small image add up over the bag."""
        if self._domain == "jpeg" or not np.isfinite(self._compression).all():
            return False
        deviations = stats.norm.ppf(_FAMILIAR) * self._chance(len(bag)) ** 0.5 + 2 * _PROCESSING_ALLOWED
        return bool(bag.compression.mean() > max(x.mean() + deviations * x.std() for x in self._compression))

    def outlying(self, images: Images) -> Array:
        distant = np.square(self._residuals(images)).sum(1) > self._most_distant
        return np.asarray(distant | (images.processing > self._most_processed))

    def too_many(self, outliers: int, images: int) -> bool:
        rate = min(0.5, _OUTLIERS_ALLOWED + 2 / len(self._vectors))
        return bool(stats.binom.sf(outliers - 1, images, rate) < 1 - _FAMILIAR)

    def shift(self, bag: Images) -> float:
        """The squared distance of its mean from the covers'."""
        return float(np.square(self._residuals(bag).mean(0)).sum())

    def _distance(self, bag: Images) -> float:
        """That, in units of what chance would give."""
        return self.shift(bag) / self._variance / self._chance(len(bag))

    def too_far(self, bag: Images) -> bool:
        return self._distance(bag) > self._limits_for(len(bag)).distance

    def too_processed(self, processing: Array) -> bool:
        """From that logit of each image in a bag: on the whole, or in the highest fifth."""
        bags = seeds.stream(self._seed, len(processing), "processing").integers(
            len(self._vectors), size=(_FAMILIAR_BAGS, len(processing))
        )
        limits = [
            np.quantile(_processing_of(x[bags]), _FAMILIAR, 1) + _PROCESSING_ALLOWED * x.std()
            for _, x in self._versions
        ]
        return bool((_processing_of(processing) > np.max(limits, 0)).any())

    def test(self, bag: Images, level: float) -> tuple[float, float]:
        """The score in standard deviations of an innocent bag's, and the chance that such a bag scores as high.

        Both are discounted by how far the bag is from the covers. Innocent bags are drawn until enough have scored
        higher, or the chance is well under `level`: Besag and Clifford, "Sequential Monte Carlo p-values", 1991.
        """
        size, score = len(bag), self._capped_score(bag)
        first = self._innocent_scores(size, 0)
        centre, excess = float(np.median(first)), max(0, self._distance(bag) - self._limits_for(size).usual_distance)
        rise = (score - centre) / (1 + _WIDENING * excess) ** 0.5
        higher = drawn = 0
        while higher < _ENOUGH_HIGHER and drawn < 4 / level:
            higher += int((self._innocent_scores(size, drawn // _BATCH) >= centre + rise).sum())
            drawn += _BATCH
        return rise / max(float(first.std()), 1e-12), (1 + higher) / (1 + drawn)

    def _capped_score(self, bag: Images) -> float:
        """Its score, with its most suspect image no worse than the most suspect cover.

        One innocent bag in about covers ÷ images holds an image beyond any cover, which no drawn bag can show.
        """
        vectors = bag.vectors.copy()
        alone = self._score(vectors, np.arange(len(bag))[:, None])
        if alone.max() > self._worst_score:
            vectors[alone.argmax()] = self._vectors[self._worst]
        return float(self._score(vectors, np.arange(len(bag))[None])[0])

    def _residuals(self, images: Images) -> Array:
        x = images.whitened - self._mean
        return np.asarray(x - x @ self._axes @ self._axes.T)

    def _chance(self, size: int) -> float:
        return 1 / size + 1 / len(self._tiles)

    def _bags(self, count: int, size: int, *names: str | int) -> Array:
        """Each is drawn from a resample of the photographs, since a user's images differ from these by chance too."""
        rng, photos = seeds.stream(self._seed, size, *names), len(self._tiles)
        resamples = rng.integers(photos, size=(count, photos), dtype=np.int32)
        chosen = np.take_along_axis(resamples, rng.integers(photos, size=(count, size)), 1)
        return np.asarray(self._rows[self._tiles.cumsum()[chosen] - 1 - rng.integers(self._tiles[chosen])])

    def _innocent_scores(self, size: int, batch: int) -> Array:
        if (size, batch) not in self._innocent:
            self._innocent[size, batch] = self._score(self._vectors, self._bags(_BATCH, size, "innocent", batch))
        return self._innocent[size, batch]

    def _limits_for(self, size: int) -> _Limits:
        if size not in self._limits:
            bags, chance = self._bags(_FAMILIAR_BAGS, size, "familiar"), self._chance(size)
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
