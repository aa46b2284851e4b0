"""`{grid: [...]}` in place of a value sweeps it."""

import itertools
import json
import math
from collections.abc import Collection, Iterator
from typing import Any

from quintain.core.errors import SettingError
from quintain.core.work import Json

MAX_POINTS = 10_000

_Path = tuple[str | int, ...]


def expand(content: Json, lists: Collection[str]) -> tuple[list[tuple[Json, Json]], dict[str, list[int | None]]]:
    """Each variant of a campaign with the swept values that make it, and where each list's entries came from.

    A grid inside an entry of one of the `lists` makes an entry per value, labelled with it. Any other grid
    makes a variant of the whole campaign.
    """
    content, origins = dict(content), {}
    for key in lists:
        if isinstance(content.get(key), list | dict):
            entries: Any = enumerate(content[key]) if isinstance(content[key], list) else [(None, content[key])]
            points = [(i, _labelled(*point)) for i, entry in entries for point in _points(entry, key)]
            origins[key], content[key] = [i for i, _ in points], [entry for _, entry in points]
    return _points(content, "grid"), origins


def _points(value: Any, key: str) -> list[tuple[Any, Json]]:
    grids = list(_grids(value, ()))
    for path, values in grids:
        if not isinstance(values, list) or not values:
            raise SettingError(".".join(map(str, (key, *path))).removeprefix("grid."), "a grid needs a list of values.")
    if math.prod(len(values) for _, values in grids) > MAX_POINTS:
        raise SettingError(key, f"a sweep may have at most {MAX_POINTS:,} points.")
    points = []
    for choice in itertools.product(*(values for _, values in grids)):
        point = value
        for (path, _), chosen in zip(grids, choice, strict=True):
            point = _with(point, path, chosen)
        points.append((point, {".".join(map(str, path)): each for (path, _), each in zip(grids, choice, strict=True)}))
    return points


def _grids(value: Any, path: _Path) -> Iterator[tuple[_Path, Any]]:
    if isinstance(value, dict) and value.keys() == {"grid"}:
        yield path, value["grid"]
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _grids(item, (*path, key))


def _with(value: Any, path: _Path, new: Any) -> Any:
    if not path:
        return new
    copy = value.copy()
    copy[path[0]] = _with(value[path[0]], path[1:], new)
    return copy


def _labelled(entry: Any, chosen: Json) -> Any:
    shown = [f"{key}={text(value)}" for key, value in chosen.items() if key not in ("", "name")]
    if not shown or "name" not in entry:
        return entry
    return {**entry, "label": f"{entry.get('label', entry['name'])}({', '.join(shown)})"}


def text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
