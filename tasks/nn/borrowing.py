"""Running a program's own modules in evaluation mode, and handing them back as they were."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

_MODAL = nn.modules.batchnorm._BatchNorm | nn.modules.dropout._DropoutNd
_DEPTH = 4
_LONGEST_CONTAINER = 1000


class Borrowed(contextlib.ExitStack):
    """On exit, every module that was added has the mode, `requires_grad`, device and buffers that it came with."""

    def __init__(self) -> None:
        super().__init__()
        self._modules: dict[int, nn.Module] = {}
        self.was_training = False
        """Whether a batch norm or a dropout came in training mode."""

    def add(self, holder: Any) -> list[nn.Module]:
        """Put in evaluation mode the modules that an object is, holds, or names as a function, and return them."""
        found: dict[int, nn.Module] = {}
        for root in _reachable(holder, _DEPTH, set()):
            found |= {id(module): module for module in root.modules()}
            for module in root.modules():
                if id(module) not in self._modules:
                    self._keep(module)
            with contextlib.suppress(NotImplementedError):  # An exported program has one mode.
                was_training = getattr(root, "training", False)
                root.eval()
                if was_training:  # A module may override `train`, to merge weights or drop what it has computed.
                    self.callback(root.train)
        return list(found.values())

    @contextlib.contextmanager
    def adding_called(self, known: list[nn.Module]) -> Iterator[None]:
        """Before this thread runs a module that is not `known`, add it, also to that list."""
        thread, seen = threading.get_ident(), set(map(id, known))

        def hook(module: nn.Module, _: Any) -> None:
            if threading.get_ident() == thread and id(module) not in seen:
                known.extend(new := [each for each in self.add(module) if id(each) not in seen])
                seen.update(map(id, new))

        with nn.modules.module.register_module_forward_pre_hook(hook):
            yield

    def _keep(self, module: nn.Module) -> None:
        self._modules[id(module)] = module
        if hasattr(module, "training"):  # Frozen TorchScript has no mode.
            self.was_training |= module.training and isinstance(module, _MODAL)
            self.callback(setattr, module, "training", module.training)
        tables: tuple[Any, ...] = module._parameters, module._buffers
        for table in tables:
            for name, tensor in list(table.items()):
                if tensor is None or nn.parameter.is_lazy(tensor):
                    continue
                self.callback(table.__setitem__, name, tensor)
                if tensor.is_inference():  # No gradient can pass it, but one can pass its copy.
                    table[name] = nn.Parameter(tensor.clone(), False) if table is tables[0] else tensor.clone()
                elif table is tables[1]:
                    self.callback(_restore_values, tensor, tensor.detach().clone())
                elif tensor.is_leaf:
                    self.callback(_restore_weight, tensor, tensor.device, tensor.requires_grad)


def _restore_weight(weight: Tensor, device: torch.device, requires_grad: bool) -> None:
    weight.requires_grad_(requires_grad)
    if weight.device != device:
        weight.data = weight.data.to(device)
        if weight.grad is not None:
            weight.grad.data = weight.grad.data.to(device)


def _restore_values(buffer: Tensor, values: Tensor) -> None:
    if buffer.is_sparse or not torch.equal(
        buffer, values
    ):  # Writing would spoil a backward pass that is still to come.
        with torch.no_grad():
            buffer.resize_as_(values).copy_(values)


def _reachable(value: Any, depth: int, seen: set[int]) -> Iterator[nn.Module]:
    if id(value) in seen or depth < 0 or inspect.ismodule(value) or inspect.isclass(value):
        return
    seen.add(id(value))
    inner: list[Any] = []
    if isinstance(value, nn.Module):
        yield value
        inner = [each for part in value.modules() for name, each in vars(part).items() if name != "_modules"]
    elif inspect.isfunction(value):
        inner = [value.__globals__.get(name) for name in value.__code__.co_names] + list(value.__defaults__ or ())
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                inner.append(cell.cell_contents)
    elif inspect.ismethod(value):
        inner = [value.__self__, value.__func__]
    elif isinstance(value, functools.partial):
        inner = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, list | tuple | dict):
        inner = list(value.values() if isinstance(value, dict) else value) if len(value) <= _LONGEST_CONTAINER else []
    elif not isinstance(value, Tensor):
        inner = list(getattr(value, "__dict__", {}).values())
    for each in inner:
        yield from _reachable(each, depth - 1, seen)
