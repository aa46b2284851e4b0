"""PEV-274."""

import numpy as np
from PIL import Image

from quintain.core.steps import Array
from quintain.tasks.stego.extractor import Extractor
from quintain.tasks.stego.planes import Plane, compress

_LOW_MODES = ((0, 1), (1, 0), (2, 0), (1, 1), (0, 2))
_DUAL_MODES = ((1, 0), (2, 0), (3, 0), (0, 1), (1, 1), (2, 1), (0, 2), (1, 2), (0, 3))


class Pev(Extractor, name="pev"):
    """193 statistics of DCT coefficients and 81 Markov features, less those of a cropped and recompressed copy.

    Pevný and Fridrich, "Merging Markov and DCT Features for Multi-Class JPEG Steganalysis", 2007. Counts are
    divided by the image's size. It has not been compared with the authors' own extractor.
    """

    jpeg_only = True
    seconds = 0.2

    def features(self, plane: Plane) -> Array:
        assert plane.table is not None
        calibrated = compress(Image.fromarray(plane.pixels()[4:, 4:]), plane.table)
        return np.asarray(statistics(plane) - statistics(calibrated))


def statistics(plane: Plane) -> Array:
    d = plane.values.astype(np.int64)
    levels = np.arange(-5, 6)

    def histogram(values: Array) -> Array:
        return np.bincount(values.ravel().clip(-6, 6) + 6, minlength=13)[1:-1] / values.size

    dual = np.stack([(d[:, :, i, j, None] == levels).sum(axis=(0, 1)) for i, j in _DUAL_MODES])
    dual = dual / np.maximum(1, histogram(d) * d.size)

    first, second = (
        np.concatenate([d[a].ravel(), d[:, a].ravel()]) for a in (slice(None, -1), slice(1, None))
    )  # The same mode in neighbouring blocks.
    x = plane.pixels().astype(np.int64)
    seams = abs(np.concatenate([(x[7:-1:8] - x[8::8]).ravel(), (x[:, 7:-1:8] - x[:, 8::8]).ravel()]))
    together = _joint(first.clip(-3, 3) + 3, second.clip(-3, 3) + 3, 7)[1:-1, 1:-1] / len(first)

    f = abs(d).swapaxes(1, 2).reshape(plane.size)
    triples = (
        (f[:, :-2], f[:, 1:-1], f[:, 2:]),
        (f[:-2], f[1:-1], f[2:]),
        (f[:-2, :-2], f[1:-1, 1:-1], f[2:, 2:]),
        (f[2:, :-2], f[1:-1, 1:-1], f[:-2, 2:]),
    )
    steps = [_joint((a - b).clip(-5, 5) + 5, (b - c).clip(-5, 5) + 5, 11) for a, b, c in triples]
    markov = np.mean([each / np.maximum(1, each.sum(axis=1, keepdims=True)) for each in steps], axis=0)[1:-1, 1:-1]

    histograms = [histogram(d), *(histogram(d[:, :, i, j]) for i, j in _LOW_MODES)]
    variation_and_blockiness = [64 * abs(first - second).mean(), seams.mean(), (seams**2).mean()]
    return np.concatenate([*histograms, dual.ravel(), variation_and_blockiness, together.ravel(), markov.ravel()])


def _joint(first: Array, second: Array, levels: int) -> Array:
    return np.bincount((first * levels + second).ravel(), minlength=levels**2).reshape(levels, levels)
