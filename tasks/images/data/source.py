"""The contract of a data source."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Literal, Self

import numpy as np

from quintain.core.errors import QuintainError, suggest
from quintain.core.files import Fetcher
from quintain.core.spec import Method
from quintain.core.steps import Array
from quintain.tasks.images.data.decoding import Picture, decode, is_grey, stored_grey

Part = Literal["train", "validation", "test"]

IMAGE_COLUMNS = ("image", "img", "images", "path", "file", "filename", "x", "data")
LABEL_COLUMNS = (
    *("label", "labels", "y", "target", "targets", "class", "category", "fine_label"),
    *("truelabel", "true_label", "class_id", "classid", "class_name"),
)
TEXT_COLUMNS = ("text", "caption", "sentence", "description")
_IDENTIFIER = re.compile(r"(?i)(image|img|file|row|sample)?[ _]?(ids?|idx|index)|__index_level_0__")


class Reader:
    """An opened source. It holds the labels; images are decoded only on request."""

    labels: Array
    """One for each image: the first, where it has several."""
    sets: Array | None = None
    """(images, classes) booleans, where the source gives each image a set of labels."""
    flagged: bool = False
    """Whether those were written as a 0 or a 1 for every class, which tells how many classes there are."""
    single: bool = True
    """False if `labels` stands for nothing, since some image has several labels or none."""
    classes: tuple[str, ...] | None = None
    """The name of each label, where the source has names."""
    numbered: bool = True
    """False if the source has only names, so that `labels` merely count them in sorted order."""
    notes: tuple[str, ...] = ()
    """Choices that were made for the user."""
    partial: bool = False
    """Whether only the images that a plan asks for are shipped."""

    def images(self, rows: Sequence[int]) -> Iterator[Picture]:
        """The images of some rows, which are given in ascending order."""
        raise NotImplementedError

    def all_grey(self, rows: Sequence[int] | None) -> bool:
        return all(map(is_grey, self.images(rows or range(len(self.labels)))))

    def key(self, rows: Sequence[int] | None) -> str:
        """Ask a partial source for some rows, or all. Returns a digest of those images and of all the labels."""
        raise NotImplementedError

    def texts(self) -> Array:
        """Each image's text: (images,) strings, or (images, features) floats."""
        raise QuintainError("This source has no texts. Give a Parquet or CSV file with a column `text`.")

    @property
    def present(self) -> Array:
        """The labels that some image has."""
        return np.unique(self.labels) if self.sets is None else np.flatnonzero(self.sets.any(axis=0))

    def set_label_sets(self, sets: Array, flagged: bool = True) -> None:
        self.sets, self.flagged = sets, flagged
        self.labels, self.single = sets.argmax(axis=1), bool((sets.sum(axis=1) == 1).all())

    def set_labels(self, values: Array, where: str) -> None:
        """Take whole numbers as labels, and text as class names."""
        if values.dtype.kind in "OSU":
            names, self.labels = np.unique(np.char.strip(values.astype(str)), return_inverse=True)
            self.classes, self.numbered = tuple(names.tolist()), False
            if "" in self.classes:
                raise QuintainError(f"Row {self.labels.argmin()} of {where} has no label.")
        elif values.dtype.kind in "biuf" and values.ndim == 1 and np.isfinite(values).all() and not (values % 1).any():
            self.labels = values.astype(np.int64)
        else:
            raise QuintainError(f"The labels of {where} must be whole numbers or names, one for each image.")


class EncodedReader(Reader):
    """A source of image files."""

    def files(self, rows: Sequence[int]) -> Iterator[tuple[Path | IO[bytes], str]]:
        """The file of each row, and what an error should call it."""
        raise NotImplementedError

    def images(self, rows: Sequence[int]) -> Iterator[Picture]:
        return (decode(*file) for file in self.files(rows))

    def all_grey(self, rows: Sequence[int] | None) -> bool:
        return all(stored_grey(*file) for file in self.files(rows or range(len(self.labels))))


class Source(Method):
    """Labelled images. A bare string is a path, or `torchvision/` and the name of one of its data sets."""

    kind = "data"

    part: Part | None = None
    """Which part to take, where the source has several. By default the one that its key under `data` names."""

    @classmethod
    def parse(cls, value: Any, context: Any = None) -> Any:
        if isinstance(value, str):
            value = {"name" if value.startswith("torchvision/") else "path": value}
        if isinstance(value, dict):
            value = {"name": "files", **value}
            if str(value["name"]).startswith("torchvision/"):
                value |= {"name": "torchvision", "dataset": value["name"].partition("/")[2]}
        return super().parse(value, context)

    def open(self, fetcher: Fetcher) -> Reader:
        raise NotImplementedError

    def keyed(self, key: str) -> Self:
        """A partial source under one of its reader's keys."""
        raise NotImplementedError


def pick_column(key: str, given: str | None, names: Sequence[str], usual: Sequence[str], where: str) -> str:
    """The column that the setting `key` names, or else the only one, or else the one with the most usual name."""
    if given is not None and given in names:
        return given
    if given is None and len(names) == 1 and not _IDENTIFIER.fullmatch(names[0]):
        return names[0]
    folded = {name.casefold(): name for name in names}
    for name in [given.casefold()] if given else usual:
        if name in folded:
            return folded[name]
    if given:
        raise QuintainError(f"{where} has no column '{given}'. {suggest(given, names)}")
    raise QuintainError(f"Cannot tell where {where} keeps its {key}s. Set `{key}`; it has {list(names) or 'no other'}.")
