"""Sources in which each image is a file of its own."""

import functools
import hashlib
import io
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import IO

from quintain.core.files import digest
from quintain.core.folders import Folder
from quintain.tasks.images.data.source import EncodedReader

ImageFile = tuple[Folder, str]


class LooseReader(EncodedReader):
    names: list[str]
    """What an error should call each image."""
    table: str = ""
    """A digest of the table that gave the labels, if one did."""

    def __init__(self, images: list[ImageFile]) -> None:
        self._images = images
        self._key_of_all = ""
        self.partial = any(folder.listed for folder in {folder for folder, _ in images})

    def files(self, rows: Sequence[int]) -> Iterator[tuple[IO[bytes], str]]:
        if self.partial:
            self._digests(rows)  # All are asked for at once, however many folders they are in.
        contents = (content for folder, names in self._by_folder(rows) for content in folder.read(names))
        return ((io.BytesIO(content), self.names[row]) for row, content in zip(rows, contents, strict=True))

    def key(self, rows: Sequence[int] | None) -> str:
        if rows is None and self._key_of_all:
            return self._key_of_all
        digests = self._digests(range(len(self._images)) if rows is None else rows)
        key = digest([self._labelling, digests])
        if rows is None and all(digests):
            self._key_of_all = key
        return key

    @functools.cached_property
    def _labelling(self) -> str:
        return digest([hashlib.sha256(self.labels.tobytes()).hexdigest(), self.classes, self.table])

    def _digests(self, rows: Sequence[int]) -> list[str | None]:
        return [folder.digest(names) for folder, names in self._by_folder(rows)]

    def _by_folder(self, rows: Sequence[int]) -> Iterator[tuple[Folder, list[str]]]:
        for folder, images in itertools.groupby(map(self._images.__getitem__, rows), operator.itemgetter(0)):
            yield folder, [name for _, name in images]
