"""Embedders in pixels whose costs conseal computes."""

import warnings

import numpy as np

from quintain.core.errors import require
from quintain.core.steps import Array
from quintain.tasks.stego.embedder import Embedder, Odds, room
from quintain.tasks.stego.planes import Plane

# MiPOD's change rate β solves λ·I = (1/β)·ln(1/β − 2). In the odds o = β/(1 − 2β), λ·I = −(2 + 1/o)·ln o.
_LOG_ODDS = -np.geomspace(1e-4, 60, 400)
_LOG_PRESSURE = np.log(-(2 + np.exp(-_LOG_ODDS)) * _LOG_ODDS)


class Hugo(Embedder, name="hugo"):
    """The additive bound on the change of SPAM's co-occurrences, with σ = γ = 1.

    Pevný, Filler and Bas, "Using High-Dimensional Image Models to Perform Highly Undetectable Steganography",
    2010. No Gibbs sweeps follow, so it stands in for HUGO-BD without being it.
    """

    seconds = 2.3

    def costs(self, cover: Plane) -> Array:
        return np.stack(require("conseal", "stego").hugo.compute_cost_adjusted(cover.values))


class Hill(Embedder, name="hill"):
    """A high-pass filter and two low-pass ones.

    Li, Wang, Huang and Li, "A New Cost Function for Spatial Image Steganography", ICIP 2014.
    """

    def costs(self, cover: Plane) -> Array:
        conseal = require("conseal", "stego")
        with conseal.BACKEND_RUST:
            return np.stack(conseal.hill.compute_cost_adjusted(cover.values))


class Mipod(Embedder, name="mipod"):
    """Minimises the power of the best detector under a Gaussian model of the cover.

    Sedighi, Cogranne and Fridrich, "Content-Adaptive Steganography by Minimizing Statistical Detectability",
    2016. A pixel at 0 or 255 only moves inwards, and the other pixels carry what it cannot.
    """

    seconds = 1.0

    def odds(self, cover: Plane) -> Odds:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "invalid variance in flat areas")
            fisher = require("conseal", "stego").mipod.compute_cost(cover.values)
        log_fisher, allowed = np.log(10 * fisher / np.median(fisher)), room(cover)

        def odds(multiplier: float) -> Array:
            log_odds = np.interp(log_fisher + np.log(multiplier), _LOG_PRESSURE, _LOG_ODDS)
            return np.asarray(np.exp(log_odds, dtype=np.float32) * allowed)

        return odds
