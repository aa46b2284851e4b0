"""The `data` section of a campaign on labelled images."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from pydantic import Field

from quintain.core import seeds
from quintain.core.errors import SettingError, blame, suggest
from quintain.core.files import Fetcher
from quintain.core.spec import Spec
from quintain.tasks.images.source import Reader, Source
from quintain.tasks.images.split import Frame, Split

_SURVEYED = 64


class ImageData(Spec):
    test: Source
    """The images to attack."""
    train: Source | None = None
    """The images that trainable victims learn from."""
    limit: int | None = Field(None, ge=1)
    """How many test images to use: the first, or a seeded draw if the source is sorted by class."""
    size: int | None = Field(None, ge=1, le=4096)
    """Resize and crop to this square. By default the commonest size in the data."""

    def reader(self, fetcher: Fetcher, part: str) -> Reader:
        source: Source | None = getattr(self, part)
        if source is None:
            raise SettingError(f"data.{part}", "is missing, and a method in this campaign needs it.")
        with blame(f"data.{part}"):
            reader = source.open(fetcher)
        if not len(reader.labels) or reader.labels.min() < 0:
            raise SettingError(f"data.{part}", "needs at least one image, and labels that count from 0.")
        return reader

    def rows(self, fetcher: Fetcher, seed: int) -> list[int]:
        """The test rows to use. A larger limit only adds rows at the end."""
        labels = self.reader(fetcher, "test").labels
        order = np.arange(len(labels))
        sorted_by_class = np.count_nonzero(np.diff(labels)) < len(np.unique(labels)) < len(labels)
        if self.limit and self.limit < len(labels) and sorted_by_class:
            order = seeds.stream(seed, "rows").permutation(order)
        return [int(row) for row in order[: self.limit]]

    def frame(self, fetcher: Fetcher, part: str) -> Frame:
        """The shape that most of the data has, judged from images spread through it."""
        reader = self.reader(fetcher, part)
        rows = np.unique(np.linspace(0, len(reader.labels) - 1, _SURVEYED).astype(int)).tolist()
        found = [(image.size, image.mode) for image in reader.images(rows)]
        width, height = Counter(size for size, _ in found).most_common(1)[0][0]
        grey = all(mode in ("1", "L", "LA") for _, mode in found)
        return Frame(channels=1 if grey else 3, height=self.size or height, width=self.size or width)

    def split(self, fetcher: Fetcher, part: str, frame: Frame, classes: Sequence[str] | None) -> Split:
        """A part of the data, numbered as a victim with these class names numbers it."""
        reader = self.reader(fetcher, part)
        relabel = None
        if not reader.numbered and reader.classes:
            if classes:
                for name in reader.classes:
                    if name not in classes:
                        raise SettingError(
                            f"data.{part}", f"the victim has no class '{name}'. {suggest(name, classes)}"
                        )
                relabel = tuple(classes.index(name) for name in reader.classes)
            elif all(name.isdecimal() for name in reader.classes):
                relabel = tuple(map(int, reader.classes))
        return Split(source=getattr(self, part), frame=frame, relabel=relabel)
