"""A pretrained encoder under an extraction head. Each character is one token, so features line up with offsets."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from quintain.core.errors import QuintainError
from quintain.core.steps import Array
from quintain.tasks.nn.devices import to_device
from quintain.tasks.text.edits import codes_of
from quintain.tasks.text.models.loaded import by_length
from quintain.tasks.text.models.pretrained import token_limit
from quintain.tasks.text.tasks import CLAUSE_END, TASKS, TaskName
from quintain.tasks.text.victims.heads import BiLSTM, Pair, Tag
from quintain.tasks.text.victims.reader import Blend, Reader

_LAST_LAYERS = 4
_FEATURES = 128
_MOST_KEPT_BYTES = 2**30


class Extractor(Reader):
    tokens_per_batch = 2048

    def __init__(self, model: Any, tokenizer: Any, length: int, task: TaskName) -> None:
        super().__init__()
        if None in (tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer.unk_token_id):
            raise QuintainError("Extraction needs an encoder like BERT, with the tokens [CLS], [SEP] and [UNK].")
        self.model = model
        self.tokenizer, self.task = tokenizer, TASKS[task]
        self.piece = min(length, token_limit(model, tokenizer)) - 2
        """The most characters between one [CLS] and its [SEP]."""
        if pooler := getattr(model, "pooler", None):  # Nothing reads it.
            pooler.requires_grad_(False)
        self.frozen = not any(weight.requires_grad for weight in model.parameters())
        self.context = BiLSTM(self.model.config.hidden_size, _FEATURES)
        self.head = Tag(_FEATURES) if task == "causal" else Pair(_FEATURES)
        self._ids = np.full(0x110000, -1, np.int32)
        self._ids[ord(CLAUSE_END)] = tokenizer.sep_token_id
        self._kept: dict[str, Tensor] = {}

    def choices(self, text: str) -> int:
        return self.task.choices(text)

    def knows(self, characters: str) -> bool:
        return self.tokenizer.unk_token_id not in self._tokens(codes_of(characters))

    def precompute(self, texts: Sequence[str], alive: Callable[[], None]) -> None:
        if not self.frozen:
            return
        self.model.eval()
        room = _MOST_KEPT_BYTES // (4 * self.model.config.hidden_size)
        for rows in by_length([len(text) for text in texts], self.tokens_per_batch):
            alive()
            batch = [texts[row] for row in rows]
            if (room := room - sum(map(len, batch))) < 0:
                return
            self._kept.update(zip(batch, self._encoded(batch), strict=True))

    def forward(self, texts: Sequence[str], blends: Sequence[Blend] | None = None) -> Tensor:
        kept = not blends and all(text in self._kept for text in texts)
        x = pad_sequence([self._kept[text] for text in texts] if kept else self._encoded(texts, blends), True)
        if self.training:  # Whole channels at a time, which takes far fewer random numbers.
            x = x * functional.dropout(x.new_ones(len(x), 1, x.shape[2]), 0.3)
        longest = x.shape[1]
        codes = codes_of("".join(text.ljust(longest) for text in texts)).reshape(len(texts), longest)
        real = to_device(np.arange(longest) < np.array([len(text) for text in texts])[:, None], x.device).float()
        ends = to_device(codes == ord(CLAUSE_END), x.device)
        return self.head(self.context(x, real), real, ends)  # type: ignore[no-any-return]

    def _encoded(self, texts: Sequence[str], blends: Sequence[Blend] | None = None) -> list[Tensor]:
        """For each text, (characters, hidden size). A long text is read in pieces of about equal length."""
        table, device = self.model.get_input_embeddings(), self.model.device
        if blends:
            candidates = table(to_device(self._tokens(np.concatenate([blend.codes for blend in blends])), device))
            vectors = torch.einsum("lk,lkd->ld", torch.cat([blend.weights for blend in blends]), candidates)
        else:
            vectors = table(to_device(self._tokens(codes_of("".join(texts))), device))
        first, last = table(to_device(np.array([[self.tokenizer.cls_token_id], [self.tokenizer.sep_token_id]]), device))
        lengths = [len(text) for text in texts]
        pieces = [each for own in vectors.split(lengths) for each in own.tensor_split(-(-len(own) // self.piece) or 1)]
        x = pad_sequence([torch.cat([first, each, last]) for each in pieces], True)
        mask = to_device(np.arange(x.shape[1]) < np.array([len(each) + 2 for each in pieces])[:, None], device)
        layers = self.model(inputs_embeds=x, attention_mask=mask.long(), output_hidden_states=True).hidden_states
        features = torch.stack(layers[-_LAST_LAYERS:]).mean(dim=0)
        inner = [row[1 : 1 + len(each)] for row, each in zip(features, pieces, strict=True)]
        return list(torch.cat(inner).split(lengths))

    def _tokens(self, codes: Array) -> Array:
        """Each character's token: its last, if it takes several, and [UNK] if it takes none, as a blank does."""
        for code in np.unique(codes[self._ids[codes] < 0]).tolist():
            ids = self.tokenizer.encode(chr(code), add_special_tokens=False)
            self._ids[code] = ids[-1] if ids else self.tokenizer.unk_token_id
        return self._ids[codes].astype(np.int64)
