"""Images as a program holds them: tensors, arrays, lists, data sets and loaders."""

import heapq
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from pydantic import Field
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from quintain.core import seeds
from quintain.core.errors import QuintainError
from quintain.core.spec import Spec
from quintain.core.steps import Array
from quintain.tasks.images.data.source import IMAGE_COLUMNS, LABEL_COLUMNS, pick_column
from quintain.tasks.images.data.split import Mean, Std

_SLACK = 1e-4
"""How far undoing a normalisation may take a pixel outside [0, 1]."""
_HALF_SLACK = 0.01
"""The same for images held in 16 bits."""


class ReadOptions(Spec):
    limit: int | None = Field(None, ge=1)
    """How many images to take: the first or, where they are sorted by class, a seeded draw."""
    seed: int = Field(0, ge=0)
    mean: Mean = None
    """With `std`, the normalisation that images outside [0, 1] have had."""
    std: Std = None


@dataclass(frozen=True)
class Form:
    """How the user's images differ from (N, C, H, W) in [0, 1]."""

    layout: str
    shift: Array
    scale: Array
    """A pixel is `value / scale + shift`."""

    def pixels(self, values: Array) -> Array:
        stack = {"NCHW": values, "NHW": values[:, None]}.get(self.layout)
        return np.asarray((np.moveaxis(values, 3, 1) if stack is None else stack) / self.scale + self.shift, np.float32)

    def values(self, pixels: Array) -> Array:
        stack: Array = (pixels - self.shift) * self.scale
        return {"NCHW": stack, "NHW": stack[:, 0], "NHWC": np.moveaxis(stack, 1, 3)}[self.layout]


@dataclass(frozen=True)
class LabelledImages:
    given: Tensor | Array
    """The images in the user's form. Of a data set or a loader, only those that were chosen."""
    rows: Array
    """Where the chosen images are in `given`."""
    pixels: Array
    labels: Array
    form: Form

    @classmethod
    def read(cls, x: Any, y: Any, options: ReadOptions) -> "LabelledImages":
        limit, seed = options.limit, options.seed
        if y is None:
            x, y = _collect(x, limit, seed)
        elif not isinstance(x, Tensor | np.ndarray):
            x = _stack(list(x))
        labels = _labels(y)
        if len(x) != len(labels) or not len(x):
            raise QuintainError(f"There are {len(x)} images and {len(labels)} labels.")
        rows = np.arange(len(x))
        if limit and limit < len(x):
            rows = _draw(len(x), limit, seed) if _sorted_by_class(labels) else rows[:limit]
        else:
            x = x.detach().clone() if isinstance(x, Tensor) else np.array(x)  # The caller may reuse its memory.
        values = _numpy(x[rows])
        slack = _HALF_SLACK if x.dtype.itemsize == 2 else _SLACK
        form = _form(values, options.mean, options.std, slack)
        return cls(x, rows, form.pixels(values).clip(0, 1), labels[rows], form)

    @property
    def device(self) -> torch.device:
        return self.given.device if isinstance(self.given, Tensor) else torch.device("cpu")

    def save(self, stem: Path) -> dict[str, str]:
        """Write them as a source of a campaign, in bytes where that loses nothing."""
        whole = (self.pixels * 255).round().astype(np.uint8)
        np.save(f"{stem}-images.npy", whole if np.array_equal(whole / np.float32(255), self.pixels) else self.pixels)
        np.save(f"{stem}-labels.npy", self.labels)
        return {"name": "arrays", "images": f"{stem}-images.npy", "labels": f"{stem}-labels.npy"}

    def replaced(self, examples: Mapping[int, Array]) -> Tensor | Array:
        """`given`, as floats of at least 32 bits, with (C, H, W) pixels in place of some of the chosen images."""
        values = _numpy(self.given)
        values = values.astype(np.float64 if values.dtype == np.float64 else np.float32)
        for sample, example in examples.items():
            if example.shape != self.pixels.shape[1:]:
                raise QuintainError(f"The victim took the images as {example.shape}. See `Client.examples`.")
            values[self.rows[sample]] = self.form.values(example[None])[0]
        return torch.from_numpy(values).to(self.device) if isinstance(self.given, Tensor) else values


def _numpy(values: Any) -> Array:
    if isinstance(values, Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values)


def _stack(images: Sequence[Any]) -> Tensor | Array:
    images = [each.convert("RGB") if isinstance(each, Image.Image) and each.mode == "P" else each for each in images]
    arrays = [_numpy(image) for image in images]
    if len(shapes := {array.shape for array in arrays}) != 1:
        raise QuintainError(f"The images must have one shape, but have {sorted(shapes)[:3] or 'none'}.")
    return torch.stack(images) if all(isinstance(image, Tensor) for image in images) else np.stack(arrays)


