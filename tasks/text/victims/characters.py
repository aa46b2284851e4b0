"""Small trainable models of characters. Each encoder serves all three tasks, under the task's own head."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from quintain.core.spec import Number
from quintain.core.steps import Array, Context, Ref
from quintain.tasks.nn.devices import to_device
from quintain.tasks.text.data.corpus import Corpus
from quintain.tasks.text.edits import codes_of
from quintain.tasks.text.models.embeddings import WIDTH, character_vectors
from quintain.tasks.text.tasks import CLAUSE_END, TASKS, TaskName
from quintain.tasks.text.victims.heads import BiLSTM, Classify, Pair, Tag
from quintain.tasks.text.victims.reader import Blend, Reader
from quintain.tasks.text.victims.training import Trainable
from quintain.tasks.text.victims.victim import PlanContext

_UNKNOWN = 0


class CharacterReader(Reader):
    def __init__(
        self,
        alphabet: Array,
        vectors: Tensor,
        encoder: nn.Module,
        head: nn.Module,
        task: TaskName,
        length: int | None,
        unknown_rate: float,
    ) -> None:
        super().__init__()
        # The table is stored this much smaller than it is read, so that Adam moves it this much faster.
        self.scale = 12 if task == "sentiment" else 4
        self.table = nn.Parameter(functional.pad(vectors, (0, 0, 1, 0)) / self.scale)
        self.encoder, self.head, self.task, self.length = encoder, head, TASKS[task], length
        self.unknown_rate = unknown_rate
        self._ids = np.full(0x110000, _UNKNOWN, np.int32)
        self._ids[alphabet] = np.arange(1, len(alphabet) + 1)

    def choices(self, text: str) -> int:
        return self.task.choices(text)

    def knows(self, characters: str) -> bool:
        return _UNKNOWN not in self._ids[codes_of(characters)]

    def forward(self, texts: Sequence[str], blends: Sequence[Blend] | None = None) -> Tensor:
        device, texts = self.table.device, [text[: self.length] for text in texts]
        lengths = to_device(torch.tensor([len(text) for text in texts]), device)
        longest = max(1, *map(len, texts))
        codes = codes_of("".join(text.ljust(longest) for text in texts)).reshape(len(texts), longest)
        mask = torch.arange(longest, device=device) < lengths[:, None]
        if blends is None:
            ids = to_device(self._ids[codes], device)
            if self.training:  # So that [UNK] means something, and no single character is relied on.
                ids = ids.masked_fill(torch.rand(ids.shape, device=device) < self.unknown_rate, _UNKNOWN)
            x = functional.embedding(ids, self.table)
        else:
            ids = torch.from_numpy(self._ids[np.concatenate([blend.codes[: self.length] for blend in blends])])
            weights = torch.cat([blend.weights[: self.length] for blend in blends])
            mixed = functional.embedding_bag(to_device(ids, device), self.table, mode="sum", per_sample_weights=weights)
            x = mixed.new_zeros(*mask.shape, WIDTH).index_put((mask,), mixed)
        ends, real = to_device(codes == ord(CLAUSE_END), device), mask.float()
        x = x * (self.scale * real[..., None])
        if self.training:  # Whole channels at a time, which takes far fewer random numbers.
            x = x * functional.dropout(x.new_ones(len(x), 1, WIDTH), 0.15)
        return self.head(self.encoder(x, real), real, ends)  # type: ignore[no-any-return]


class CharacterModel(Trainable):
    """Characters seen fewer than twice in training are [UNK]."""

    features: ClassVar[int] = 128
    peaks: ClassVar[bool] = True
    """Whether a classifier takes the maximum of each feature as well as its mean."""
    cost: ClassVar[float] = 1e-6

    length: int = Field(512, ge=1)
    """For sentiment, read this many characters of a text. Extraction reads them all."""
    unknown_rate: Number = Field(0.05, ge=0, lt=1)
    """The share of characters that become [UNK] in training. It hardens the model against edits that it reads so,
    which are all of `pgas`'s."""

    def encoder(self, task: TaskName) -> nn.Module:
        """From embeddings (N, L, WIDTH), zero where the mask (N, L) is, to features (N, L, `features`)."""
        raise NotImplementedError

    def seconds(self, planning: PlanContext) -> float:
        return self.cost * (1 if planning.corpus.task == "sentiment" else 3)

    def build(self, context: Context, corpus: Corpus, embeddings: Ref | None) -> Reader:
        contents, task = corpus.read(context), corpus.task
        alphabet = np.flatnonzero(np.bincount(codes_of("".join(contents.training_texts))) > 1)
        head: nn.Module
        if task == "sentiment":
            head = Classify(self.features, len(contents.classes), self.peaks)
        else:
            head = Tag(self.features) if task == "causal" else Pair(self.features)
        length = self.length if task == "sentiment" else None
        vectors = character_vectors(context, embeddings)(alphabet)
        return CharacterReader(alphabet, vectors, self.encoder(task), head, task, length, self.unknown_rate)


