"""Finding the image that a table's cell names."""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath

from quintain.core import listing
from quintain.core.folders import Folder, folder_at
from quintain.tasks.images.data.loose import ImageFile

type Find = listing.Find[ImageFile]


def among(folder: Folder, names: Iterable[str]) -> Find:
    """Finds a file by its path or, if only one fits, by the end of it, without its suffix or in another case."""
    exact = set(filter(listing.is_image, names))

    @functools.cache
    def loose() -> dict[str, list[str]]:
        found = defaultdict(list)
        for name in exact:
            parts = name.casefold().split("/")
            for end in ("/".join(parts[start:]) for start in range(len(parts))):
                found[end].append(name)
                found[end.rpartition(".")[0]].append(name)
        return found

    def find(cell: str) -> ImageFile | None:
        name = listing.portable(cell)
        fitting = [name] if name in exact else loose().get(name.casefold(), [])
        if len(fitting) > 1:
            fitting = [each for each in fitting if each.rpartition(".")[0] == name]
        return (folder, fitting[0]) if len(fitting) == 1 else None

    return find


def for_table(table: Folder, folder: Folder | None) -> Find:
    """Finds a file in `folder`, or else among those that were shipped with the table."""
    beside = _listed_with(table) if table.listed else _copied_with(table)
    inside = folder and among(folder, folder.names)

    def find(cell: str) -> ImageFile | None:
        path = PurePosixPath(listing.portable(cell))
        return inside(cell) if inside and not path.is_absolute() and ".." not in path.parts else beside(cell)

    return find


def _listed_with(table: Folder) -> Find:
    named = listing.named(table.listed)
    return lambda cell: (table, name) if (name := named(cell)) else None


def _copied_with(table: Folder) -> Find:
    """Release 0.2 stored each image whole, under a hash of the cell that names it."""
    folder = folder_at(table.root)
    names = set(folder.names)

    def find(cell: str) -> ImageFile | None:
        name = "listed/" + hashlib.sha256(cell.replace("\\", "/").encode()).hexdigest()[:32]
        return (folder, name) if name in names else None

    return find
