"""Adversarial examples as a step stores them: bit for bit, and as changes to the clean images.

The clean images are an output of their own, so that the cells of a campaign share one artifact. A change is a small
number of steps for each value, which gives a guess at it, and then the bits by which any guess misses its float32.
After an attack that moves pixels by fixed steps, the numbers repeat and almost every guess is exact.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from quintain.core.steps import Array

_BLOCK_VALUES = 2**17
"""Images are worked on in blocks that fit in the processor's cache."""
_WHITE = np.float32(255)
_BYTES = dict.fromkeys(("numbers", "missed", "misses"), pa.binary())
_BLOCKS = pa.schema(
    {"samples": pa.list_(pa.int64()), "reach": pa.float32(), "parts": pa.int8(), "bits": pa.int8(), **_BYTES}
)


class _Scale(NamedTuple):
    """A step is one of so many `parts` of the `reach` or, with no parts, one 8-bit level."""

    reach: float
    parts: int

    def steps(self, x: Array, clean: Array) -> Array:
        change: Array = x - clean
        change *= np.float32(self.parts / self.reach if self.parts else _WHITE)
        most = self.parts or 127
        steps: Array = np.rint(change, out=change).astype(np.int8).clip(-most, most)
        if self.parts:  # The pixel range may have cut a change short.
            steps[x == 1], steps[x == 0] = most, -most
        return steps

    def guess(self, clean: Array, steps: Array) -> Array:
        """Only operations that IEEE 754 defines to the last bit, so that every machine makes the same guess."""
        guess: Array = steps.astype(np.float32)
        if self.parts:
            guess /= np.float32(self.parts)
            guess *= np.float32(self.reach)
            guess += clean
        else:
            guess += np.rint(clean * _WHITE)
            guess /= _WHITE
        return guess.clip(0, 1, out=guess)


def outputs(examples: Mapping[int, Array], clean: Mapping[int, Array], radius: float) -> dict[str, pa.Table]:
    """The outputs that hold some (C, H, W) float32 examples of the `clean` images. `radius` only guides the coding."""
    shape = next(iter(clean.values())).shape
    # Other cells have other examples, but the same shard.
    kept = clean if 2 * len(examples) > len(clean) else {sample: clean[sample] for sample in examples}
    changes = [_change(samples, x, _stack(clean, samples), radius) for samples, x in _blocks(examples, shape)]
    originals = [_original(samples, x) for samples, x in _blocks(kept, shape)]
    schema = _BLOCKS.with_metadata({"shape": " ".join(map(str, shape))})
    return {"examples": pa.Table.from_pylist(changes, schema), "clean": pa.Table.from_pylist(originals, schema)}


def read(output: Callable[[str], pa.Table]) -> pa.Table:
    """The columns `sample` and `image`, from a step's outputs by name."""
    table = output("examples")
    if "image" in table.column_names:  # It was stored as it is.
        return table
    examples = dict(_restored(table, output("clean"), None))
    samples, kind = list(examples), pa.fixed_shape_tensor(pa.float32(), _shape(table))
    flat = pa.array(np.concatenate([np.empty(0, np.float32), *(example.ravel() for example in examples.values())]))
    images = kind.wrap_array(pa.FixedSizeListArray.from_arrays(flat, type=kind.storage_type))
    return pa.table({"sample": pa.array(samples, pa.int64()), "image": images})


def copied(output: Callable[[str], pa.Table]) -> dict[str, pa.Table]:
    """The outputs of a step that hold its examples."""
    table = output("examples")
    return {"examples": table} | ({} if "image" in table.column_names else {"clean": output("clean")})


def by_sample(output: Callable[[str], pa.Table], wanted: Iterable[int] | None = None) -> dict[int, Array]:
    """A step's examples as (C, H, W) arrays: at least those of the `wanted` samples."""
    if not len(table := output("examples")):
        return {}
    if "image" not in table.column_names:
        return dict(_restored(table, output("clean"), wanted))
    return dict(zip(table["sample"].to_pylist(), table["image"].combine_chunks().to_numpy_ndarray(), strict=True))


def _shape(table: pa.Table) -> tuple[int, ...]:
    return tuple(map(int, table.schema.metadata[b"shape"].split()))


def _restored(changes: pa.Table, originals: pa.Table, wanted: Iterable[int] | None) -> Iterator[tuple[int, Array]]:
    def holding(table: pa.Table, samples: set[int]) -> list[dict[str, Any]]:
        return [block for block in table.to_pylist() if not samples.isdisjoint(block["samples"])]

    blocks = changes.to_pylist() if wanted is None else holding(changes, set(wanted))
    clean: dict[int, Array] = {}
    for block in holding(originals, {sample for each in blocks for sample in each["samples"]}):
        clean.update(zip(block["samples"], _restored_original(block, _shape(originals)), strict=True))
    for block in blocks:
        yield from zip(block["samples"], _restored_change(block, _stack(clean, block["samples"])), strict=True)


