"""A faster copy of a module that computes the same function.

Batch norms fold into their convolutions, max-pooling moves ahead of ReLU, weights are packed, and tensors stay
channels-last. Symbolic tracing cannot follow a branch on data, so such a module gets the last two alone.
"""

import contextlib
import copy
import random
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from quintain.tasks.nn.accelerate.packing import pack


class Unfusable(Exception):
    """Says why the original must run instead."""


def fuse(module: nn.Module, like: Tensor) -> nn.Module:
    """A traced copy or, failing that on a CPU, an `Untraced` one. It is checked on rows shaped like `like`'s."""
    if any(part._forward_hooks or part._forward_pre_hooks for part in module.modules()):
        raise Unfusable("it has forward hooks")
    generator = torch.Generator().manual_seed(0)
    probes = [(torch.rand(n, *like.shape[1:], generator=generator) ** n).to(like) for n in (1, 3)]
    try:
        with torch.no_grad():
            twin = copy.deepcopy(module).requires_grad_(False)
            before = _state(twin)
            expected = [twin(probe.clone()) for probe in probes]
            if before != _state(twin) or not torch.equal(expected[0], twin(probes[0].clone())):
                raise Unfusable("it draws random numbers or keeps state between calls")
            fused = _faster(twin, module, probes[0])
            for probe, reference in zip(probes, expected, strict=True):
                answer = fused(probe.clone(memory_format=torch.channels_last))
                if not torch.allclose(answer, reference, rtol=0, atol=1e-4 * float(reference.abs().max())):
                    raise Unfusable("the fused copy answers differently")
    except Unfusable:
        raise
    except Exception as error:  # Copying and running a stranger's code can raise anything.
        raise Unfusable(_untraceable(error)) from error
    return fused


def _faster(twin: nn.Module, module: nn.Module, probe: Tensor) -> nn.Module:
    try:
        return _rewrite(fx.symbolic_trace(twin))
    except Exception as error:
        if not probe.is_cpu:
            raise
        return Untraced(copy.deepcopy(module), probe, _untraceable(error))  # The trace may have left marks on `twin`.


def _untraceable(error: Exception) -> str:
    return f"it cannot be traced ({type(error).__name__}: {str(error)[:80]})"


class Untraced(nn.Module):
    """A module's own code on packed layers. Its input is channels-last unless it cannot take that, as `view` cannot."""

    def __init__(self, twin: nn.Module, probe: Tensor, reason: str) -> None:
        super().__init__()
        self.twin, self.reason = twin.requires_grad_(False), reason
        pack(twin)
        self._channels_last = self._attempt(probe) is not None

    def _attempt(self, x: Tensor) -> Any:
        with contextlib.suppress(RuntimeError):
            return self.twin(x.clone(memory_format=torch.channels_last))
        return None

    def forward(self, x: Tensor) -> Any:
        answer = self._attempt(x) if self._channels_last else None  # The probe may have taken another branch.
        return self.twin(x.clone(memory_format=torch.contiguous_format)) if answer is None else answer


def random_state() -> list[Any]:
    """Changes whenever a number is drawn from a global generator."""
    numpy: Any = np.random.get_state()
    cuda = torch.cuda.get_rng_state().tolist() if torch.cuda.is_initialized() else None
    return [random.getstate(), numpy[1].tobytes(), numpy[2:], torch.get_rng_state().numpy().tobytes(), cuda]


def _state(module: nn.Module) -> list[Any]:
    attributes = [
        len(value) if isinstance(value, list | dict | set) else value
        for part in module.modules()
        for value in vars(part).values()
        if isinstance(value, int | float | list | dict | set)
    ]
    return [random_state(), attributes, [buffer.double().sum().item() for buffer in module.buffers()]]


class Halve(nn.Module):
    """2×2 max-pooling that does not also work out where each maximum was, as torch's does."""

    def __init__(self, pool: nn.MaxPool2d) -> None:
        super().__init__()
        self.pool = pool

    def forward(self, x: Tensor) -> Any:
        if x.shape[-1] % 2 or x.shape[-2] % 2 or x.is_cuda or x.requires_grad:  # A backward pass needs the places.
            return self.pool(x)
        rows = torch.maximum(x[..., ::2, :], x[..., 1::2, :])
        return torch.maximum(rows[..., ::2], rows[..., 1::2])


def _rewrite(traced: fx.GraphModule) -> fx.GraphModule:
    def layer(node: Any) -> Any:
        return traced.get_submodule(node.target) if getattr(node, "op", "") == "call_module" else None

    def only_input(node: fx.Node) -> Any:
        """The node that feeds this one and nothing else."""
        source = node.args[0] if len(node.args) == 1 else None
        return source if isinstance(source, fx.Node) and len(source.users) == 1 else None

    for node in list(traced.graph.nodes):
        source = only_input(node)
        if node.op == "call_method" and node.target == "view":
            node.target = "reshape"  # A channels-last tensor cannot be viewed flat.
        elif type(layer(node)) is nn.BatchNorm2d and type(layer(source)) is nn.Conv2d:
            if layer(node).track_running_stats:
                # A new name, since the convolution may be called elsewhere without this norm.
                traced.add_submodule(f"fused_{node.name}", fuse_conv_bn_eval(layer(source), layer(node)))
                source.target = f"fused_{node.name}"
                node.replace_all_uses_with(source)
                traced.graph.erase_node(node)
        elif type(layer(node)) is nn.MaxPool2d and type(layer(source)) is nn.ReLU and only_input(source):
            source.target, node.target = node.target, source.target
    for name, pool in list(traced.named_modules()):
        plain = type(pool) is nn.MaxPool2d and (pool.padding, pool.dilation, pool.return_indices) == (0, 1, False)
        if plain and pool.kernel_size == pool.stride in (2, (2, 2)):
            traced.set_submodule(name, Halve(pool))
    traced.delete_all_unused_submodules()
    traced.recompile()
    pack(traced)
    return traced.requires_grad_(False).to(memory_format=torch.channels_last)
