"""A vector for every character: a pretrained model's, whitened, or else a seeded one of its own."""

from collections.abc import Callable

import numpy as np
import safetensors.numpy
import torch
from scipy import special
from torch import Tensor

from quintain.core import seeds
from quintain.core.errors import QuintainError
from quintain.core.steps import Array, Context, Output, Ref, Step
from quintain.tasks.text.models.pretrained import Pretrained

WIDTH = 64


class Embed(Step, name="text.embed"):
    """The first principal components of a model's embeddings of single characters."""

    model: Pretrained

    def run(self, context: Context) -> Output:
        vocabulary = self.model.read("AutoTokenizer", context).get_vocab()
        known = sorted((ord(token), index) for token, index in vocabulary.items() if len(token) == 1)
        table = self.model.weights("AutoModel", context).get_input_embeddings().weight.detach().numpy()
        if min(len(known), table.shape[1]) < WIDTH:
            raise QuintainError(f"`embeddings` needs a model with {WIDTH} or more single characters and dimensions.")
        codes, rows = np.array(known, np.int32).T.copy()
        whitened = np.linalg.svd(table[rows] - table[rows].mean(axis=0), full_matrices=False)[0][:, :WIDTH]
        return {"vectors": safetensors.numpy.save({"codes": codes, "vectors": whitened.copy()})}


def positions_in(known: Array, codes: Array) -> tuple[Array, Array]:
    """Where each of `codes` is in the sorted array `known`, and whether it is there at all."""
    if not len(known):
        return np.zeros(codes.shape, np.int64), np.zeros(codes.shape, bool)
    at = np.searchsorted(known, codes).clip(max=len(known) - 1)
    return at, known[at] == codes


def character_vectors(context: Context, embeddings: Ref | None) -> Callable[[Array], Tensor]:
    """From N code points to (N, WIDTH). Each row has the norm √WIDTH, that of Gaussian noise."""
    stored = safetensors.numpy.load(context.data(embeddings, "vectors")) if embeddings else None

    def look_up(codes: Array) -> Tensor:
        draws = seeds.uniform(seeds.mix(codes.astype(np.uint64)[:, None], np.arange(WIDTH, dtype=np.uint64)))
        vectors = special.ndtri(draws.clip(max=1 - 1e-9))
        if stored:
            at, found = positions_in(stored["codes"], codes)
            vectors[found] = stored["vectors"][at[found]]
        return torch.nn.functional.normalize(torch.from_numpy(vectors).float(), dim=1) * float(WIDTH**0.5)

    return look_up
