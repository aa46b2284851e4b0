"""One channel of an image, as an embedder sees it: pixels, or a JPEG file's quantised coefficients."""

import io
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image
from scipy import fft

from quintain.core.errors import QuintainError, require
from quintain.core.steps import Array
from quintain.tasks.images.data.decoding import decode, stored_mode

Domain = Literal["spatial", "jpeg"]

SMALLEST_SIDE = 32
MOST_PIXELS = 2**26
_QUALITY = 80
_TEXTURED = 0.1
"""The least share of pixels that differ from their neighbours, in an image that is not flat."""

DCT: Array = fft.dct(np.eye(8), norm="ortho", axis=0)
"""(frequency, position)"""


@dataclass(frozen=True)
class Plane:
    values: Array
    """(H, W) uint8 pixels, or (H/8, W/8, 8, 8) int16 coefficients."""
    table: Array | None = None
    """The (8, 8) quantisation steps of coefficients."""

    @property
    def size(self) -> tuple[int, int]:
        side = 1 if self.table is None else 8
        return self.values.shape[0] * side, self.values.shape[1] * side

    def levels(self) -> Array:
        """(H, W) floats. Decompression neither rounds nor clips, which would hide small changes."""
        if self.table is None:
            return self.values.astype(np.float64)
        blocks: Array = DCT.T @ (self.values * self.table.astype(np.float64)) @ DCT + 128
        return blocks.swapaxes(1, 2).reshape(self.size)

    def pixels(self) -> Array:
        """(H, W) uint8, as a viewer shows them."""
        return self.values if self.table is None else self.levels().round().clip(0, 255).astype(np.uint8)

    def changed(self, changes: Array) -> "Plane":
        return Plane((self.values + changes.reshape(self.values.shape)).astype(self.values.dtype), self.table)

    def tiles(self, side: int) -> Iterator["Plane"]:
        """Squares that do not overlap. A side shorter than `side` is kept whole."""
        step = side if self.table is None else side // 8
        rows, columns = (range(0, max(1, length - step + 1), step) for length in self.values.shape[:2])
        return (Plane(self.values[y : y + step, x : x + step].copy(), self.table) for y in rows for x in columns)

    def texture(self) -> float:
        """The mean absolute difference between neighbouring pixels."""
        x = self.pixels().astype(np.int16)
        return float(abs(x[1:] - x[:-1]).mean() + abs(x[:, 1:] - x[:, :-1]).mean()) / 2

    def usable(self) -> bool:
        """Whether it is large and textured enough for costs and features to mean anything."""
        if min(self.size) < SMALLEST_SIDE:
            return False
        if self.table is not None and not self.values.reshape(-1, 64)[:, 1:].any():
            return False  # A payload counts in bits for each non-zero AC coefficient.
        x = self.pixels()
        return bool(min((x[1:] != x[:-1]).mean(), (x[:, 1:] != x[:, :-1]).mean()) >= _TEXTURED)


def is_jpeg(encoded: bytes) -> bool:
    return encoded.startswith(b"\xff\xd8\xff")


def has_luminance(encoded: bytes, name: str) -> bool:
    """Whether it is a JPEG file whose first channel is brightness, which that of a CMYK file is not."""
    return is_jpeg(encoded) and stored_mode(io.BytesIO(encoded), name) != "CMYK"


def read_plane(encoded: bytes, name: str, domain: Domain, quality: int | None = None) -> Plane:
    """A JPEG file's luminance, or an image's green channel: mixing the channels would average ±1 changes away.

    In the JPEG domain, other files and CMYK ones are compressed first, and so is every file if `quality` is given.
    """
    picture = decode(io.BytesIO(encoded), name)
    if isinstance(picture, np.ndarray):
        raise QuintainError(f"The image {name} has more than 8 bits a channel. Convert or remove it.")
    if picture.width * picture.height > MOST_PIXELS:
        raise QuintainError(f"The image {name} has more than {MOST_PIXELS:,} pixels. Crop or remove it.")
    if domain == "spatial":
        return Plane(np.asarray(picture if picture.mode == "L" else picture.convert("RGB").getchannel("G")))
    if quality or not has_luminance(encoded, name):
        return compress(picture, quality or _QUALITY)
    return _coefficients(encoded)


def compress(picture: Image.Image, quality: int | Array) -> Plane:
    """At a quality, or with a quantisation table."""
    buffer = io.BytesIO()
    setting = {"quality": quality} if isinstance(quality, int) else {"qtables": [quality.ravel().tolist()]}
    picture.convert("L").save(buffer, "JPEG", **setting)
    return _coefficients(buffer.getvalue())


def _coefficients(encoded: bytes) -> Plane:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "image.jpg")
        path.write_bytes(encoded)
        file = require("jpeglib", "stego").read_dct(path)
        whole_blocks = file.Y[: file.height // 8, : file.width // 8]
        return Plane(np.ascontiguousarray(whole_blocks, np.int16), file.qt[file.quant_tbl_no[0]].astype(np.int32))
