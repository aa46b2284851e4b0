"""Embedders in JPEG coefficients that conseal computes. Payloads are in bits per non-zero AC coefficient."""

import numpy as np

from quintain.core.errors import require
from quintain.core.steps import Array
from quintain.tasks.stego.embedder import Embedder, Sender
from quintain.tasks.stego.planes import Plane


class Uerd(Embedder, name="uerd"):
    """A coefficient's quantisation step over the energy around its block.

    Guo, Ni, Su, Tang and Shi, "Using Statistical Image Model for JPEG Steganography: Uniform Embedding
    Revisited", 2015.
    """

    domain = "jpeg"

    def costs(self, cover: Plane) -> Array:
        return np.stack(require("conseal", "stego").uerd.compute_cost_adjusted(cover.values, cover.table))


class NsF5(Embedder, name="nsf5"):
    """Moves random non-zero AC coefficients toward zero.

    Fridrich, Pevný and Kodovský, "Statistically Undetectable JPEG Steganography", 2007.
    """

    domain = "jpeg"

    def prepare(self, cover: Plane) -> Sender:
        simulate = require("conseal", "stego").nsF5.simulate_single_channel
        return lambda payload, rng: simulate(cover.values, payload, seed=int(rng.integers(2**32))) - cover.values
