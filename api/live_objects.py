"""Turning the objects that `evaluate` is given into the entries of a campaign."""

import contextlib
import inspect
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from quintain.core import live, registry
from quintain.core.errors import QuintainError
from quintain.core.spec import Entry, Method, Spec
from quintain.core.work import Json
from quintain.tasks.images.data.in_memory import LabelledImages
from quintain.tasks.images.victims.live import Adapter, as_module
from quintain.tasks.nn.borrowing import Borrowed

_KINDS = {"attacks": "attack", "defenses": "defense", "of": "defense"}
"""The kind of method that each key lists."""
_PARAMETERS = {
    **dict.fromkeys(("x", "image", "images", "img", "imgs", "input", "inputs", "inpt", "batch"), "on-images"),
    **dict.fromkeys(("z", "logit", "logits", "scores"), "on-logits"),
}
_PLUGIN = """\
from pathlib import Path

import torch

from quintain.core import live

live.add(torch.load(Path(__file__).with_name("objects.pt"), map_location="cpu", weights_only=False))
"""


class LiveObjects:
    def __init__(self, borrowed: Borrowed, images: LabelledImages, common: Json) -> None:
        """The settings in `common` are those of every model, surrogates too."""
        self._borrowed, self._images, self._common = borrowed, images, common
        self.by_id: dict[str, Any] = {}
        self.device = "auto"
        """Where the last model is, as `execution.device` says it."""

    def convert(self, value: Any, key: str) -> Any:
        """The value of a key in JSON's types, with an id in place of each object."""
        if inspect.isclass(value):
            if not issubclass(value, Spec):
                raise QuintainError(f"{key}: give an instance of {value.__name__}, and not the class.")
            value = value()
        if isinstance(value, Spec):
            return self._spec(value)
        if isinstance(value, list | tuple):
            return [self.convert(item, key) for item in value]
        if isinstance(value, str | Mapping) and key in _KINDS and (defined := _defined_here(_KINDS[key], value)):
            return self._spec(defined)
        if isinstance(value, Mapping):
            entry = dict(value)
            if callable(function := entry.get("call")):
                self._borrowed.add(function)
                entry = {"label": _title(function), **entry, "call": None, "live": {"id": self._add(function)}}
            return {name: self.convert(item, key if name == "grid" else name) for name, item in entry.items()}
        if not callable(value):
            return plain(value)
        if _KINDS.get(key) == "defense":
            return self.convert({"name": _acts_on(value), "call": value}, key)
        if key in _KINDS:
            raise QuintainError(f"{key}: {_title(value)} is no attack. Subclass quintain.ScoreAttack.")
        return self._victim(value)

    def as_plugin(self, folder: Path) -> str:
        """A plug-in file that brings the objects, as they are now, to the workers of a cluster."""
        try:
            with _own_code_by_value():
                torch.save(self.by_id, folder / "objects.pt", pickle_module=cloudpickle)
        except Exception as error:
            raise QuintainError(f"The model cannot travel to a cluster ({error!r}). Leave out `client`.") from error
        (folder / "objects.py").write_text(_PLUGIN)
        return str(folder / "objects.py")

    def _add(self, value: Any) -> str:
        identity = live.new_id(_title(value))
        self.by_id[identity] = value
        return identity

    def _victim(self, model: Any) -> Json:
        module, device = as_module(model, self._images, self._borrowed)
        self.device = "cuda" if device.type == "cuda" else "cpu"
        identity = live.new_id(_title(model))
        self.by_id[identity] = module
        entry = {"name": "live", "model": {"id": identity}, "label": _title(model), **self._common}
        return {**entry, "optimize": not isinstance(module, Adapter)}  # No copy could reach a function's modules.

    def _spec(self, spec: Spec) -> Json:
        head: Json = {"name": spec.name} if isinstance(spec, Method) else {}
        opaque: set[str] = set()
        if isinstance(spec, Method) and not type(spec).__module__.startswith("quintain."):
            head, opaque = {"name": self._add(spec)}, live.opaque_fields(spec)
            head |= {"label": spec.label or _title(spec)} if isinstance(spec, Entry) else {}
        settings = sorted(spec.model_fields_set - opaque - head.keys())
        return {**head, **{name: self.convert(getattr(spec, name), name) for name in settings}}


def plain(value: Any) -> Any:
    """A setting that was given as a small tensor or array, such as `mean`, in Python's own types."""
    if isinstance(value, Tensor | np.ndarray):
        return value.squeeze().tolist()
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def _title(value: Any) -> str:
    if isinstance(value, Method) and value.name:
        return value.name
    return str(getattr(value, "__name__", type(value).__name__)).strip("<>")


def _defined_here(kind: str, entry: str | Mapping[str, Any]) -> Any:
    """The method that an entry names, if this program and not Quintain or a plug-in file defined it."""
    settings = {"name": entry} if isinstance(entry, str) else entry
    for method in registry.visible(kind, str(settings.get("name")))[-1:]:
        if not (method.__module__.startswith("quintain") or method.__bundle__):
            return method.model_validate(dict(settings))
    return None


def _acts_on(function: Any) -> str:
    """Both kinds of function take a tensor, so only its parameter's name can tell them apart."""
    with contextlib.suppress(ValueError, StopIteration, KeyError):
        signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
        return _PARAMETERS[next(iter(signature.parameters))]
    entry = f'{{"name": "on-images", "call": {_title(function)}}}'
    raise QuintainError(f'defenses: say what the function acts on, as in {entry}, or "on-logits".')


@contextlib.contextmanager
def _own_code_by_value() -> Iterator[None]:
    """Workers have the installed libraries, but not the program's own modules, nor what it has changed in them."""
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    already = cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            file = str(vars(module).get("__file__")) if inspect.ismodule(module) else ""
            own = file.endswith(".py") and not file.startswith(installed) and "-packages/" not in file
            if own and name == module.__name__ and name.partition(".")[0] != "quintain" and name not in already:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