def _labels(y: Any) -> Array:
    labels = np.array([_numpy(each) for each in y]) if isinstance(y, list | tuple) else _numpy(y)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and ((labels != 0).sum(axis=1) == 1).all():
        labels = labels.argmax(axis=1)
    if labels.ndim != 1 or labels.dtype.kind not in "biuf" or (labels < 0).any() or (labels % 1).any():
        raise QuintainError("The labels must be class numbers that count from 0, or one-hot rows.")
    return labels.astype(np.int64)


def _sorted_by_class(labels: Array) -> bool:
    return bool(np.count_nonzero(np.diff(labels)) < len(np.unique(labels)) < len(labels))


def _draw(count: int, limit: int, seed: int) -> Array:
    return np.sort(seeds.stream(seed, "rows").permutation(count)[:limit])


def _collect(source: Any, limit: int | None, seed: int) -> tuple[Tensor | Array, Array]:
    """The images and labels of a data set or a loader, of which no more is read than the limit needs."""
    if isinstance(source, Tensor | np.ndarray) or not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
        raise QuintainError(f"Give labels as `y`, or a Dataset or DataLoader in place of the {type(source).__name__}.")
    indexed = isinstance(source, Sized) and hasattr(source, "__getitem__") and not isinstance(source, IterableDataset)
    pairs = _pairs(map(source.__getitem__, range(len(source))) if indexed else source)
    head = list(itertools.islice(pairs, limit))
    if len(head) == limit and _sorted_by_class(_labels([label for _, label in head])):
        if indexed:
            head = list(_pairs(source[row] for row in _draw(len(source), limit, seed).tolist()))
        else:
            head = _sample(itertools.chain(head, pairs), limit, seed)
    return _stack([image for image, _ in head]), _labels([label for _, label in head])


def _sample(pairs: Iterable[tuple[Any, Any]], limit: int, seed: int) -> list[tuple[Any, Any]]:
    """A seeded draw from a stream, in the stream's order."""
    rng = seeds.stream(seed, "rows")
    return [pair for _, pair in sorted(heapq.nsmallest(limit, enumerate(pairs), key=lambda _: rng.random()))]


def _pairs(items: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Each image with its label, from items that are single samples or batches."""
    for item in items:
        if isinstance(item, Mapping):
            names = list(item)
            image = item[pick_column("image", None, names, ("pixel_values", *IMAGE_COLUMNS), "the data set")]
            label = item[pick_column("label", None, names, LABEL_COLUMNS, "the data set")]
        elif isinstance(item, tuple | list) and len(item) >= 2:
            image, label = item[:2]
        else:
            raise QuintainError(f"Each item must be an image and its label, not a {type(item).__name__}. Or give `y`.")
        if np.ndim(image) == 4 or (isinstance(items, DataLoader) and items.batch_sampler is not None):
            # Copies, since a view would keep its whole batch in memory.
            copies = (one.clone() if isinstance(one, Tensor) else np.array(one) for one in image)
            yield from zip(copies, label, strict=True)
        else:
            yield image, label


def _form(values: Array, mean: Sequence[float] | None, std: Sequence[float] | None, slack: float) -> Form:
    if values.ndim == 3:
        layout = "NHW"
    elif values.ndim == 4 and {values.shape[1], values.shape[3]} & {1, 3}:
        layout = "NCHW" if values.shape[1] in (1, 3) else "NHWC"
    else:
        raise QuintainError(f"The images have the shape {values.shape}. They must be NCHW, NHWC or NHW, grey or RGB.")
    if values.dtype.kind not in "biuf" or not values.size or not np.isfinite(values).all():
        raise QuintainError("The images must hold finite numbers.")
    low, high = float(values.min()), float(values.max())
    zero, one = np.zeros(1, np.float32), np.ones(1, np.float32)
    if low >= -slack and high <= 1 + slack:
        return Form(layout, zero, one)
    if values.dtype.kind != "f" and low >= 0 and high <= 255:
        return Form(layout, zero, 255 * one)
    if not mean and not std:
        raise QuintainError(
            f"The images run from {low:.3g} to {high:.3g}, but `eps` is for pixels in [0, 1]. If the model takes them "
            "as they are, give the `mean` and `std` that they were normalised with (`std=1/255` for 0..255). "
            "Otherwise bring them to [0, 1]."
        )
    channels = Form(layout, zero, one).pixels(values[:1]).shape[1]
    if {len(mean or (0,)), len(std or (1,))} - {1, channels}:
        raise QuintainError(f"`mean` and `std` need one value each, or one for each of {channels} channels.")
    form = Form(layout, np.reshape(mean or 0, (-1, 1, 1)), 1 / np.reshape(std or 1, (-1, 1, 1)))
    pixels = form.pixels(values)
    if pixels.min() < -slack or pixels.max() > 1 + slack:
        raise QuintainError(
            f"With that `mean` and `std` undone, the images run from {pixels.min():.3g} to {pixels.max():.3g}, "
            "and not within [0, 1]."
        )
    return form
