"""A source as one victim sees it: arrays of one shape, with the victim's class numbers."""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
from PIL import Image

from quintain.core.files import Fetcher
from quintain.core.spec import Spec
from quintain.core.steps import Array
from quintain.tasks.images.source import Source


class Frame(Spec):
    """The shape of a victim's input, and how other images are brought to it."""

    channels: Literal[1, 3]
    height: int
    width: int
    crop: float = 1.0
    """The share of each side that is kept after resizing."""

    def fit(self, image: Image.Image) -> Array:
        """The image as (C, H, W) bytes: resized to cover the frame, then cropped at the centre."""
        image = image.convert("L" if self.channels == 1 else "RGB")
        if image.size != (self.width, self.height):
            scale = self.crop * min(image.width / self.width, image.height / self.height)
            left, top = (image.width - scale * self.width) / 2, (image.height - scale * self.height) / 2
            box = (
                max(left, 0),
                max(top, 0),
                min(image.width - left, image.width),
                min(image.height - top, image.height),
            )
            image = image.resize((self.width, self.height), Image.Resampling.BICUBIC, box)
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


class Split(Spec):
    source: Source
    frame: Frame
    relabel: tuple[int, ...] | None = None
    """The victim's number for each of the source's labels, where they differ."""

    def labels(self, fetcher: Fetcher) -> Array:
        labels = self.source.open(fetcher).labels
        return labels if self.relabel is None else np.asarray(self.relabel)[labels]

    def pixels(self, fetcher: Fetcher, rows: Sequence[int]) -> Iterator[Array]:
        """(C, H, W) bytes for rows in ascending order."""
        return map(self.frame.fit, self.source.open(fetcher).images(rows))

    def load(self, fetcher: Fetcher, rows: Sequence[int]) -> tuple[Array, Array]:
        """Images as (N, C, H, W) floats in [0, 1], and their labels, for rows in any order."""
        unique, back = np.unique(rows, return_inverse=True)
        images = np.stack(list(self.pixels(fetcher, unique.tolist())))[back]
        return np.ascontiguousarray(images, np.float32) / 255, self.labels(fetcher)[list(rows)]
