"""The contract of a data source."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from PIL import Image

from quintain.core.errors import QuintainError
from quintain.core.files import Fetcher
from quintain.core.spec import Method
from quintain.core.steps import Array


class Reader:
    """An opened source. It holds the labels; images are decoded only on request."""

    labels: Array
    classes: tuple[str, ...] | None = None
    """The name of each label, where the source has names."""
    numbered: bool = True
    """False if the source has only names, so that `labels` merely count them in sorted order."""

    def images(self, rows: Sequence[int]) -> Iterator[Image.Image]:
        """The images of some rows, which are given in ascending order."""
        raise NotImplementedError


class Source(Method):
    """Labelled images. A bare string is a path."""

    kind = "data"

    @classmethod
    def parse(cls, value: Any, context: Any = None) -> Any:
        if isinstance(value, str):
            value = {"path": value}
        if isinstance(value, dict):
            value = {"name": "files", **value}
        return super().parse(value, context)

    def open(self, fetcher: Fetcher) -> Reader:
        raise NotImplementedError


def decode(file: Path | IO[bytes], name: str) -> Image.Image:
    try:
        with Image.open(file) as image:
            image.load()
            return image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise QuintainError(f"Cannot read the image {name} ({type(error).__name__}). Mend or remove it.") from error
