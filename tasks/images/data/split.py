"""A source as one victim sees it: arrays of one shape, with the victim's class numbers."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Literal

import numpy as np
from PIL import Image
from pydantic import BeforeValidator, Field

from quintain.core.errors import QuintainError
from quintain.core.files import Fetcher
from quintain.core.spec import Method, Number, Spec
from quintain.core.steps import Array, Context
from quintain.tasks.images.data.decoding import Picture, size_of, to_image
from quintain.tasks.images.data.source import Source

_PerChannel = BeforeValidator(lambda value: [value] if isinstance(value, str | int | float) else value)
Mean = Annotated[tuple[Number, ...] | None, _PerChannel]
Std = Annotated[tuple[Annotated[Number, Field(gt=0)], ...] | None, _PerChannel]

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


class Preprocessing(Method):
    """A library's own way of bringing a photograph to a model's size, without its normalisation."""

    kind = "preprocessing"

    def apply(self, image: Image.Image, fetcher: Fetcher) -> Picture:
        raise NotImplementedError


class Frame(Spec):
    """The shape of a victim's input, and how other images are brought to it."""

    channels: Literal[1, 3]
    height: int
    width: int
    preprocessing: Preprocessing | None = None
    """The resizing of the model's own library. Otherwise an image is resized to cover the frame, and cropped."""
    keeps_sized: bool = True
    """Whether an image that has this size is taken to be preprocessed already."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    def fit(self, picture: Picture, fetcher: Fetcher) -> Array:
        """The picture as (C, H, W), in bytes or floats as it came. Transparency is dropped, as torchvision does."""
        if self.preprocessing and not (self.keeps_sized and size_of(picture) == (self.height, self.width)):
            picture = self.preprocessing.apply(self._converted(picture), fetcher)
        if isinstance(picture, np.ndarray):
            planes = np.tensordot(_LUMA, picture, 1)[None] if len(picture) > self.channels else picture
            fitted = np.stack([self._resize(Image.fromarray(plane)) for plane in planes]).clip(0, 1)
            return np.broadcast_to(fitted, (self.channels, self.height, self.width))
        return np.atleast_3d(self._resize(self._converted(picture))).transpose(2, 0, 1)

    def _converted(self, picture: Picture) -> Image.Image:
        image = to_image(picture) if isinstance(picture, np.ndarray) else picture
        return (image.convert("RGBA") if image.mode == "P" else image).convert("L" if self.channels == 1 else "RGB")

    def _resize(self, image: Image.Image) -> Array:
        """Resized to cover the frame, then cropped at the centre."""
        width, height = image.size
        if (width, height) != (self.width, self.height):
            scale = min(width / self.width, height / self.height)
            left, top = max(0, (width - scale * self.width) / 2), max(0, (height - scale * self.height) / 2)
            box = (left, top, width - left, height - top)
            image = image.resize((self.width, self.height), Image.Resampling.BICUBIC, box)
        return np.asarray(image)


class Split(Spec):
    source: Source
    frame: Frame
    relabel: tuple[int, ...] | None = None
    """The victim's number for each of the source's labels, where they differ."""
    rows: tuple[int, ...] | None = None
    """The only images that are shipped for a step and are in its key, if not all are."""

    def only(self, planner: Fetcher, rows: Iterable[int] | None) -> "Split":
        """For a step that reads the labels and these images, which may be any of the source's. None means all."""
        if not (reader := self.source.open(planner)).partial:
            return self
        wanted = None if rows is None else list(dict.fromkeys(map(int, rows)))
        if wanted is not None:
            reader.key(wanted)  # They are packed in the order in which they are asked for.
        own = None if wanted is None or len(wanted) == len(reader.labels) else tuple(sorted(wanted))
        return self.model_copy(update={"source": self.source.keyed(reader.key(own)), "rows": own})

    def labels(self, fetcher: Fetcher) -> Array:
        labels = self.source.open(fetcher).labels
        return labels if self.relabel is None else np.asarray(self.relabel)[labels]

    def label_sets(self, fetcher: Fetcher, classes: int) -> Array:
        """(images, classes) booleans, whether the source gives each image one label or several."""
        reader = self.source.open(fetcher)
        rows, labels = (np.arange(len(reader.labels)), reader.labels) if reader.sets is None else reader.sets.nonzero()
        sets = np.zeros((len(reader.labels), classes), bool)
        sets[rows, labels if self.relabel is None else np.asarray(self.relabel)[labels]] = True
        return sets

    def class_count(self, fetcher: Fetcher) -> int:
        """One more than the highest label."""
        present = self.source.open(fetcher).present
        return int((present if self.relabel is None else np.asarray(self.relabel)[present]).max(initial=0)) + 1

    def _fitted(self, fetcher: Fetcher, rows: Sequence[int]) -> Iterator[Array]:
        if self.rows is not None and (others := set(rows).difference(self.rows)):
            raise QuintainError(f"A step read image {min(others)}, which its plan had not asked for. See `Split.only`.")
        return (self.frame.fit(picture, fetcher) for picture in self.source.open(fetcher).images(rows))

    def pixels(self, fetcher: Fetcher, rows: Sequence[int]) -> Iterator[Array]:
        """(C, H, W) bytes for rows in ascending order."""
        return (x if x.dtype == np.uint8 else (x * 255).round().astype(np.uint8) for x in self._fitted(fetcher, rows))

    def decoded(self, context: Context, count: int | None = None) -> np.memmap:
        """The bytes of the first images, or of all, decoded once into a file that the system pages in and out."""
        rows = range(len(self.labels(context)))[:count]
        with tempfile.TemporaryFile() as file:
            for image in self.pixels(context, rows):
                file.write(image.tobytes())
                context.progress(0)
            file.flush()
            return np.memmap(file, np.uint8, "r", shape=(len(rows), *self.frame.shape))

    def load(self, fetcher: Fetcher, rows: Sequence[int]) -> tuple[Array, Array]:
        """Images as (N, C, H, W) floats in [0, 1], and their labels, for rows in any order."""
        unique, back = np.unique(rows, return_inverse=True)
        images = np.empty((len(unique), *self.frame.shape), np.float32)
        for image, x in zip(images, self._fitted(fetcher, unique.tolist()), strict=True):
            np.divide(x, np.float32(255 if x.dtype == np.uint8 else 1), out=image)
        return images if np.array_equal(unique, rows) else images[back], self.labels(fetcher)[list(rows)]
