"""A text model in memory: strings in, one (K, C) array of logits for each out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from quintain.core.steps import Array
from quintain.tasks.nn.accelerate.packing import pack
from quintain.tasks.text.models.loaded import LoadedModel, by_length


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

    def precompute(self, texts: Sequence[str], alive: Callable[[], None]) -> None:
        """Before training on these texts, do the work that would be the same in every epoch. Call `alive` often."""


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
