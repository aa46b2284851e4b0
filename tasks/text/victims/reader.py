"""A text model in memory: strings in, one (K, C) array of logits for each out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from quintain.core.steps import Array
from quintain.tasks.nn.accelerate.packing import pack


@dataclass(frozen=True)
class Blend:
    """A text whose every character is a weighted sum of candidates."""

    codes: Array
    """(L, candidates) code points. The first column is the text itself."""
    weights: Tensor
    """(L, candidates), each row adding up to 1."""


class Reader(nn.Module):
    """A model that reads characters or tokens through a table of embeddings."""

    tokens_per_batch = 8192

    def forward(self, texts: Sequence[str], blends: Sequence[Blend] | None = None) -> Tensor:
        """The logits of all the texts' choices, one after another: (ΣK, C)."""
        raise NotImplementedError

    def choices(self, text: str) -> int:
        raise NotImplementedError

    def knows(self, characters: str) -> bool:
        """Whether none of the characters is read as [UNK]."""
        raise NotImplementedError


def by_length(lengths: Sequence[int], tokens: int) -> Iterator[list[int]]:
    """Batches of rows that need little padding and hold about `tokens` with it."""
    batch: list[int] = []
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        longest = lengths[batch[0]] if batch else 0
        padded = longest * len(batch)
        if padded >= tokens or (padded >= tokens // 8 and lengths[row] < 0.8 * longest):
            yield batch
            batch = []
        batch.append(row)
    if batch:
        yield batch


def boxed(rows: Sequence[Any]) -> Array:
    """A one-dimensional array of strings or arrays, as hosts pass rows that differ in size."""
    return np.fromiter(rows, object, len(rows))


class LoadedModel:
    """What the loaded models of this family have in common."""

    def __init__(self, module: object, device: str) -> None:
        self.device = device
        self.nbytes = 0
        self.notes: list[str] = []
        if isinstance(module, nn.Module):
            module.to(device).eval().requires_grad_(False)
            self.nbytes = sum(weight.nbytes for weight in module.parameters())

    def batch_size(self, inputs: Array) -> int:
        return 4096


class LoadedReader(LoadedModel):
    def __init__(self, reader: Reader, device: str) -> None:
        super().__init__(reader, device)
        self.reader = reader
        pack(reader)

    def __call__(self, inputs: Array, seeds: Array | None = None, **arguments: Any) -> Array:
        """Each text's logits or, with `known=True`, whether the model knows all its characters."""
        if arguments.get("known"):
            return np.array([self.reader.knows(text) for text in inputs])
        answers = np.empty(len(inputs), object)
        with torch.inference_mode():
            for rows in by_length([len(text) for text in inputs], self.reader.tokens_per_batch):
                texts = inputs[rows].tolist()
                logits, end = self.reader(texts).cpu().numpy(), 0
                for row, text in zip(rows, texts, strict=True):
                    start, end = end, end + self.reader.choices(text)
                    answers[row] = logits[start:end]
        return answers
