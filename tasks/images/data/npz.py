"""NumPy's .npz archives."""

import itertools
import math
import tempfile
import weakref
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from PIL import Image

from quintain.core.errors import QuintainError
from quintain.core.steps import Array
from quintain.tasks.images.data.decoding import Picture
from quintain.tasks.images.data.parts import of_part, part_in
from quintain.tasks.images.data.source import IMAGE_COLUMNS, LABEL_COLUMNS, Reader, pick_column

_CHANNELS = (1, 3, 4)
_SLACK = 0.01
"""How far resizing or rounding may have taken a pixel outside its range."""


class NpzReader(Reader):
    """The images are unpacked into a temporary file, since an archive can only be read from its start."""

    def __init__(
        self,
        path: Path,
        image: str | None,
        label: str | None,
        part: str | None,
        mean: Sequence[float] | None,
        std: Sequence[float] | None,
    ) -> None:
        try:
            with zipfile.ZipFile(path) as archive:
                shapes = {name[:-4]: _header(archive.open(name))[0] for name in archive.namelist()}
                names = list(shapes) if image and label else of_part(list(shapes), part_in, part)
                stacks = [name for name in names if image or len(shapes[name]) > 2] or names
                image = pick_column("image", image, stacks, IMAGE_COLUMNS, path.name)
                columns = [name for name in names if name != image and shapes[name][:1] == shapes[image][:1]]
                if not columns:
                    raise QuintainError(f"{path.name} has no array of labels as long as '{image}'.")
                label = pick_column("label", label, columns, LABEL_COLUMNS, path.name)
                self.set_labels(_flat(npy.read_array(archive.open(f"{label}.npy"), allow_pickle=False)), path.name)
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
                self._layout, low, high = _unpack(archive.open(f"{image}.npy"), self._file)
                self._name = f"'{image}' in {path.name}"
                stack = self._map()
        except (zipfile.BadZipFile, ValueError, EOFError) as error:
            raise QuintainError(f"Cannot read {path.name} as arrays of numbers or text: {error}") from error
        self._channels = stack.shape[1]
        if not math.isfinite(high - low):
            raise QuintainError(f"{self._name} holds values that are not finite.")
        self._shift: Array
        self._divisor: Array
        if mean or std:
            if {len(mean or (0,)), len(std or (1,))} - {1, self._channels}:
                raise QuintainError(f"`mean` and `std` need one value, or one for each channel of {path.name}.")
            self._shift, self._divisor = np.reshape(mean or 0, (-1, 1, 1)), 1 / np.reshape(std or 1, (-1, 1, 1))
        else:
            self._shift, self._divisor = np.zeros(1), np.array(self._white(stack.dtype, low, high, path.name))
        self._bytes = stack.dtype == np.uint8 and not (mean or std) and high > 1

    def _map(self) -> Array:
        return _channels_first(np.memmap(self._file, mode="r", **self._layout), self._name)

    def _white(self, dtype: np.dtype[Any], low: float, high: float, name: str) -> int:
        whole = dtype.kind != "f"
        if low >= -_SLACK and high <= 1 + _SLACK:
            return 1
        if low >= 0 and high <= 255 and (high > 32 or dtype == np.uint8):
            self.notes = () if whole else (f"The floats in {name} reach {high:g}, and were divided by 255.",)
            return 255
        if dtype == np.uint16:
            return 65535
        raise QuintainError(
            f"The images in {name} run from {low:.3g} to {high:.3g}, so they are not pixels in [0, 1] or 0..255. "
            "If they are normalised, give the source the `mean` and `std` that were used (0.5 and 0.5 for [-1, 1])."
        )

    def images(self, rows: Sequence[int]) -> Iterator[Picture]:
        at_once = max(1, 2**22 // math.prod(self._layout["shape"][1:]))
        # A map that stayed open would keep every page it had read.
        blocks = (np.array(self._map()[list(rows[at : at + at_once])]) for at in range(0, len(rows), at_once))
        for row, values in zip(rows, itertools.chain.from_iterable(blocks), strict=True):
            if self._bytes:
                yield Image.fromarray(values[0] if len(values) == 1 else values.transpose(1, 2, 0))
                continue
            pixels = values / self._divisor + self._shift
            if pixels.min() < -_SLACK or pixels.max() > 1 + _SLACK:
                raise QuintainError(f"With that `mean` and `std`, image {row} of {self._name} is not in [0, 1].")
            yield pixels.clip(0, 1).astype(np.float32)

    def all_grey(self, rows: Sequence[int] | None) -> bool:
        return bool(self._channels == 1)


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    return (npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0)(file)


def _unpack(file: IO[bytes], copy: IO[bytes]) -> tuple[dict[str, Any], float, float]:
    """Copy an array's values. Returns their layout, and the least and greatest of them."""
    shape, fortran, dtype = _header(file)
    if dtype.kind not in "biuf" or not math.prod(shape):
        raise ValueError("the images are not numbers, or there are none.")
    extremes = []
    while block := file.read(2**20 * dtype.itemsize):
        values = np.frombuffer(block, dtype)
        extremes += [float(values.min()), float(values.max())]
        copy.write(block)
    copy.flush()
    return (
        {"dtype": dtype, "shape": shape, "order": "F" if fortran else "C"},
        float(np.min(extremes)),
        float(np.max(extremes)),
    )


def _channels_first(stack: Array, name: str) -> Array:
    if stack.ndim == 3:
        return stack[:, None]
    if stack.ndim != 4 or (stack.shape[1] in _CHANNELS) == (stack.shape[3] in _CHANNELS):
        raise QuintainError(f"{name} has the shape {stack.shape}, which is not clearly NHW, NHWC or NCHW.")
    return (stack if stack.shape[1] in _CHANNELS else stack.transpose(0, 3, 1, 2))[:, :3]


def _flat(labels: Array) -> Array:
    """Labels that were saved as a column, or one-hot."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        return labels[:, 0]
    if labels.ndim == 2 and ((labels != 0).sum(axis=1) == 1).all():
        return np.asarray(labels.argmax(axis=1))
    return labels
