"""Finding the scores in what a model returns: a tensor, or tuples, mappings and objects that hold several."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from quintain.core.errors import QuintainError

Path = tuple[tuple[bool, int | str], ...]
"""The way to a tensor: at each step, whether it is an attribute rather than an item, and its name or place."""

_SCORES = re.compile(r"(?i)(^|\.)((class|cls|pred)_?)?logits?$")
_DEEPEST = 4


def key_of(path: Path) -> str:
    """As the setting `output_key` writes it, such as `1` or `heads.main`."""
    return ".".join(str(step) for _, step in path)


def candidates(answer: Any, rows: int) -> dict[Path, Tensor]:
    """Each (rows, classes) tensor that may be the scores. Those that are called logits come first."""
    found = {path: scores for path, value in _tensors(answer, ()) if (scores := _as_rows(value, rows)) is not None}
    if not found:
        got = f"shape {tuple(answer.shape)}" if isinstance(answer, Tensor) else type(answer).__name__
        raise QuintainError(f"The model must return one row of scores per image, but returned {got}.")
    return dict(sorted(found.items(), key=lambda item: not is_called_logits(item[0])))


def is_called_logits(path: Path) -> bool:
    return bool(_SCORES.search(key_of(path)))


def scores_in(answer: Any, rows: int) -> Tensor:
    """The (rows, classes) scores of a model that gives them alone, by name, or first."""
    scores = _as_rows(answer, rows) if isinstance(answer, Tensor) else None
    return next(iter(candidates(answer, rows).values())) if scores is None else scores


def _as_rows(value: Tensor, rows: int) -> Tensor | None:
    """Also takes trailing 1×1, and a batch of one that the model has squeezed."""
    shape = (1, *value.shape) if rows == 1 and value.ndim < 2 else value.shape
    if shape[:1] != (rows,) or sum(size > 1 for size in shape[1:]) > 1:
        return None
    return value.reshape(rows, -1)


def _tensors(value: Any, path: Path) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(value, Tensor | np.ndarray):
        tensor = torch.as_tensor(value)
        if tensor.is_floating_point() or not path:  # Whole numbers beside scores are predicted labels.
            yield path, tensor
        return
    if len(path) == _DEEPEST or isinstance(value, nn.Module):
        return
    if isinstance(value, Mapping):
        parts = [((False, name), item) for name, item in value.items()]
    elif isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        parts = [((False, place), item) for place, item in enumerate(value)]
    else:
        fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else ()
        names = [*(fields or getattr(value, "_fields", ()) or getattr(value, "__dict__", ())), "logits"]
        parts = [((True, name), getattr(value, name)) for name in dict.fromkeys(names) if hasattr(value, name)]
    for step, item in parts:
        yield from _tensors(item, (*path, step))


class Select(nn.Module):
    """A model that returns one of another's tensors."""

    def __init__(self, module: nn.Module, path: Path) -> None:
        super().__init__()
        self.module, self.path = module, path

    def forward(self, x: Tensor) -> Any:
        answer = self.module(x)
        for is_attribute, step in self.path:
            answer = getattr(answer, str(step)) if is_attribute else answer[step]
        return answer
