"""Telling a data set's training, validation and test parts apart by their names."""

import re
from collections.abc import Callable, Sequence

from quintain.core.errors import QuintainError

PARTS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def part_in(name: str) -> str | None:
    """The part that a name such as `data/train-00001.parquet` or `xTest` speaks of."""
    words = map(str.lower, reversed(re.findall("[A-Z]?[a-z]+|[A-Z]+", name)))
    return next((PARTS[word] for word in words if word in PARTS), None)


def of_part[T](items: Sequence[T], part_of: Callable[[T], str | None], wanted: str | None) -> list[T]:
    """The items of one part, if they come from several, so that training images are never taken for test images."""
    parts = [part_of(item) for item in items]
    present = set(parts) - {None}
    if len(present) < 2:
        return list(items)
    wanted = "validation" if wanted == "test" and "test" not in present else wanted
    if wanted not in present:
        raise QuintainError(f"This holds the parts {' and '.join(sorted(map(str, present)))}. Set `part` to one.")
    return [item for item, part in zip(items, parts, strict=True) if part == wanted]
