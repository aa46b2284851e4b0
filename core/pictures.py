"""Pictures as data, so that a family can show its results and the dashboard need know no family."""

import base64
import io
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, TypeAdapter

from quintain.core.spec import Spec

if TYPE_CHECKING:
    from quintain.core.steps import Array

_THUMBNAIL = 128


class Tile(Spec):
    png: str = Field(pattern=r"^[A-Za-z0-9+/=]+$")
    """In base 64."""
    caption: str = ""
    mark: Literal["good", "bad"] | None = None
    """For the defender: a relevant result is good, one that the attacker wanted is bad."""

    @classmethod
    def of(cls, image: "Array", caption: str = "", mark: Literal["good", "bad"] | None = None) -> "Tile":
        """From (C, H, W) floats in [0, 1]."""
        from PIL import Image

        pixels = (image.clip(0, 1) * 255).round().astype("uint8").transpose(1, 2, 0)
        picture = Image.fromarray(pixels[..., 0] if len(image) == 1 else pixels)
        picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
        buffer = io.BytesIO()
        picture.save(buffer, "PNG")
        return cls(png=base64.b64encode(buffer.getvalue()).decode(), caption=caption, mark=mark)

    @classmethod
    def of_difference(cls, image: "Array", original: "Array", caption: str = "difference") -> "Tile":
        """The change around grey, stretched to the full range."""
        change = image - original
        largest = float(abs(change).max())
        if not largest:
            return cls.of(0.5 + change, f"no {caption}")
        return cls.of(
            0.5 + change / (2 * largest), f"{caption}, amplified {0.5 / largest:.3g}×" if largest < 0.5 else caption
        )


class Strip(Spec):
    label: str
    tiles: tuple[Tile, ...]


class Gallery(Spec):
    kind: Literal["gallery"] = "gallery"
    title: str
    strips: tuple[Strip, ...]


class Series(Spec):
    name: str
    x: tuple[float, ...]
    y: tuple[float, ...]


class Chart(Spec):
    kind: Literal["lines", "points", "bars"]
    title: str
    x_label: str = ""
    y_label: str = ""
    series: tuple[Series, ...]


class Matrix(Spec):
    kind: Literal["matrix"] = "matrix"
    title: str
    values: tuple[tuple[float, ...], ...]


class Passage(Spec):
    label: str
    text: str
    edits: tuple[tuple[int, int, str], ...]
    """(start, end, replacement) in code points of `text`, in order and without overlap."""


class Passages(Spec):
    kind: Literal["passages"] = "passages"
    title: str
    passages: tuple[Passage, ...]


class Table(Spec):
    kind: Literal["table"] = "table"
    title: str
    rows: tuple[dict[str, str | int | float | None], ...]
    """The first row's keys are the columns."""


Picture = Annotated[Gallery | Chart | Matrix | Passages | Table, Field(discriminator="kind")]
PICTURES = TypeAdapter(tuple[Picture, ...], config={"defer_build": True})
