"""Decoding image files."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from quintain.core.errors import QuintainError
from quintain.core.steps import Array

Picture = Image.Image | Array
"""An 8-bit image or, where 8 bits would lose something, (C, H, W) float32 in [0, 1] with 1 or 3 channels."""

MAX_PIXELS = 2**27

# Pillow goes by a file's contents, and would hand a PostScript file with an image's name to Ghostscript.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000", "AVIF")


@contextlib.contextmanager
def _opened(file: Path | IO[bytes], name: str) -> Iterator[Image.Image]:
    try:
        with Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise QuintainError(f"The image {name} has more than {MAX_PIXELS:,} pixels. Shrink or remove it.") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise QuintainError(f"Cannot read the image {name} ({type(error).__name__}). Mend or remove it.") from error


def decode(file: Path | IO[bytes], name: str) -> Picture:
    """The image upright, as its EXIF tag would have it shown."""
    with _opened(file, name) as image:
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode[0] not in "IF":
        return image
    # Pillow's own conversion would clip these at 255.
    values = np.asarray(image, np.float32)[None] / np.float32(1 if image.mode == "F" else 65535)
    if not (values.min() >= 0 and values.max() <= 1):
        raise QuintainError(f"The image {name} is neither 8-bit, 16-bit nor floats in [0, 1]. Convert it.")
    return values


def stored_grey(file: Path | IO[bytes], name: str) -> bool:
    """Whether a file has one channel, from its header."""
    with _opened(file, name) as image:
        return is_grey(image)


def stored_mode(file: Path | IO[bytes], name: str) -> str:
    """Pillow's name for a file's channels, from its header."""
    with _opened(file, name) as image:
        return image.mode


def is_grey(picture: Picture) -> bool:
    if isinstance(picture, np.ndarray):
        return len(picture) == 1
    if picture.mode == "P":
        palette = picture.getpalette() or []
        return palette[::3] == palette[1::3] == palette[2::3]
    return Image.getmodebase(picture.mode) == "L"


def size_of(picture: Picture) -> tuple[int, int]:
    """Height and width."""
    return (picture.shape[1], picture.shape[2]) if isinstance(picture, np.ndarray) else picture.size[::-1]


def to_image(pixels: Array) -> Image.Image:
    """(C, H, W) floats in [0, 1], rounded to 8 bits."""
    values = (pixels * 255).round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(values[0] if len(values) == 1 else values.transpose(1, 2, 0))
