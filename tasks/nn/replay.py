"""Gradients through code that hides them: record a classifier's operators, then run them again under autograd.

The record is taken below autograd and below Python, so it holds no `no_grad`, inference mode, hook, custom backward
pass or TorchScript. What still has no derivative (rounding, a cast to integers, a look-up, a trip through NumPy) keeps
its value and is given that of a straight line: BPDA, from Athalye, Carlini and Wagner, "Obfuscated gradients give a
false sense of security", ICML 2018.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_ROUNDINGS = {"round", "floor", "ceil", "trunc", "fix"}
_STEPS = {"sign", "sgn", "floor_divide", "heaviside", "gt", "ge", "lt", "le"}
_SELECTIONS = {"gt", "ge", "lt", "le", "topk", "kthvalue"}
_REMAINDERS = {"remainder", "fmod", "frac"}
"""x − x mod q is a rounding, so the remainder counts as a constant."""
_WAVES = {"sin", "cos"}
_MANY_TURNS = 100
"""A wave whose argument spreads over more radians than this has, on average, no slope."""
_ALIASES = {"detach", "alias"}
_LAYERS = {"addmm", "mm", "bmm", "linear", "matmul", "convolution", "conv2d"}
_AFFINE = {"add", "sub", "mul", "div", "neg", "to", "_to_copy", "clone", "view", "reshape", "contiguous", *_ALIASES}
_EXITS = {"numpy", "__array__", "__dlpack__", "tolist"}
_INPUT = frozenset([-1])


class Replay:
    """A function from images to logits, with the same answers and a gradient.

    Where all that follows one set of logits depends on nothing else, as a softmax, a rounding or a one-hot label
    does, it answers with those logits instead, in the rows where they give the same label. So it does with the logits
    by which a model changes its own input, as a defense does that first pushes an image away from the boundary.
    """

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self.function = function
        self.left_torch = False
        """Whether a result has depended on code outside torch, whose derivative is a guess."""
        self.selects = False
        """Whether values have been compared or ranked before the logits, so that these may jump."""

    def __call__(self, x: Tensor) -> Tensor:
        tape = _Tape()
        given = x.detach().clone()
        start = tape.mark(given)
        # The replay draws the same random numbers, and TorchScript must not fuse operators out of sight.
        forked = torch.random.fork_rng([x.device] if x.is_cuda and torch.cuda.is_initialized() else [])
        unfused = torch.jit.optimized_execution(False)  # type: ignore[attr-defined]
        with forked, torch.no_grad(), unfused, _Exits(tape), tape:
            answer = self.function(given)
        end, shape = tape.mark(answer), answer.shape
        tape.held.clear()

        player = _Player(start, x.clone(), shape, tape.written)
        # Code that never expected a backward pass may overwrite what one needs.
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved):
            for call in tape.calls:
                player.play(call)
        self.left_torch |= end.key in player.foreign
        self.selects |= player.selects
        answer = player.value(end).double()
        for logits in (player.logits if player.heads.get(end.key) == player.logits_heads else None, player.consulted):
            if logits is not None:
                answer = torch.where((logits.argmax(1) == answer.argmax(1))[:, None], logits.double(), answer)
        return answer


@dataclass(frozen=True)
class _Slot:
    """A recorded tensor. Two that view the same memory alike, as `detach` and `.data` give, share a key."""

    key: tuple[Any, ...]
    constant: Tensor | None = None
    """Its value, if no recorded operator made it."""


@dataclass(frozen=True)
class _Call:
    name: str
    """Without the underscore of an in-place operator. `exit` is a tensor leaving torch, and `entry` one coming in."""
    operator: Any
    arguments: Any
    results: list[_Slot]


class _Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[_Call] = []
        self.held: dict[tuple[Any, ...], Any] = {}
        """The storage of every key, so that no address serves twice."""
        self.written: set[int] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operator imports the compiler, which takes seconds.

    def mark(self, tensor: Tensor, made: bool = True) -> _Slot:
        storage = tensor.untyped_storage()
        key = (storage._cdata, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
        known = made or key in self.held
        self.held[key] = storage
        return _Slot(key, None if known else tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name == "lift_fresh":
            self.calls.append(_Call("entry", args[0].clone().clone, ((), {}), [self.mark(args[0])]))
            return args[0]
        arguments = tree_map_only(Tensor, functools.partial(self.mark, made=False), (args, kwargs or {}))
        result = func(*args, **(kwargs or {}))
        results = [self.mark(leaf) for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if func._schema.is_mutable:
            self.written.update(slot.key[0] for slot in results)
        self.calls.append(_Call(name.rstrip("_"), func, arguments, results))
        return result


class _Exits(TorchFunctionMode):
    def __init__(self, tape: _Tape) -> None:
        super().__init__()
        self.tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in _EXITS:
            self.tape.calls.append(_Call("exit", lambda tensor: (), ((self.tape.mark(args[0], False),), {}), []))
        return func(*args, **(kwargs or {}))


class _Player:
    """Runs a tape's calls, and follows what depends on the input."""

    def __init__(self, start: _Slot, x: Tensor, shape: torch.Size, written: set[int]) -> None:
        self.values = {start.key: x}
        self.shape, self.written = shape, written
        self.heads = {start.key: _INPUT}
        """For what depends on the input, the sets of logits through which it does, or `_INPUT` if through none."""
        self.affine: set[Any] = set()
        self.logits: Tensor | None = None
        self.logits_heads = _INPUT
        self.informed: set[Any] = set()
        """What depends on any logits."""
        self.consulted: Tensor | None = None
        """The logits on which an image first depended."""
        self.input_shape, self.selects = x.shape, False
        self.sources = {x.shape: x.clone()}
        """By shape, the latest tensor after which the gradient was lost."""
        self.outside: frozenset[int] = frozenset()
        """The heads of all that has left torch."""
        self.foreign: set[Any] = set()

    def value(self, slot: _Slot) -> Tensor:
        if slot.key not in self.values:
            assert slot.constant is not None
            fragile = slot.key[0] in self.written or slot.constant.is_inference()
            self.values[slot.key] = slot.constant.detach().clone() if fragile else slot.constant.detach()
        return self.values[slot.key]

    def play(self, call: _Call) -> None:
        args, kwargs = tree_map_only(_Slot, self.value, call.arguments)
        slots = [leaf for leaf in tree_leaves(call.arguments) if isinstance(leaf, _Slot) and leaf.key in self.heads]
        if call.name.endswith("_like") or call.name.startswith("new_"):  # These read only a shape.
            slots = []
        heads = frozenset[int]().union(*(self.heads[slot.key] for slot in slots))
        foreign = any(slot.key in self.foreign for slot in slots)
        informed = any(slot.key in self.informed for slot in slots)
        self.selects |= call.name in _SELECTIONS and bool(slots) and not informed
        if call.name == "exit":
            self.outside |= heads
        elif call.name == "entry" and call.results[0].key[2].numel() > 1:
            heads, foreign = self.outside, bool(self.outside)

        results = [leaf for leaf in tree_leaves(self._run(call, args, kwargs)) if isinstance(leaf, Tensor)]
        if not any(result.requires_grad for result in results):
            for source in (self.values[slot.key] for slot in slots if self.values[slot.key].requires_grad):
                self.sources[source.shape] = source.clone()
                if results and results[0].ndim == source.ndim and results[0].numel() > source.numel():
                    self._broadcast(source, results[0].shape)
        affine = call.name in _AFFINE and all(slot.key in self.affine for slot in slots)
        for slot, result in zip(call.results, results, strict=True):
            if heads:
                result = self._mend(call, result)
                self._follow(slot.key, result, _INPUT if call.name in _LAYERS else heads, affine)
            if informed:
                self.informed.add(slot.key)
                if self.consulted is None and result.shape == self.input_shape:
                    self.consulted = self.logits
            if foreign:
                self.foreign.add(slot.key)
            self.values[slot.key] = result

    def _run(self, call: _Call, args: Any, kwargs: Any) -> Any:
        if call.name in _ALIASES:
            return args[0]
        if call.name in _WAVES and args[0].requires_grad:
            fast = args[0].detach().std(tuple(range(1, args[0].ndim)), keepdim=True) > _MANY_TURNS
            result = getattr(torch, call.name)(torch.where(fast, args[0].detach(), args[0]))
            return args[0].copy_(result) if call.operator._schema.is_mutable else result
        stepped = call.name in _ROUNDINGS | _STEPS | _REMAINDERS or kwargs.get("rounding_mode")
        if not stepped or not isinstance(args[0], Tensor) or not args[0].requires_grad:
            return call.operator(*args, **kwargs)
        source = args[0].clone()
        result = call.operator(*tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), args), **kwargs)
        if call.name in _REMAINDERS:
            result = result + 0 * source
        elif result.is_floating_point():
            result = result + (source - source.detach()) if call.name in _ROUNDINGS else _fitted(result, source)
        return args[0].copy_(result) if call.operator._schema.is_mutable else result

    def _broadcast(self, source: Tensor, shape: torch.Size) -> None:
        """A comparison with several thresholds at once, as in a thermometer code."""
        if all(own in (1, size) for own, size in zip(source.shape, shape, strict=True)):
            self.sources[shape] = source.expand(shape).clone()

    def _mend(self, call: _Call, result: Tensor) -> Tensor:
        if not result.requires_grad and result.is_floating_point() and result.shape in self.sources:
            return _fitted(result, self.sources[result.shape])
        if result.requires_grad and call.name not in _ALIASES:
            result.register_hook(_finite)  # One NaN, such as the slope of √0, would drown every other path.
        return result

    def _follow(self, key: Any, result: Tensor, heads: frozenset[int], affine: bool) -> None:
        self.affine.discard(key)
        if result.shape == self.shape and result.is_floating_point() and (affine or heads == _INPUT):
            heads = frozenset([len(self.values)]) if heads == _INPUT else heads
            self.affine.add(key)
            self.informed.add(key)
            self.logits, self.logits_heads = result.clone(), heads
        self.heads[key] = heads


def _finite(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.nan_to_num(0, 0, 0)


def _fitted(result: Tensor, source: Tensor) -> Tensor:
    """`result`, with the derivative of the line that best fits it to `source` in each row."""
    fixed = source.detach().to(result.dtype)
    within = tuple(range(1, source.ndim))
    centred = fixed - fixed.mean(within, keepdim=True)
    slope = (centred * result).mean(within, keepdim=True) / centred.square().mean(within, keepdim=True)
    return result + slope.nan_to_num(0, 0, 0) * (source.to(result.dtype) - fixed)
