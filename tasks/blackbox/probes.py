"""What searches share: blocks of probes that fit in memory, a first fooling image, and bisection."""

from collections.abc import Callable, Generator, Iterator

import numpy as np

from quintain.core.steps import Array
from quintain.tasks.blackbox.harness.driver import Answer
from quintain.tasks.blackbox.sample import Sample

_BLOCK_VALUES = 2**21
_NOISY_STARTS = 10


def blocks(count: int, image: Array) -> Iterator[slice]:
    """`count` rows, cut so that a block of images like this one takes about 8 MB."""
    size = max(1, _BLOCK_VALUES // image.size)
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def losses(count: int, image: Array, make: Callable[[slice], Array]) -> Generator[Array, Answer, Array]:
    """The losses of `count` candidates, which `make` builds a block at a time."""
    found = []
    for rows in blocks(count, image):
        found.append((yield make(rows)).loss)
    return np.concatenate(found)


def signs(rng: np.random.Generator, *shape: int) -> Array:
    """Fair draws of ±1, at a bit of randomness each."""
    count = int(np.prod(shape))
    bits = np.unpackbits(rng.integers(256, size=-(-count // 8), dtype=np.uint8), count=count)
    return (2 * bits.view(np.int8) - 1).astype(np.float32).reshape(shape)


def fooling_start(sample: Sample) -> Generator[Array, Answer, Array]:
    """Any image (1, C, H, W) that fools the model, however far away: noise, or one of the goal's class."""

    def noise() -> Array:
        return sample.rng.random(sample.image.shape, np.float32)

    def guesses() -> Iterator[Array]:
        if sample.target is None:
            yield from (noise() for _ in range(_NOISY_STARTS))
        exemplars = sample.exemplars()
        if sample.target is not None and not len(exemplars):
            raise ValueError(f"data.test has no image of the target class {sample.target} to start from")
        yield from exemplars
        while True:
            yield noise()

    for guess in guesses():
        if (yield guess[None]).fooled[0]:
            break
    return guess[None]


def bisect(path: Callable[[float], Array], far: float, tolerance: float) -> Generator[Array, Answer, float]:
    """The least t, within `tolerance`, at which `path(t)` fools the model. `path(far)` must; `path(0)` must not."""
    near = 0.0
    while far - near > tolerance:
        middle = (near + far) / 2
        if (yield path(middle)).fooled[0]:
            far = middle
        else:
            near = middle
    return far
