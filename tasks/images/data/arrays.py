"""Images that are already arrays of the right shape and range."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from quintain.core.errors import QuintainError
from quintain.core.files import Fetcher, Files
from quintain.tasks.images.data.decoding import Picture
from quintain.tasks.images.data.source import Reader, Source


class Arrays(Source, name="arrays"):
    """Two .npy files, as `evaluate` stores the images that it is given."""

    images: Files
    """(N, C, H, W) with 1 or 3 channels: bytes, or float32 in [0, 1]."""
    labels: Files
    """(N,) whole numbers."""

    def open(self, fetcher: Fetcher) -> Reader:
        return ArrayReader(fetcher.fetch(self.images), fetcher.fetch(self.labels))


class ArrayReader(Reader):
    def __init__(self, images: Path, labels: Path) -> None:
        try:
            self._stack = np.load(images, mmap_mode="r")
            self.set_labels(np.load(labels), labels.name)
            fits = self._stack.ndim == 4 and self._stack.shape[1] in (1, 3) and len(self._stack) == len(self.labels)
        except (OSError, ValueError, EOFError, AttributeError) as error:
            raise QuintainError(f"Cannot read {images.name} and {labels.name} as .npy files: {error}") from error
        if not fits or self._stack.dtype not in (np.uint8, np.float32):
            raise QuintainError(f"{images.name} must hold bytes or float32 as (N, 1 or 3, H, W), an image per label.")

    def images(self, rows: Sequence[int]) -> Iterator[Picture]:
        for row in rows:
            values = np.array(self._stack[row])
            if values.dtype == np.uint8:
                yield Image.fromarray(values[0] if len(values) == 1 else values.transpose(1, 2, 0))
            elif values.min() >= 0 and values.max() <= 1:
                yield values
            else:
                raise QuintainError(f"Image {row} is not in [0, 1].")

    def all_grey(self, rows: Sequence[int] | None) -> bool:
        return bool(self._stack.shape[1] == 1)
