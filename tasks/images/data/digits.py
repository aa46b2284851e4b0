"""A data set that needs no download."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from quintain.core.files import Fetcher
from quintain.tasks.images.data.decoding import Picture
from quintain.tasks.images.data.source import Reader, Source

_PARTS = {"train": slice(1200), "validation": slice(1200, 1400), "test": slice(1400, None)}


class Digits(Source, name="digits"):
    """scikit-learn's 8×8 handwritten digits, for a first run: 1,200 to train on, 200 to validate and 397 to test.

    Alpaydin and Kaynak, "Optical Recognition of Handwritten Digits", UCI Machine Learning Repository.
    """

    def open(self, fetcher: Fetcher) -> Reader:
        return _open(self.part or "test")


class _DigitsReader(Reader):
    def __init__(self, part: str) -> None:
        from sklearn.datasets import load_digits

        digits = load_digits()
        self._pixels = (digits.images[_PARTS[part]] * 255 / 16).astype(np.uint8)
        self.set_labels(digits.target[_PARTS[part]], "digits")

    def images(self, rows: Sequence[int]) -> Iterator[Picture]:
        return (Image.fromarray(self._pixels[row]) for row in rows)


_open = functools.cache(_DigitsReader)
