"""Costs from Daubechies-8 residuals. They equal conseal's, but apply each filter along rows and then columns."""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

from quintain.core.errors import require
from quintain.core.steps import Array
from quintain.tasks.stego.embedder import Embedder
from quintain.tasks.stego.planes import DCT, Plane

_REACH = 15


@functools.cache
def _bank() -> list[tuple[Array, Array]]:
    """The vertical and horizontal factors of the filters LH, HL and HH."""
    (high, low), _ = require("conseal", "stego").tools.spatial.daubechies8()
    return [(low, high), (high, low), (high, high)]


def _correlate(image: Array, vertical: Array, horizontal: Array) -> Array:
    """Where the 16×16 filter fits whole."""
    rows = ndimage.correlate1d(image, horizontal, axis=1)[:, 8:-7]
    both: Array = ndimage.correlate1d(rows, vertical, axis=0)[8:-7]
    return both


def _residuals(cover: Plane) -> list[tuple[Array, Array, Array]]:
    """For each filter, the size of every residual that a pixel touches, and the sizes of the filter's factors."""
    padded = np.pad(cover.levels(), _REACH, "symmetric")
    return [(abs(_correlate(padded, v[::-1], h[::-1])), abs(v), abs(h)) for v, h in _bank()]


class SUniward(Embedder, name="s-uniward"):
    """The relative change of directional wavelet residuals, with σ = 1.

    Holub, Fridrich and Denemark, "Universal Distortion Function for Steganography in an Arbitrary Domain", 2014.
    """

    def costs(self, cover: Plane) -> Array:
        return np.asarray(sum(_correlate(1 / (size + 1), v, h) for size, v, h in _residuals(cover)))


class Wow(Embedder, name="wow"):
    """Cheap only where the image is unpredictable in every direction.

    Holub and Fridrich, "Designing Steganographic Distortion Using Directional Filters", WIFS 2012.
    """

    def costs(self, cover: Plane) -> Array:
        return np.asarray(sum(1 / np.maximum(_correlate(*residual), 1e-16) for residual in _residuals(cover)))


class JUniward(Embedder, name="j-uniward"):
    """UNIWARD on JPEG coefficients, with σ = 2⁻⁶. Payloads are in bits per non-zero AC coefficient.

    Holub, Fridrich and Denemark, 2014. As in their own code, each block's window of residuals is one pixel off.
    """

    domain = "jpeg"

    def costs(self, cover: Plane) -> Array:
        assert cover.table is not None
        padded = np.pad(cover.pixels().astype(np.float64), (_REACH - 1, _REACH + 1), "symmetric")
        total = np.zeros(cover.values.shape)
        for v, h in _bank():
            windows = sliding_window_view(1 / (abs(_correlate(padded, v, h)) + 2**-6), (23, 23))[::8, ::8]
            down, across = (abs(np.array([np.correlate(wave, taps, "full") for wave in DCT])) for taps in (v, h))
            total += down @ windows @ across.T
        return np.asarray(total * cover.table)
