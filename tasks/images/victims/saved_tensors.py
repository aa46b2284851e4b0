"""The tensors in a checkpoint file, read without running any code from it."""

import pickle
import types
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch._utils import _rebuild_tensor_v2

from quintain.core.errors import QuintainError, suggest

State = dict[str, Tensor]

_MOST_VALUES = 10**7
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")


def read_state(path: Path, key: str | None = None) -> State:
    """Every tensor in a file, or under its `key`, by its dotted path there, such as `state_dict.model.fc.bias`."""
    if path.is_dir():
        raise QuintainError("A checkpoint is one file, not a folder.")
    try:
        state = dict(_tensors(_load(path)))
    except MemoryError:
        raise
    except Exception as error:  # A damaged file can raise anything.
        if "TorchScript" in str(error):
            raise QuintainError(f"{path.name} is a TorchScript program. Return it from a `factory`.") from error
        raise QuintainError(f"{path.name} is neither safetensors nor a file from `torch.save`.") from error
    chosen = {name.removeprefix(f"{key}."): value for name, value in state.items() if name.startswith(f"{key}.")}
    if key is not None and not chosen:
        known = {name.partition(".")[0] for name in state}
        raise QuintainError(f"{path.name} has no weights under '{key}'. {suggest(key, sorted(known))}")
    if not state:
        raise QuintainError(f"{path.name} holds no weights. Save them with `torch.save(model.state_dict(), path)`.")
    return state if key is None else chosen


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        if file.read(9)[8:] == b"{":
            return safetensors.torch.load_file(path)
    try:
        return torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:  # Only now: torch has already refused the formats that are programs.
        reader = types.SimpleNamespace(__name__="", Unpickler=_Unpickler, load=lambda f, **_: _Unpickler(f).load())
        return torch.load(path, "cpu", reader, weights_only=False)


class _Placeholder(dict[Any, Any]):
    """Stands for an object of any class, and holds its items and attributes."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __call__(self, *arguments: Any) -> "_Placeholder":
        return _Placeholder()

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.update(state)

    def append(self, item: Any) -> None:
        self[len(self)] = item

    add = append


class _Unpickler(pickle.Unpickler):
    """Imports nothing that the file names. It builds tensors, and placeholders for all else."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda data, offset, size, stride, *_: _rebuild_tensor_v2(data, offset, size, stride, False, {})
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module in ("builtins", "__builtin__") and name == "set":
            return set
        if (module, name) == ("collections", "OrderedDict"):  # Python 2 passes its items as an argument.
            return OrderedDict
        return type("Placeholder", (_Placeholder,), {})  # A class of its own, since a pickle can change a class.


def _tensors(saved: Any) -> Iterator[tuple[str, Tensor]]:
    """Depth first. A container that holds itself is entered once."""
    pending: list[tuple[Any, str, tuple[int, ...]]] = [(saved, "", ())]
    room = _MOST_VALUES  # Containers that share their parts can make a small file vast.
    while pending:
        value, path, above = pending.pop()
        if isinstance(value, Tensor):
            yield path[:-1], value.detach()
        elif isinstance(value, Mapping | list | tuple) and id(value) not in above:
            items = list(value.items() if isinstance(value, Mapping) else enumerate(value))
            if isinstance(value, _Placeholder) and "_modules" in value:  # A whole model, from `torch.save(model)`.
                unsaved = value.get("_non_persistent_buffers_set") or ()
                items = [item for part in _MODULE_PARTS for item in value[part].items() if item[0] not in unsaved]
            if (room := room - len(items)) < 0:
                raise ValueError("too many values")
            pending += [(item, f"{path}{name}.", (*above, id(value))) for name, item in reversed(items)]
