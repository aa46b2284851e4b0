"""A campaign file that runs a past campaign again: every default written out, and every input as it was stored."""

import json
from typing import Any

from quintain.core.work import Json
from quintain.jobs.planning import sweeps


def resolved_file(document: Json, resolved: list[Json]) -> Json:
    """`resolved` has each point of a sweep but not the grids, nor keys such as `label` and `adaptive`."""
    lists = [key for key, value in resolved[0].items() if isinstance(value, list)]
    variants, _ = sweeps.expand(document, lists)
    written = {key: variants[0][0][key] if key in lists else value for key, value in document.items()}
    merged = _merge(written, resolved, [variant for variant, _ in variants])
    return dict(json.loads(json.dumps(merged)))  # The copy shares no part, so YAML makes no aliases.


def _merge(written: Any, points: list[Any], variants: list[Any]) -> Any:
    """One setting, from how it was written, and from its resolved and its written value at each point."""
    if isinstance(written, dict) and written.keys() == {"grid"}:
        # The written values stay the coordinates, unless they are paths.
        chosen = {json.dumps(variant): point for variant, point in zip(variants, points, strict=True)}
        return {"grid": list(chosen.values())} if '"manifest"' in json.dumps(points) else written
    first = points[0]
    if isinstance(first, list) and isinstance(written, list) and len(first) == len(written):
        return [_merge(item, [p[i] for p in points], [v[i] for v in variants]) for i, item in enumerate(written)]
    if not all(isinstance(point, dict) for point in points):
        return first
    if isinstance(written, list):  # A list may be short for a method whose one setting is a list.
        keys = [key for key, value in first.items() if isinstance(value, list)][:1]
        written, variants = dict.fromkeys(keys, written), [dict.fromkeys(keys, variant) for variant in variants]
    written = written if isinstance(written, dict) else {}
    merged = {}
    for key in dict.fromkeys(("name", *first, *written)):
        values = [point[key] for point in points if key in point]
        if key in written and len(values) == len(points):
            merged[key] = _merge(written[key], values, [variant[key] for variant in variants])
        elif key in written and not values:  # It is no part of any cache key, as a label is not.
            merged[key] = written[key]
        elif values == [first.get(key)] * len(points):  # A default that follows a swept key is left to follow it.
            merged[key] = values[0]
    return merged
