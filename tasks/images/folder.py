"""ImageFolder trees: one folder of images per class."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from quintain.core.errors import QuintainError
from quintain.tasks.images.source import Reader, decode

SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}


class FolderReader(Reader):
    numbered = False

    def __init__(self, root: Path, paths: list[Path]) -> None:
        self.root = root
        self.names = [path.relative_to(root) for path in paths if path.suffix.lower() in SUFFIXES]
        self.names = [name for name in self.names if len(name.parts) > 1]
        if not self.names:
            raise QuintainError("Found no data. Give Parquet files, or a folder with a folder of images per class.")
        classes, self.labels = np.unique([name.parts[0] for name in self.names], return_inverse=True)
        self.classes = tuple(classes.tolist())

    def images(self, rows: Sequence[int]) -> Iterator[Image.Image]:
        for row in rows:
            yield decode(self.root / self.names[row], str(self.names[row]))
