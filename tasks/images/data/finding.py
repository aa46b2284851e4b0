"""Finding the image that a table's cell names."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from quintain.core import listing


def names_under(folder: Path) -> list[str]:
    """Every file under a folder, relative to it."""
    skip = len(str(folder)) + 1
    return sorted(f"{where}/{name}"[skip:] for where, _, files in os.walk(folder) for name in files)


def among(root: Path, names: Iterable[str]) -> listing.Find:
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

    def find(cell: str) -> Path | None:
        name = listing.portable(cell).removeprefix("./")
        fitting = [name] if name in exact else loose().get(name.casefold(), [])
        if len(fitting) > 1:
            fitting = [each for each in fitting if each.rpartition(".")[0] == name]
        return root / fitting[0] if len(fitting) == 1 else None

    return find


def for_table(table: Path, folder: Path | None) -> listing.Find:
    """Finds a file in `folder`, or else among those that were shipped with the table."""
    shipped = set(names_under(table.parent))
    inside = among(folder, names_under(folder)) if folder else None

    def find(cell: str) -> Path | None:
        path = Path(listing.portable(cell))
        if inside and not path.is_absolute() and ".." not in path.parts:
            return inside(cell)
        name = listing.shipped_name(cell)
        return table.parent / name if name in shipped else None

    return find
