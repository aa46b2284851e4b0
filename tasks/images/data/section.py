"""The `data` section of a campaign on labelled images."""

import functools
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Discriminator, Field, Tag, ValidationInfo, field_validator

from quintain.core import seeds
from quintain.core.campaign import Part, Planner, share_of
from quintain.core.errors import QuintainError, SettingError, blame
from quintain.core.files import Fetcher, Files
from quintain.core.spec import Spec
from quintain.tasks.images.data.classes import classes_to_learn, implied_classes, read_class_names, relabelling
from quintain.tasks.images.data.decoding import is_grey, size_of
from quintain.tasks.images.data.source import Reader, Source
from quintain.tasks.images.data.split import Frame, Preprocessing, Split

_SURVEYED = 64
_PHOTO_SIDE, _LONGEST_SIDE = 224, 4096
_TRIED_ROWS, _TRIED_PIXELS = 1000, 2**24

_Classes = Annotated[
    Annotated[tuple[Annotated[str, Field(coerce_numbers_to_str=True)], ...], Tag("list")]
    | Annotated[Files, Tag("file")],
    Discriminator(lambda value: "list" if isinstance(value, list | tuple) else "file"),
]


class ImageData(Spec):
    multi_label: ClassVar[bool] = False

    test: Source
    """The images to attack."""
    train: Source | None = None
    """The images that trainable victims learn from."""
    validation: Source | None = None
    """The images that a search tunes on. By default half of `test`."""
    part: Part = "all"
    """`validation` and `test` choose the images that a search tunes and reports on. It sets this itself."""
    limit: int | None = Field(None, ge=1)
    """How many test images to use: the first, or a seeded draw if the source is sorted by class."""
    size: int | None = Field(None, ge=1, le=_LONGEST_SIDE)
    """Resize and crop to this square. By default the victim's own size, or else that of most images."""
    channels: Literal[1, 3] | None = None
    """By default the victim's own number, or else 1 if every image is grey."""
    classes: _Classes | None = None
    """The victim's classes in the order of its outputs: a list, a text file with one on each line, or JSON."""

    @field_validator("test", "train", "validation")
    @classmethod
    def _name_part(cls, source: Any, info: ValidationInfo) -> Any:
        return source if source is None or source.part else source.model_copy(update={"part": info.field_name})

    def source(self, part: str) -> Source:
        stand_in = part == "test" and self.part == "validation" and self.validation
        source: Source | None = stand_in or getattr(self, part)
        if source is None:
            raise SettingError(f"data.{part}", "is missing, and a method in this campaign needs it.")
        return source

    def reader(self, fetcher: Fetcher, part: str) -> Reader:
        source = self.source(part)
        with blame(f"data.{part}"):
            reader = source.open(fetcher)
        if not len(reader.labels) or reader.labels.min() < 0:
            raise SettingError(f"data.{part}", "needs at least one image, and labels that count from 0.")
        if not (reader.single or self.multi_label):
            raise SettingError(f"data.{part}", "must give every image one label, but some have several or none.")
        return reader

    def rows(self, fetcher: Fetcher, seed: int) -> list[int]:
        """The test rows to use. A larger limit only adds rows at the end."""
        reader = self.reader(fetcher, "test")
        rows = self.drawn(reader, seed)
        if reader.partial:  # All in one request, with those that planning reads first, so that they share a pack.
            reader.key([*_surveyed(reader), *rows])
        with blame("data.test"):
            _try_decoding(reader, tuple(sorted(rows[:_TRIED_ROWS])))
        return rows

    def drawn(self, reader: Reader, seed: int) -> list[int]:
        """Those rows, without having them shipped."""
        labels = reader.labels
        order = np.arange(len(labels))
        sorted_by_class = np.count_nonzero(np.diff(labels)) < len(np.unique(labels)) < len(labels)
        part = "all" if self.validation else self.part
        if sorted_by_class and (part != "all" or (self.limit and self.limit < len(labels))):
            order = seeds.stream(seed, "rows").permutation(order)
        rows = list(share_of(order.tolist(), part)[: self.limit])
        if not rows:
            raise SettingError("data.test", "needs two images to be split into a validation and a test part.")
        return rows

    def frame(self, planner: Planner, part: str) -> Frame:
        """The shape that suits the data, for a victim that has none of its own."""
        reader = self.reader(planner, part)
        with blame(f"data.{part}"):
            in_part = reader.partial and part == "test" and self.limit
            read = tuple(sorted(self.drawn(reader, planner.seed))) if in_part else None
            sizes, grey = _survey(reader)[0], _is_grey(reader, read)
        (height, width), count = Counter(sizes).most_common(1)[0]
        if self.size:
            height = width = self.size
        elif count < len(sizes):
            if 2 * count <= len(sizes):
                height = width = min(_PHOTO_SIDE, statistics.median_low(map(min, sizes)))
            planner.note(f"The {part} images differ in size, and are brought to {width}×{height}. See `data.size`.")
        if height * width > _LONGEST_SIDE**2:
            raise SettingError(f"data.{part}", f"has images of {width}×{height}, too large to attack. Set `data.size`.")
        return Frame(channels=self.channels or (1 if grey else 3), height=height, width=width)

    def frame_for(self, planner: Planner, shape: Sequence[int], preprocessing: Preprocessing) -> Frame:
        """The frame of a model with its library's preprocessing, which data that has its size has had already."""
        channels, height, width = shape
        reader = self.reader(planner, "test")
        with blame("data.test"):
            sized = set(_survey(reader)[0]) == {(height, width)}
        if sized:
            planner.note(
                f"The images are {width}×{height}, as the model takes them, so they are not resized or cropped."
            )
        return Frame(channels=channels, height=height, width=width, preprocessing=preprocessing, keeps_sized=sized)

    def listed_classes(self, fetcher: Fetcher) -> tuple[str, ...] | None:
        if not isinstance(self.classes, Files):
            return self.classes or None
        with blame("data.classes"):
            path = fetcher.fetch(self.classes)
            if path.is_dir():
                raise QuintainError("should be a list or a file, not a folder.")
            return read_class_names(path)

    def classes_to_learn(self, planner: Planner) -> tuple[str, ...] | None:
        """The outputs of a victim that is trained on `train`."""
        reader = self.reader(planner, "train")
        with blame("data.train"):
            names = self.listed_classes(planner) or classes_to_learn(reader)
        return names or self.classes_of(planner, None, lambda: int(reader.labels.max()) + 1)

    def classes_of(
        self, planner: Planner, own: tuple[str, ...] | None, outputs: Callable[[], int]
    ) -> tuple[str, ...] | None:
        """The name of each output of a victim that has its weights, where any is needed and can be known."""
        if listed := self.listed_classes(planner):
            if len(listed) != outputs():
                raise SettingError("data.classes", f"lists {len(listed)}, but the victim has {outputs()} outputs.")
            return listed
        if own:
            return own
        for part in ("train", "test") if self.train else ("test",):
            reader = self.reader(planner, part)
            if reader.numbered and reader.classes:
                return reader.classes
            if not reader.numbered:
                count = outputs()
                with blame(f"data.{part}"):
                    names = implied_classes(reader, count)
                planner.note(f"The victim's outputs are taken to be {', '.join(names[:3])}, …. See `data.classes`.")
                return names
        return None

    def split(
        self,
        planner: Planner,
        part: str,
        frame: Frame,
        classes: Sequence[str] | None,
        rows: Iterable[int] | None = None,
    ) -> Split:
        """A part of the data, numbered as a victim with these class names numbers it. Only `rows` may be loaded."""
        reader = self.reader(planner, part)
        for note in reader.notes:
            planner.note(note)
        with blame(f"data.{part}"):
            relabel = relabelling(reader, classes) if classes else None
        return Split(source=self.source(part), frame=frame, relabel=relabel).only(planner, rows)


