"""DCTR."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field

from quintain.core.spec import Number
from quintain.core.steps import Array
from quintain.tasks.stego.extractor import Extractor
from quintain.tasks.stego.planes import DCT, Plane

_BINS = 5
_PHASES = 25
_HALF = 0.5 + 1e-9
"""Residuals on the JPEG grid are often exactly half a step, and must not be rounded by their last bit."""


class Dctr(Extractor, name="dctr"):
    """8,000 histogram bins of the undecimated DCT, by mode and by position in the JPEG grid.

    Holub and Fridrich, "Low-Complexity Features for JPEG Steganalysis Using Undecimated DCT", 2015. Two passes
    of one-dimensional filters give sealwatch's features, except that exact halves always round up.
    """

    frequencies = True
    seconds = 0.4

    step: Number = Field(3.2, gt=0)
    """The quantisation step of residuals. The paper takes 8·(2 − quality/50), which is 3.2 at quality 80."""

    def features(self, plane: Plane) -> Array:
        across = DCT @ sliding_window_view((plane.levels() - 128) / self.step, 8, axis=1).swapaxes(1, 2)
        across = across.swapaxes(0, 1).copy()  # (mode, H, W − 7)
        # Positions that mirror each other in a block share a histogram.
        y, x = (np.minimum(np.arange(length - 7) % 8, -np.arange(length - 7) % 8) for length in plane.size)
        first_bin = (_BINS * (5 * y[:, None, None] + x + _PHASES * np.arange(8)[:, None])).astype(np.int16)
        counts = []
        for rows in across:
            residuals = DCT @ sliding_window_view(rows, 8, axis=0).swapaxes(1, 2)  # (H − 7, mode, W − 7)
            bins = np.minimum(abs(residuals) + _HALF, _BINS - 1).astype(np.int16) + first_bin
            counts.append(np.bincount(bins.ravel(), minlength=8 * _PHASES * _BINS).reshape(8, _PHASES, _BINS))
        histograms = np.stack(counts, axis=1)
        return np.ravel(histograms / histograms.sum(-1, keepdims=True))
