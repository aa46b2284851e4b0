"""Bags of innocent images, and how they score."""

from collections.abc import Callable

import numpy as np

from quintain.core import seeds
from quintain.core.steps import Array

Scorer = Callable[[Array, Array], Array]
"""A score for each bag, from the images' vectors and (bags, images) row numbers."""

_BATCH = 200
_ENOUGH_HIGHER = 10


class InnocentBags:
    """Drawn from some `rows` of the covers that trained nothing."""

    def __init__(self, vectors: Array, rows: Array, photos: Array, score: Scorer, seed: int) -> None:
        self._vectors, self._score, self._seed = vectors, score, seed
        photo = np.unique(photos[rows], return_inverse=True)[1]
        self._rows, self._tiles = rows[photo.argsort(kind="stable")], np.bincount(photo)
        alone = score(vectors, rows[:, None])
        self._worst, self._worst_score = rows[alone.argmax()], alone.max()
        self._scores: dict[tuple[int, int], Array] = {}

    def chance(self, size: int) -> float:
        """The variance of a bag's mean less the covers', in units of one image's."""
        return 1 / size + 1 / len(self._tiles)

    def draw(self, count: int, size: int, *names: str | int) -> Array:
        """Each is drawn from a resample of the photographs, since a user's images differ from these by chance too."""
        rng, photos = seeds.stream(self._seed, size, *names), len(self._tiles)
        resamples = rng.integers(photos, size=(count, photos), dtype=np.int32)
        chosen = np.take_along_axis(resamples, rng.integers(photos, size=(count, size)), 1)
        return np.asarray(self._rows[self._tiles.cumsum()[chosen] - 1 - rng.integers(self._tiles[chosen])])

    def test(self, bag: Array, widening: float, level: float) -> tuple[float, float]:
        """A bag's score in standard deviations of an innocent one's, and the chance that such a bag scores as high.

        Innocent scores are spread `widening` times as far. They are drawn until enough have been higher, or the
        chance is well under `level`: Besag and Clifford, "Sequential Monte Carlo p-values", 1991.
        """
        first = self._batch(len(bag), 0)
        centre = float(np.median(first))
        rise = (self._capped_score(bag) - centre) / widening
        higher = drawn = 0
        while higher < _ENOUGH_HIGHER and drawn < 4 / level:
            higher += int((self._batch(len(bag), drawn // _BATCH) >= centre + rise).sum())
            drawn += _BATCH
        return rise / max(float(first.std()), 1e-12), (1 + higher) / (1 + drawn)

    def _capped_score(self, bag: Array) -> float:
        """Its score, with its most suspect image no worse than the most suspect cover.

        One innocent bag in about covers ÷ images holds an image beyond any cover, which no drawn bag can show.
        """
        bag, rows = bag.copy(), np.arange(len(bag))
        alone = self._score(bag, rows[:, None])
        if alone.max() > self._worst_score:
            bag[alone.argmax()] = self._vectors[self._worst]
        return float(self._score(bag, rows[None])[0])

    def _batch(self, size: int, number: int) -> Array:
        if (size, number) not in self._scores:
            self._scores[size, number] = self._score(self._vectors, self.draw(_BATCH, size, "innocent", number))
        return self._scores[size, number]