def _surveyed(reader: Reader) -> list[int]:
    return spread_rows(len(reader.labels), _SURVEYED)


def spread_rows(images: int, count: int) -> list[int]:
    """Up to `count` rows at even distances through a source."""
    return list(np.unique(np.linspace(0, images - 1, count).astype(int)).tolist())


@functools.lru_cache(maxsize=4)
def _survey(reader: Reader) -> tuple[list[tuple[int, int]], bool]:
    """The sizes of images spread through the source, and whether those images are grey."""
    found = [(size_of(picture), is_grey(picture)) for picture in reader.images(_surveyed(reader))]
    return [size for size, _ in found], all(grey for _, grey in found)


@functools.lru_cache(maxsize=4)
def _is_grey(reader: Reader, rows: tuple[int, ...] | None) -> bool:
    """Whether the surveyed images are, and these rows or all."""
    return _survey(reader)[1] and reader.all_grey(rows)


@functools.lru_cache(maxsize=4)
def _try_decoding(reader: Reader, rows: tuple[int, ...]) -> None:
    """Find a corrupt image now, among as many as decode in a moment. A step names any that comes later."""
    pixels = 0
    for height, width in map(size_of, reader.images(rows)):
        pixels += height * width
        if pixels > _TRIED_PIXELS:
            return
