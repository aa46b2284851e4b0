"""Answering a query by recomputing only what its difference from an earlier query can change.

An attack such as Square sends, for each image, its best candidate so far with one small edit. Each such image has a
lane, which holds that candidate's activations. The next query is nearer either to them or to the last query, which
tells whether the last edit was kept. What to recompute always comes from comparing pixels, so a wrong guess of the
lane costs time and changes no answer. ZOO and One-pixel send many edits of one image at once, which share its lane.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, fx

from quintain.core.steps import Array
from quintain.tasks.nn.accelerate.fusion import Unfusable
from quintain.tasks.nn.accelerate.lanes import Patch, Store
from quintain.tasks.nn.accelerate.locality import Layer, Reach, local_layers

_BYTES = 2**29
LANES = 256
_MARKS = 64
"""The values by which a query finds its lane."""
_LAYER_COST, _VALUE_COST = 1.5e7, 80
"""What patching adds for a sliding layer in each call, and for each value of that layer, in multiplications."""


def _changed(x: Array, y: Array) -> Array:
    """(N, 2, 2): the first corner and the corner beyond the last of the box in which each pair of images differs."""
    differs = (x != y).any(axis=1)
    lines = differs.any(axis=2), differs.any(axis=1)
    first = np.stack([line.argmax(axis=1) for line in lines], axis=1)
    last = np.stack([line.shape[1] - line[:, ::-1].argmax(axis=1) for line in lines], axis=1)
    return np.stack([first, np.where(lines[0].any(axis=1)[:, None], last, 1)], axis=1)


def _area(boxes: Array) -> Array:
    return (boxes[:, 1] - boxes[:, 0]).prod(axis=1)


def _covering(first: Array, beyond: Array, limit: Any) -> tuple[Array, Array]:
    """The corners and the one size of windows that hold these boxes and stay inside `limit`."""
    first = np.maximum(first, 0)
    size = np.maximum((np.minimum(beyond, limit) - first).max(axis=0), 1)
    return np.minimum(first, limit - size), size


def _nearly_equal(x: Array, y: Array) -> Array:
    return (x != y).mean(axis=(1, 2, 3)) < 0.01  # type: ignore[no-any-return]


class Patcher:
    """A traced network on the CPU."""

    def __init__(self, network: fx.GraphModule, example: Tensor) -> None:
        self._network, self._dtype, self._shape = network, example.dtype, example.shape[1:]
        self._layers = layers = local_layers(network, example)
        gains = [(each.reach.products - _VALUE_COST) * math.prod(each.shape) for each in layers.values() if each.reach]
        if not gains:
            raise Unfusable("it does not begin with convolutions")
        self.fewest = _LAYER_COST * len(gains) / max(1, sum(gains))
        """The rows that a call needs to gain anything."""
        # A layer that follows one source place by place needs only that source's patch.
        following = {node for node, layer in layers.items() if layer.in_place and len(layer.sources) == 1}
        margins = {node: self._margins(node) for node in layers if not following.issuperset(node.users)}
        values = sum(len(fills) * math.prod(layers[node].shape) for node, fills in margins.items())
        self._lane_bytes = example.element_size() * values + 8 * example[0].numel()
        self._room = min(LANES, _BYTES // self._lane_bytes)
        if self._room < 2:
            raise Unfusable("its activations are too large to keep")
        self._stores = {
            node: {fill: Store(layers[node].shape, self._room, self._dtype, size, fill) for fill, size in fills.items()}
            for node, fills in margins.items()
        }
        self._interpreter = fx.Interpreter(network)
        self._interpreter.args_iter = iter(())  # Any parameter after the image takes its default.
        self._kept, self._last = np.empty((2, self._room, *self._shape), np.float32)
        self._marked = np.random.default_rng(0).integers(example[0].numel(), size=_MARKS)
        self._marks = np.empty((self._room, _MARKS), np.float32)
        self.nbytes = 0
        """It grows as lanes are first used."""
        self.forget()
        self._check(example)

    def _margins(self, node: fx.Node) -> dict[float, int]:
        """How far the layers that read a node reach beyond its edge, by what they pad it with."""
        margins: dict[float, int] = {}
        for layer in (self._layers[user] for user in node.users if user in self._layers):
            if reach := layer.reach:
                span, stride, padding = np.array([reach.span, reach.stride, reach.padding])
                after = (np.array(layer.shape[1:]) - 1) * stride + span - padding - self._layers[node].shape[1:]
                if margin := int(max(*padding, *after)):
                    margins[reach.fill] = max(margin, margins.get(reach.fill, 0))
        return margins or {0: 0}

    def forget(self) -> None:
        """Start again with empty lanes."""
        self._edits: list[tuple[dict[fx.Node, Patch], int]] = []
        """For each lane, the patches of its last call unless they are kept already, and its row in them."""
        self._order = np.empty(0, int)
        """The lanes of the last call."""

    def __call__(self, x: Array) -> Any:
        """The network's output, or None if these queries do not fit the lanes."""
        if x.shape[1:] != self._shape:
            return None
        marks = x.reshape(len(x), -1)[:, self._marked]
        lanes, known = self._lanes(x, marks)
        fresh = x[~known]
        if len(fresh) > 2 and len(siblings := fresh[_nearly_equal(fresh, fresh[0])]) > 2:
            # They are edits of an image that has no lane yet. It is the median of any three.
            return None if self(np.median(siblings[:3], axis=0)[None]) is None else self(x)
        if max(lanes.max() + 1, len(x)) > self._room:
            return None
        boxes = np.tile([(0, 0), x.shape[2:]], (len(x), 1, 1))
        if known.any():
            boxes[known] = self._catch_up(x if known.all() else x[known], lanes[known])
        output, patches = self._run(x, lanes, boxes)
        if len(fresh):
            for store in (store for stores in self._stores.values() for store in stores.values()):
                store.clear(slice(len(self._edits), len(self._edits) + len(fresh)))
        self._edits += [({}, 0)] * len(fresh)
        self.nbytes = max(self.nbytes, len(self._edits) * self._lane_bytes)
        for row, lane in enumerate(lanes.tolist()):
            self._edits[lane] = patches, row
        self._last[lanes], self._marks[lanes], self._order = x, marks, lanes
        self._keep(lanes[~known])
        return output

    def _lanes(self, x: Array, marks: Array) -> tuple[Array, Array]:
        """Each row's lane, and whether that is in use already. Only rows that are nearly equal share one."""
        used, order = len(self._edits), self._order
        same = len(x) == len(order) == len(set(order.tolist()))
        if same and np.count_nonzero(marks == self._marks[order], axis=1).min() > 0.75 * _MARKS:
            return order, np.ones(len(x), bool)
        lanes, known = np.zeros(len(x), int), np.zeros(len(x), bool)
        if used:
            alike = (marks[:, None] == self._marks[:used]).sum(axis=2, dtype=np.uint8)
            lanes = alike.argmax(axis=1)
            known[np.unique(lanes, return_index=True)[1]] = True
            known[~known] = _nearly_equal(x[~known], self._last[lanes[~known]])
            known &= alike.max(axis=1) >= _MARKS // 4
        lanes[~known] = used + np.arange((~known).sum())
        return lanes, known

    def _catch_up(self, x: Array, lanes: Array) -> Array:
        """Keep the edits that these queries build on, and return the boxes in which they differ from their lanes."""
        boxes, since_last = _changed(x, self._kept[lanes]), _changed(x, self._last[lanes])
        built_on = np.unique(lanes[_area(since_last) < _area(boxes)])
        self._keep(built_on)
        return np.where(np.isin(lanes, built_on)[:, None, None], since_last, boxes)

    def _keep(self, lanes: Array) -> None:
        self._kept[lanes] = self._last[lanes]
        calls: dict[int, list[int]] = {}
        for lane in lanes.tolist():
            calls.setdefault(id(self._edits[lane][0]), []).append(lane)
        for group in calls.values():
            rows = np.array([self._edits[lane][1] for lane in group])
            for node, patch in self._edits[group[0]][0].items():
                for store in self._stores[node].values():
                    store.keep(np.array(group), patch, rows)
        for lane in lanes.tolist():
            self._edits[lane] = {}, 0

    def _run(self, x: Array, lanes: Array, boxes: Array) -> tuple[Any, dict[fx.Node, Patch]]:
        interpreter = self._interpreter
        patches: dict[fx.Node, Patch] = {}
        values: dict[fx.Node, Any] = {}

        def window(node: fx.Node, corner: Array, size: Array, fill: float = 0) -> Tensor:
            patch = patches[node]
            if (patch.size == size).all() and (patch.corner == corner).all():
                return patch.values
            stores = self._stores[node]
            return stores.get(fill, next(iter(stores.values()))).window(lanes, patch, corner, size)

        def whole(node: fx.Node) -> Any:
            if node not in values:
                values[node] = window(node, np.zeros((len(x), 2), int), np.array(self._layers[node].shape[1:]))
                values[node] = values[node].clone() if values[node] is patches[node].values else values[node]
            return values[node]

        def call(node: fx.Node, fetch: Any) -> Any:
            return getattr(interpreter, node.op)(node.target, *fx.map_arg((node.args, node.kwargs), fetch))

        def patched(node: fx.Node, layer: Layer) -> Patch:
            limit = np.array(layer.shape[1:])
            if not layer.sources:
                corner, size = _covering(boxes[:, 0], boxes[:, 1], limit)
                cut = sliding_window_view(x, tuple(size), (2, 3))[np.arange(len(x)), :, corner[:, 0], corner[:, 1]]
                return Patch(torch.from_numpy(cut).to(self._dtype, memory_format=torch.channels_last), corner)
            if len(layer.sources) == 1 and not layer.reach:
                source = patches[layer.sources[0]]
                return Patch(call(node, lambda n: source.values if n in patches else values[n]), source.corner)
            first = functools.reduce(np.minimum, (patches[each].corner for each in layer.sources))
            beyond = functools.reduce(np.maximum, (patches[each].corner + patches[each].size for each in layer.sources))
            if layer.reach:
                return slid(node, layer.reach, first, beyond, limit)
            corner, size = _covering(first, beyond, limit)
            return Patch(call(node, lambda n: window(n, corner, size) if n in patches else values[n]), corner)

        def slid(node: fx.Node, reach: Reach, first: Array, beyond: Array, limit: Array) -> Patch:
            [source] = self._layers[node].sources
            span, stride, padding = np.array([reach.span, reach.stride, reach.padding])
            corner, size = _covering((first + padding - span) // stride + 1, -((-beyond - padding) // stride), limit)
            if (patches[source].size == self._layers[source].shape[1:]).all():
                return Patch(call(node, lambda _: patches[source].values), np.zeros_like(corner))
            seen = window(source, corner * stride - padding, (size - 1) * stride + span, reach.fill)
            return Patch(reach.unpadded(seen), corner)

        for node in self._network.graph.nodes:
            if layer := self._layers.get(node):
                patches[node] = patched(node, layer)
            elif node.target is getattr and node.args[0] in patches and node.args[1] in ("dtype", "device"):
                values[node] = getattr(patches[node.args[0]].values, node.args[1])
            else:
                values[node] = call(node, whole)
            for spent in interpreter.user_to_last_uses.get(node, ()):
                values.pop(spent, None)
                if spent not in self._stores:
                    patches.pop(spent, None)
        return values[node], patches

    def _check(self, example: Tensor) -> None:
        """Compare it with the network on edits at the corners and inside, some kept and some undone."""
        rng = np.random.default_rng(0)
        x = rng.random((2, *example.shape[1:]), np.float32)
        tolerance = 1e-4 if self._dtype == torch.float32 else 5e-2
        for turn, (down, across) in enumerate([(0, 0), (0, 0), (1, 1), (0.4, 0.7), (1, 0)]):
            query = x.copy()
            top, left = int(down * (x.shape[2] - 2)), int(across * (x.shape[3] - 2))
            query[:, :, top : top + 2, left : left + 2] = 9 * rng.random()  # Large, so that a missed output shows.
            x[turn % 2] = query[turn % 2]
            expected = self._network(torch.tensor(query).to(self._dtype, memory_format=torch.channels_last))
            found = self(query)
            if not isinstance(found, Tensor) or (found - expected).abs().max() > tolerance * expected.abs().max():
                raise Unfusable("recomputing part of it gives other answers")
        self.forget()
