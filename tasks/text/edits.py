"""Edits to a text, held as offsets so that gold spans can follow them."""

import json
from collections.abc import Iterable

import numpy as np

from quintain.core.steps import Array

Edit = tuple[int, int, str]
"""(start, end, replacement) in code points of the original text."""
Edits = tuple[Edit, ...]
"""In order and without overlap."""


class Probe(tuple[Edit, ...]):
    """Edits that only measure the model, such as a deleted word. They cost a query, and are never a success."""


def apply(text: str, edits: Iterable[Edit]) -> str:
    parts: list[str] = []
    done = 0
    for start, end, replacement in edits:
        parts += text[done:start], replacement
        done = end
    return "".join(parts) + text[done:]


def added(edits: Edits, edit: Edit) -> Edits:
    return tuple(sorted((*edits, edit)))


def moved(offset: int, edits: Edits, opens: bool) -> int:
    """Where an offset that `opens` or closes a span lies after the edits. An insertion there stays outside the span."""
    shift = 0
    for start, end, replacement in edits:
        if start > offset or (start == offset and not (opens and start == end)):
            break
        if end > offset:
            return start + shift + min(offset - start, len(replacement))
        shift += len(replacement) - (end - start)
    return offset + shift


def codes_of(text: str) -> Array:
    return np.frombuffer(text.encode("utf-32-le"), np.int32)


def text_of(codes: Array) -> str:
    return codes.astype(np.int32).tobytes().decode("utf-32-le")


def dump_edits(edits: Edits) -> str:
    return json.dumps(edits, ensure_ascii=False)


def load_edits(stored: str) -> Edits:
    return tuple((start, end, replacement) for start, end, replacement in json.loads(stored))