def _blocks(images: Mapping[int, Array], shape: Sequence[int]) -> Iterator[tuple[list[int], Array]]:
    samples, size = list(images), max(1, _BLOCK_VALUES // math.prod(shape))
    for start in range(0, len(samples), size):
        yield samples[start : start + size], _stack(images, samples[start : start + size])


def _stack(images: Mapping[int, Array], samples: Sequence[int]) -> Array:
    stack = images[samples[0]][None] if len(samples) == 1 else [images[sample] for sample in samples]
    return np.ascontiguousarray(stack, np.float32)


def _original(samples: list[int], x: Array) -> dict[str, Any]:
    """8-bit pixels as differences along each axis, which are small in a photograph."""
    scaled = x * _WHITE
    levels = np.rint(scaled, out=scaled).astype(np.uint8)
    misses = _misses(x, np.divide(levels, _WHITE, out=scaled))
    levels[:, 1:] -= levels[:, :-1].copy()
    levels[:, :, 1:] -= levels[:, :, :-1].copy()
    return {"samples": samples, "numbers": _compressed(np.diff(levels.ravel(), prepend=np.uint8(0))), **misses}


def _restored_original(block: dict[str, Any], shape: Sequence[int]) -> Array:
    shape = (len(block["samples"]), *shape)
    levels = _expanded(block["numbers"], math.prod(shape)).cumsum(dtype=np.uint8).reshape(shape)
    return _corrected(levels.cumsum(2, np.uint8).cumsum(1, np.uint8) / _WHITE, block)


def _change(samples: list[int], x: Array, clean: Array, radius: float) -> dict[str, Any]:
    """On the first of the scales that guess the most of a few values exactly."""
    with np.errstate(all="ignore"):  # An attack may return anything, and that is stored too.
        few, their_clean = x.ravel()[::127].copy(), clean.ravel()[::127].copy()
        largest = float(np.abs(few - their_clean).max())
        reach = largest if 0 < largest < 1 else 1
        scales = [_Scale(radius, 1), _Scale(0, 0), _Scale(radius, 4), _Scale(reach, 120), _Scale(radius, 120)]
        scale = max(scales, key=lambda on: np.count_nonzero(on.guess(their_clean, on.steps(few, their_clean)) == few))
        steps = scale.steps(x, clean)
    bits = next(bits for bits in (2, 4, 8) if max(steps.max(), -steps.min()) < 2 ** (bits - 1))
    # Several numbers to a byte, since zstd is slow and wasteful on bytes that take few values.
    rows = np.pad(steps.ravel().view(np.uint8) + 2 ** (bits - 1), (0, -steps.size % 4)).reshape(8 // bits, -1)
    numbers = _compressed(sum(row * 2 ** (bits * place) for place, row in enumerate(rows)))
    misses = _misses(x, scale.guess(clean, steps))
    return {"samples": samples, **scale._asdict(), "bits": bits, "numbers": numbers, **misses}


def _restored_change(block: dict[str, Any], clean: Array) -> Array:
    bits = block["bits"]
    numbers = _expanded(block["numbers"], (clean.size + -clean.size % 4) * bits // 8)
    rows = np.concatenate([(numbers >> shift) & (2**bits - 1) for shift in range(0, 8, bits)])
    steps = (rows[: clean.size] - 2 ** (bits - 1)).view(np.int8).reshape(clean.shape)
    return _corrected(_Scale(block["reach"], block["parts"]).guess(clean, steps), block)


def _misses(x: Array, guess: Array) -> dict[str, bytes]:
    """Which values differ from their guesses, and the differences of their bits: the sign last, and byte by byte."""
    wanted, guessed = x.ravel().view(np.int32), guess.ravel().view(np.int32)
    if not (missed := wanted != guessed).any():
        return {}
    off = (wanted - guessed)[np.flatnonzero(missed)]
    folded = (off << 1) ^ (off >> 31)
    planes = [(folded >> shift).astype(np.uint8) for shift in range(0, 32, 8)]
    return {"missed": _compressed(np.packbits(missed)), "misses": _compressed(np.concatenate(planes))}


def _corrected(guess: Array, block: dict[str, Any]) -> Array:
    if block["missed"]:
        missed = np.flatnonzero(np.unpackbits(_expanded(block["missed"], -(-guess.size // 8))).view(bool))
        planes = _expanded(block["misses"], 4 * len(missed)).reshape(4, -1).astype(np.uint32)
        folded = sum(plane << 8 * place for place, plane in enumerate(planes))
        guess.reshape(-1).view(np.uint32)[missed] += (folded >> 1) ^ -(folded & 1)
    return guess


def _compressed(values: Any) -> bytes:
    return bytes(pa.compress(values.data, "zstd", asbytes=True))


def _expanded(compressed: bytes, size: int) -> Array:
    return np.frombuffer(pa.decompress(compressed, size, "zstd"), np.uint8)
