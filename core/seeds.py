"""Independent random streams, named by what they are for."""

import numpy as np
from numpy.typing import NDArray

from quintain.core.files import digest


def derive(seed: int, *names: str | int) -> int:
    """A 63-bit seed, such as `derive(seed, sample, "attack")`."""
    return int(digest([seed, *names])[:16], 16) >> 1


def stream(seed: int, *names: str | int) -> np.random.Generator:
    return np.random.default_rng(derive(seed, *names))


def mix(seeds: NDArray[np.uint64], salt: int | NDArray[np.uint64]) -> NDArray[np.uint64]:
    """New seeds from old, row by row: the `salt`-th output of SplitMix64 (Steele et al., 2014)."""
    z = seeds + (np.atleast_1d(np.uint64(salt)) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def uniform(seeds: NDArray[np.uint64]) -> NDArray[np.float64]:
    """One draw from (0, 1] per seed, without the cost of a generator for each."""
    return ((mix(seeds, 0) >> np.uint64(11)) + np.uint64(1)) * 2.0**-53
