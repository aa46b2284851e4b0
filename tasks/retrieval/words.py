"""Texts as vectors."""

import re
import unicodedata
import zlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from quintain.core.errors import blame
from quintain.core.files import Fetcher
from quintain.core.steps import Array
from quintain.tasks.images.data.section import ImageData

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\u0e00-\u0e7f"
_WORD = re.compile(f"(?=([{_UNSPACED}]{{2}}))|([^\\W{_UNSPACED}]+)|(?<![{_UNSPACED}])([{_UNSPACED}])(?![{_UNSPACED}])")


def vectors(texts: Array | Sequence[str], size: int) -> Array:
    """Log counts of words, hashed into `size` places. Scripts without spaces count pairs of characters instead.

    Texts that are vectors already stay as they are.
    """
    if isinstance(texts, np.ndarray) and texts.ndim == 2:
        return texts
    counts = np.zeros((len(texts), size), np.float32)
    for row, text in zip(counts, texts, strict=True):
        words = map("".join, _WORD.findall(unicodedata.normalize("NFKC", text).casefold()))
        row += np.bincount(np.array([zlib.crc32(word.encode()) % size for word in words], int), minlength=size)
    return np.log1p(counts)


def text_size(data: ImageData, fetcher: Fetcher, part: str, words: int) -> int:
    """The length of the part's vectors, or `words` if it holds strings."""
    reader = data.reader(fetcher, part)
    with blame(f"data.{part}"):
        texts = reader.texts()
    return texts.shape[1] if texts.ndim == 2 else words


class TfIdf(nn.Module):
    """TF-IDF at length 1, with the document frequencies of the texts that it has been fitted to."""

    rarity: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("rarity", torch.ones(size))

    def fit(self, texts: Tensor) -> None:
        self.rarity.copy_(((1 + len(texts)) / (1 + (texts != 0).sum(0))).log() + 1)

    def forward(self, texts: Tensor) -> Tensor:
        return functional.normalize(texts * self.rarity)
