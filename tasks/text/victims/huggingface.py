"""Trained sequence classifiers from Hugging Face's transformers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from quintain.core.errors import QuintainError
from quintain.core.steps import Array, Context, Model
from quintain.tasks.nn.devices import to_device
from quintain.tasks.text.models.pretrained import Pretrained, token_limit
from quintain.tasks.text.tables import key
from quintain.tasks.text.victims.reader import Blend, LoadedReader, Reader
from quintain.tasks.text.victims.victim import Deployed, PlanContext, Victim

CLASSIFIER = "AutoModelForSequenceClassification"


class TokenReader(Reader):
    """A blend reaches the characters that are a token of their own; the others keep a gradient of zero."""

    tokens_per_batch = 2048

    def __init__(self, model: nn.Module, tokenizer: Any, length: int, order: Sequence[int] | None = None) -> None:
        super().__init__()
        self.model: Any = model
        self.tokenizer, self.order = tokenizer, order
        self.length = min(length, token_limit(model, tokenizer))
        self._ids = np.full(0x110000, -1, np.int32)

    def choices(self, text: str) -> int:
        return 1

    def knows(self, characters: str) -> bool:
        return self.tokenizer.unk_token_id not in self.tokenizer.encode(characters, add_special_tokens=False)

    def forward(self, texts: Sequence[str], blends: Sequence[Blend] | None = None) -> Tensor:
        options = {"return_offsets_mapping": True} if blends else {}
        inputs = self.tokenizer(
            list(texts), padding=True, truncation=True, max_length=self.length, return_tensors="pt", **options
        )
        offsets = inputs.pop("offset_mapping", None)
        placed = {name: to_device(values, self.model.device) for name, values in inputs.items()}
        if blends:
            placed["inputs_embeds"] = self._blended(placed.pop("input_ids"), offsets.numpy(), blends)
        logits: Tensor = self.model(**placed).logits
        logits = functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits
        return logits[:, list(self.order)] if self.order else logits

    def _blended(self, ids: Tensor, offsets: Array, blends: Sequence[Blend]) -> Tensor:
        table = self.model.get_input_embeddings()
        rows, tokens = np.nonzero(offsets[..., 1] - offsets[..., 0] == 1)
        # Where each of those tokens is among the characters of all the blends.
        at = np.cumsum([0, *(len(blend.codes) for blend in blends)])[rows] + offsets[rows, tokens, 0]
        codes = np.concatenate([blend.codes for blend in blends])[at]
        others = to_device(np.where(codes == codes[:, :1], -1, self._tokens(codes)), ids.device)
        whole = to_device(rows, ids.device), to_device(tokens, ids.device)
        candidates = table(torch.where(others < 0, ids[whole][:, None], others))
        weights = torch.cat([blend.weights for blend in blends])[to_device(at, ids.device)]
        return torch.index_put(table(ids), whole, torch.einsum("lk,lkd->ld", weights, candidates))

    def _tokens(self, codes: Array) -> Array:
        """Each character's token, or a negative number if it takes several."""
        for code in np.unique(codes[self._ids[codes] == -1]).tolist():
            ids = self.tokenizer.encode(chr(code), add_special_tokens=False)
            self._ids[code] = ids[0] if len(ids) == 1 else -2
        return self._ids[codes].astype(np.int64)


def seconds_per_character(config: Any) -> float:
    return float(2.5e-10 * getattr(config, "num_hidden_layers", 12) * getattr(config, "hidden_size", 768) ** 2)


class HuggingFace(Victim, Pretrained, name="huggingface"):
    """A trained transformers text classifier. `huggingface/owner/model` is short. Its own code is never run."""

    length: int = Field(512, ge=3)
    """Read this many tokens of a text."""

    @property
    def title(self) -> str:
        return self.label or (f"huggingface/{self.model}" if self.model else "huggingface")

    def deploy(self, planning: PlanContext) -> Deployed:
        if planning.corpus.task != "sentiment":
            raise QuintainError(
                "a Hugging Face classifier serves the task `sentiment`. Wrap a trained extractor as a `factory`, or "
                "have the victim `bert` train one."
            )
        victim, classes = self.pinned(), planning.contents.classes
        config = victim.read("AutoConfig", planning.planner)
        if max(2, config.num_labels) != len(classes):
            raise QuintainError(
                f"{self.title} has {config.num_labels} outputs, but the data has {len(classes)} classes. "
                "List a label for each output, in order, as `data.classes`."
            )
        names = [key(config.id2label[index]) for index in range(config.num_labels)]
        named = sorted(names) == sorted(classes)
        if not (named or planning.corpus.source.classes or classes[-1].isdigit()):
            raise QuintainError(
                f"{self.title} calls its classes {', '.join(names)}. List the data's in that order as `data.classes`."
            )
        order = tuple(map(names.index, classes)) if named else None
        return Deployed(network=Published(victim=victim, order=order), seconds=seconds_per_character(config))


class Published(Model, name="text.huggingface"):
    victim: HuggingFace
    order: tuple[int, ...] | None
    """The model's output for each of the data's classes."""

    def load(self, context: Context) -> LoadedReader:
        model = self.victim.weights(CLASSIFIER, context, "trained classifier; the victim `bert` fine-tunes one")
        tokenizer = self.victim.read("AutoTokenizer", context)
        return LoadedReader(TokenReader(model, tokenizer, self.victim.length, self.order), context.device)