class _Convolutions(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        # Two-dimensional, since only those run on features that lie character by character in memory.
        self.first = nn.Conv2d(WIDTH, width, (1, 3), padding=(0, 1))
        self.deeper = nn.ModuleList(
            nn.Conv2d(width, width, (1, 3), padding=(0, 3**layer), dilation=(1, 3**layer))
            for layer in range(layers - 1)
        )

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = torch.relu_(self.first(x[:, None].permute(0, 3, 1, 2)))
        for layer in self.deeper:
            x = x + layer(functional.dropout2d(x, 0.2, self.training) * mask[:, None, None]).relu_()
        return x.permute(0, 2, 3, 1)[:, 0]


class CharCNN(CharacterModel, name="char-cnn"):
    """Convolutions over three characters, with residual dilated layers above them.

    After Kim, "Convolutional Neural Networks for Sentence Classification" (2014), with one filter width.
    """

    layers: int | None = Field(None, ge=1, le=7)
    """By default 5 for causal extraction, where a tag depends on distant words, and otherwise 1."""

    def encoder(self, task: TaskName) -> nn.Module:
        return _Convolutions(self.features, self.layers or (5 if task == "causal" else 1))


class Recurrent(CharacterModel, name="bilstm"):
    """A bidirectional LSTM of 64 units each way."""

    cost = 3e-6

    rate: Number = Field(0.01, gt=0)
    """The peak learning rate."""

    def encoder(self, task: TaskName) -> nn.Module:
        return BiLSTM(WIDTH, self.features)


class _Attention(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.position = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = x + self.position(x.mT).mT.relu()
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=mask == 0)
        return self.norm(x)  # type: ignore[no-any-return]


class Transformer(CharacterModel, name="transformer"):
    """A small transformer encoder, which learns of order through a convolution."""

    features, cost = WIDTH, 5e-6

    layers: int = Field(2, ge=1, le=24)
    rate: Number = Field(0.003, gt=0)
    """The peak learning rate."""

    def encoder(self, task: TaskName) -> nn.Module:
        return _Attention(self.layers)


class _Scaled(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        return x * self.factor


class MeanEmbedding(CharacterModel, name="mean-embedding"):
    """A linear model of the mean of the characters' embeddings. In extraction, the head on bare embeddings."""

    features, peaks, cost = WIDTH, False, 3e-7

    rate: Number = Field(0.02, gt=0)
    """The peak learning rate."""

    def encoder(self, task: TaskName) -> nn.Module:
        return _Scaled(1)


class PositionOnly(CharacterModel, name="position-only"):
    """A control that sees no character. In emotion-cause extraction it knows only where each clause stands."""

    features, cost = WIDTH, 3e-7

    def encoder(self, task: TaskName) -> nn.Module:
        return _Scaled(0)
