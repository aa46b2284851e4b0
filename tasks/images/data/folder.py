"""Folders of images: a folder for each class, or a table of labels beside them, for one part or for several."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from quintain.core import listing
from quintain.core.errors import QuintainError
from quintain.core.folders import Folder
from quintain.tasks.images.data import finding
from quintain.tasks.images.data.listed import lists_images
from quintain.tasks.images.data.loose import LooseReader
from quintain.tasks.images.data.parts import PARTS, of_part, part_in
from quintain.tasks.images.data.source import Reader

_NO_CLASS = {"images", "image", "imgs", "img", "data", "dataset", "jpegimages", "photos", "pictures"}

OpenTable = Callable[[Path, finding.Find], Reader]


class FolderReader(LooseReader):
    """`names` are images of `folder`. The folder at `depth` in each is its class."""

    def __init__(self, folder: Folder, names: list[str], depth: int) -> None:
        super().__init__([(folder, name) for name in names])
        self.names = names
        self.set_labels(np.array([name.split("/")[depth] for name in names]), "the folder")


def open_folder(files: Folder, part: str | None, open_table: OpenTable) -> Reader:
    """The labelled images of one part."""
    folder = _Folder(files, open_table)
    if not folder.images:
        raise QuintainError(
            "Found no data. Give a folder with a folder of images per class, Parquet files, an .npz file, "
            "or a CSV file of paths and labels."
        )
    if not (reader := folder.labelled(folder.images, 0, part)):
        raise QuintainError(
            f"The {part or 'test'} images have no labels: they lie in no folders for classes, and no table lists "
            "them. Put each class in a folder, or give a CSV file of paths and labels."
        )
    return reader


class _Folder:
    def __init__(self, files: Folder, open_table: OpenTable) -> None:
        self.files, self.root, self.open_table, names = files, files.root, open_table, files.names
        self.images = list(filter(listing.is_image, names))
        # A competition's sample submission gives every test image a made-up label.
        tables = (name for name in names if name.lower().endswith(listing.TABLES))
        self.tables = [name for name in tables if "submission" not in name.lower()]

    def labelled(self, images: list[str], depth: int, part: str | None) -> Reader | None:
        """Some images that share their first `depth` folders, if anything labels them."""
        inside = [name for name in images if name.count("/") > depth]
        folders = {name.split("/")[depth] for name in inside}
        if parts := _parts(folders):
            return self._of_part(inside, depth, parts, part)
        if len(folders) < 2 or any(name.lower() in _NO_CLASS for name in folders):
            if reader := self._listed(images, part):
                return reader
            if not folders:
                return None
            name, below = min(folders), {name.split("/")[depth + 1] for name in inside if name.count("/") > depth + 1}
            if len(folders) == 1 and (name.lower() in _NO_CLASS or (below and (part_in(name) or _parts(below)))):
                return self.labelled(inside, depth + 1, part)
        return FolderReader(self.files, inside, depth)

    def _of_part(self, images: list[str], depth: int, parts: dict[str, str | None], part: str | None) -> Reader | None:
        wanted = "validation" if part == "test" and part not in parts.values() else part
        reader = self.labelled(of_part(images, lambda name: parts[name.split("/")[depth]], wanted), depth + 1, wanted)
        can_stand_in = not reader and wanted == "test" and "validation" in parts.values()
        if can_stand_in and (reader := self._of_part(images, depth, parts, "validation")):
            reader.notes += ("The test images have no labels, so the validation images are used.",)
        return reader

    def _listed(self, images: list[str], part: str | None) -> Reader | None:
        """Parts may number their files alike, so a table of another part, or of none, must not label this one's."""
        own, anywhere = finding.among(self.files, images), finding.among(self.files, self.images)
        finds: dict[str, finding.Find] = {}
        for name in self.tables:
            if part_in(name) == part or len(images) == len(self.images):
                finds[name] = own
            elif not part_in(name):
                finds[name] = lambda cell: anywhere(cell) and own(cell)
        listed = [name for name, find in finds.items() if lists_images(self.root / name, find)]
        listed = [name for name in listed if part_in(name) == part] or of_part(listed, part_in, part)
        if len(listed) > 1:
            raise QuintainError(f"{' and '.join(listed[:2])} both list these images. Give one as the `path`.")
        return self.open_table(self.root / listed[0], finds[listed[0]]) if listed else None


def _parts(folders: set[str]) -> dict[str, str | None]:
    """The part that each folder holds, if they are parts. Among many classes, `bullet train` is none."""
    found = {folder: PARTS.get(folder.lower()) for folder in folders}
    if len(set(found.values()) - {None}) < 2:
        found = {folder: part_in(folder) for folder in folders}
        if 2 * sum(map(bool, found.values())) <= len(folders):
            return {}
    return found if len(set(found.values()) - {None}) > 1 else {}
