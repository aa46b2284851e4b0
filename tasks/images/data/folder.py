"""ImageFolder trees: one folder of images per class."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from quintain.core.errors import QuintainError
from quintain.tasks.images.data.parts import PARTS, of_part
from quintain.tasks.images.data.source import EncodedReader


class FolderReader(EncodedReader):
    """`names` are the images inside `root`'s folders, relative to it."""

    def __init__(self, root: Path, names: list[str], part: str | None) -> None:
        def top(name: str) -> str | None:
            return PARTS.get(name.partition("/")[0].lower())

        if not names:
            raise QuintainError(
                "Found no data. Give a folder with a folder of images per class, Parquet files, an .npz file, "
                "or a CSV file of paths and labels."
            )
        depth = 0
        if len({top(name) for name in names} - {None}) > 1:
            names, depth = [name for name in of_part(names, top, part) if name.count("/") > 1], 1
            if not names:
                raise QuintainError(f"The folder's {part} part has no folder of images per class.")
        self.root, self.names = root, names
        self.set_labels(np.array([name.split("/")[depth] for name in names]), "the folder")

    def files(self, rows: Sequence[int]) -> Iterator[tuple[Path, str]]:
        return ((self.root / self.names[row], self.names[row]) for row in rows)
