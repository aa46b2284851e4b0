"""`{grid: [...]}` in place of a value sweeps it."""

import itertools
import json
from collections.abc import Collection, Iterator
from typing import Any

from quintain.core.errors import QuintainError, SettingError
from quintain.core.work import Json

MAX_POINTS = 10_000

_Path = tuple[str | int, ...]


def expand(content: Json, lists: Collection[str]) -> tuple[list[tuple[Json, Json]], dict[str, list[int | None]]]:
    """Each variant of a campaign with the swept values that make it, and where each list's entries came from.

    A grid inside an entry of one of the `lists` makes an entry per value, labelled with it. Any other grid
    makes a variant of the whole campaign.
    """
    listed: dict[str, list[tuple[int | None, Any]]] = {
        key: list(enumerate(value)) if isinstance(value, list) else [(None, value)]
        for key in lists
        if isinstance(value := content.get(key), list | dict)
    }
    total = _count({key: value for key, value in content.items() if key not in listed}, ())
    for key, entries in listed.items():
        counts = [_count(entry, (key,)) for _, entry in entries]
        total *= sum(count for count in counts if count > 1) or 1
    if total > MAX_POINTS:
        raise QuintainError(f"The grids of a campaign may together have at most {MAX_POINTS:,} points. Split it.")

    content, origins = dict(content), {}
    for key, entries in listed.items():
        points = [(i, _labelled(*point)) for i, entry in entries for point in _points(entry)]
        origins[key], content[key] = [i for i, _ in points], [entry for _, entry in points]
    return _points(content), origins


def _count(value: Any, at: _Path) -> int:
    count = 1
    for path, values in _grids(value, at):
        if not isinstance(values, list) or not values:
            raise SettingError(".".join(map(str, path)), "a grid needs a list of values.")
        count *= len(values)
    return count


def _points(value: Any) -> list[tuple[Any, Json]]:
    grids, points = list(_grids(value, ())), []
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
