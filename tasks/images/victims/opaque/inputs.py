"""How a model outside torch takes its images."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, Self

import numpy as np

from quintain.core.errors import QuintainError
from quintain.core.spec import Spec
from quintain.core.steps import Array
from quintain.tasks.images.data.split import Frame

Layout = Literal["nchw", "nhwc"]
Dtype = Literal["float32", "float16", "float64", "uint8", "int32", "int64"]


class Input(Spec):
    """A model's input tensor."""

    name: str
    dtype: Dtype
    """A tensor of integers takes pixels in 0..255."""
    frame: Frame
    channels_last: bool
    shape: tuple[int, ...]
    """Of one image."""
    fixed: int | None = None
    """The size of every batch, if the model takes no other; 0 if it has no axis for the batch."""

    @property
    def integers(self) -> bool:
        return "int" in self.dtype

    @classmethod
    def declared(cls, name: str, dtype: str, sizes: Sequence[int | None], frame: Frame, layout: Layout | None) -> Self:
        """The input that a model declares. `frame` gives whatever sizes it leaves free."""
        if dtype not in Dtype.__args__:  # type: ignore[attr-defined]
            raise QuintainError(f"The model's input '{name}' is of the type {dtype}, which cannot hold an image.")
        batched = len(sizes) in (2, 4) or (len(sizes) == 3 and sizes[0] is None)
        image = list(sizes[batched:])
        if len(image) == 3 and not layout:
            first, last = (size in (1, 3) for size in (image[0], image[2]))
            layout = "nhwc" if last and not first else "nchw"
        channels_last = layout == "nhwc"
        if len(image) == 1:
            shape = [math.prod(frame.shape)]
            if image[0] not in (None, shape[0]):
                raise QuintainError(
                    f"The model takes {image[0]} values in a row, and an image has {shape[0]}. "
                    "See `data.size` and `data.channels`."
                )
        else:
            planes = [1, *image] if len(image) == 2 else [image[-1], *image[:-1]] if channels_last else image
            if len(planes) != 3 or planes[0] not in (None, 1, 3):
                raise QuintainError(f"The model's input '{name}' has the shape {list(sizes)}, which is no image's.")
            frame = frame.replace(
                **{key: size for key, size in zip(("channels", "height", "width"), planes, strict=True) if size}
            )
            shape = [*frame.shape[1:], frame.channels] if channels_last else list(frame.shape[-len(image) :])
        fixed = sizes[0] if batched else 0
        return cls(name=name, dtype=dtype, frame=frame, channels_last=channels_last, shape=shape, fixed=fixed)

    @classmethod
    def possible(cls, name: str, dtype: str, frame: Frame, layout: Layout | None) -> Iterator[Self]:
        """The inputs that a model which declares none may have, the commonest first."""
        for each in [layout] if layout else ("nchw", "nhwc"):
            yield cls.declared(name, dtype, [None] * 4, frame, each)
        if frame.channels == 1:
            yield cls.declared(name, dtype, [None] * 3, frame, layout)
        yield cls.declared(name, dtype, [None] * 2, frame, layout)

    def tensor(self, images: Array) -> Array:
        """One call's worth of images (N, C, H, W). A batch of a fixed size is filled up with its last image."""
        if self.fixed and len(images) < self.fixed:
            images = images[np.arange(self.fixed).clip(max=len(images) - 1)]
        images = images.transpose(0, 2, 3, 1) if self.channels_last else images
        values = np.ascontiguousarray(np.rint(images * 255) if self.integers else images, self.dtype)
        return values.reshape(self.shape if self.fixed == 0 else (-1, *self.shape))

    def split(self, images: Array, most: int) -> list[Array]:
        """The images of each call."""
        size = most if self.fixed is None else max(1, self.fixed)
        return [images[start : start + size] for start in range(0, len(images), size)]

    def rows(self, outputs: dict[str, Array], count: int) -> dict[str, Array]:
        """Those of a call's outputs that have a row for each of its `count` images, as (count, values)."""
        sent = self.fixed or count
        return {
            name: values.reshape(sent, -1)[:count]
            for name, values in outputs.items()
            if values.size and (sent == 1 or values.shape[:1] == (sent,))
        }
