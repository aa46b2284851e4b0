"""Weights as people save them, read without running any code from the file."""

import argparse
import os
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from quintain.core.errors import QuintainError

State = dict[str, Tensor]

_WRAPPERS = ("state_dict", "model_state_dict", "model_state", "model", "net", "weights")
# Training scripts often keep their arguments and their best accuracy beside the weights.
_INERT: list[Any] = [
    argparse.Namespace,
    np.dtype,
    np.float64().__reduce__()[0],
    (np.float64().__reduce__()[0], "numpy.core.multiarray.scalar"),
    *(type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8")),
]
_ODD_COUNT = 1009


def read_state(path: Path) -> State:
    """The tensors of a safetensors file, or of a state dict that `torch.save` wrote, bare or in a wrapper."""
    if path.is_dir():
        raise QuintainError("A checkpoint is one file, not a folder.")
    with path.open("rb") as file:
        plain = file.read(9)[8:] == b"{"
    try:
        with torch.serialization.safe_globals(_INERT):
            saved = safetensors.torch.load_file(path) if plain else torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise QuintainError(
            f"{path.name} holds pickled objects, which could run code, or is no checkpoint. "
            "Save the weights alone, with `torch.save(model.state_dict(), path)` or as safetensors."
        ) from error
    except Exception as error:  # A damaged file can raise anything.
        raise QuintainError(f"{path.name} is neither safetensors nor a saved state dict.") from error
    if _is_state(saved):
        return dict(saved)
    inner = {key: value for key, value in saved.items() if _is_state(value)} if isinstance(saved, Mapping) else {}
    for key in inner if len(inner) == 1 else _WRAPPERS:
        if key in inner:
            return dict(inner[key])
    found = f"several state dicts ({', '.join(map(str, inner))})" if inner else "no state dict"
    raise QuintainError(f"{path.name} holds {found}. Save the model's own with `torch.save(model.state_dict(), path)`.")


def _is_state(value: Any) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(map(torch.is_tensor, value.values()))


def _bare(state: Mapping[str, Tensor]) -> dict[str, str]:
    """Each key without what wrappers add (`module.`, `model.`, `_orig_mod.`), and the key itself."""
    paths = {key: [part for part in key.split(".") if part != "_orig_mod"] for key in state}
    shared = len(os.path.commonprefix([path[:-1] for path in paths.values()]))  # noqa: RUF071
    return {".".join(path[shared:]): key for key, path in paths.items() if path[-1] != "num_batches_tracked"}


def load_state(module: nn.Module, state: State) -> None:
    """Load every weight or none. The state may be that of the one part of `module` that has the parameters."""
    given, total = _bare(state), len(list(module.parameters()))
    holders = [part for part in module.modules() if len(list(part.parameters())) == total]
    holder = min(holders, key=lambda part: len(_bare(part.state_dict()).keys() ^ given.keys()))
    own = holder.state_dict()
    wanted = _bare(own)
    faults = [f"lacks {key}" for key in wanted if key not in given]
    faults += [f"has an extra {key}" for key in given if key not in wanted]
    for key in (key for key in wanted if key in given):
        if (shape := state[given[key]].shape) != own[wanted[key]].shape:
            faults.append(f"has {key} of shape {tuple(shape)}, not {tuple(own[wanted[key]].shape)}")
    if faults:
        more = f", and {len(faults) - 2} more differences" if len(faults) > 2 else ""
        raise QuintainError(f"The checkpoint does not fit the model: it {' and '.join(faults[:2])}{more}.")
    if not any(tensor.is_meta for tensor in own.values()):
        holder.load_state_dict(own | {wanted[key]: state[given[key]] for key in wanted})


def fitted(build: Callable[[int], nn.Module], state: State) -> tuple[nn.Module, int]:
    """The architecture, without weights, with as many classes as the state has; and that number."""
    given = _bare(state)
    with torch.device("meta"):
        probe = build(_ODD_COUNT).state_dict()
        heads = [key for key, own in _bare(probe).items() if probe[own].shape[:1] == (_ODD_COUNT,) and key in given]
        classes = len(state[given[heads[-1]]]) if heads else _ODD_COUNT
        module = build(classes)
    load_state(module, state)
    return module, classes
