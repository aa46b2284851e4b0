"""Models of language that are independent of the victim: for fluency, similarity and masked prediction."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from quintain.core.steps import Array, Context, Model
from quintain.tasks.nn.accelerate.packing import pack
from quintain.tasks.text.chinese.words import is_chinese
from quintain.tasks.text.data.corpus import Corpus
from quintain.tasks.text.edits import codes_of
from quintain.tasks.text.models.embeddings import positions_in
from quintain.tasks.text.models.loaded import LoadedModel, boxed
from quintain.tasks.text.models.pretrained import Pretrained, token_limit

ALPHABET = 2**15
"""The n-gram model falls back on this many equally likely characters, so each unseen one is paid for."""
_ORDER, _DISCOUNT, _BITS = 3, 0.75, 21
_MASKED_WINDOW = 254


class _TextByText(LoadedModel):
    def __init__(self, answer: Callable[[str], Any], module: object, device: str) -> None:
        super().__init__(module, device)
        self.answer = answer
        if isinstance(module, torch.nn.Module):
            pack(module)

    def __call__(self, inputs: Array, seeds: Array | None = None, **arguments: Any) -> Array:
        with torch.inference_mode():
            return boxed([self.answer(text) for text in inputs])


class Trigrams:
    """A character trigram model with interpolated absolute discounting (Ney, Essen and Kneser, 1994)."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._levels = []
        for grams in self._grams(texts):
            seen, counts = np.unique(grams, return_counts=True)
            contexts, owner = np.unique(seen >> _BITS, return_inverse=True)
            self._levels.append((seen, counts, contexts, np.bincount(owner, counts), np.bincount(owner)))

    @staticmethod
    def _grams(texts: Sequence[str]) -> list[Array]:
        """For each order, each character packed into one integer with those before it."""
        codes = codes_of("".join("\0" * (_ORDER - 1) + text for text in texts)).astype(np.int64)
        at = np.flatnonzero(codes)
        return list(np.cumsum([codes[at - back] << (_BITS * back) for back in range(_ORDER)], axis=0))

    def __call__(self, text: str) -> float:
        """Its natural log-likelihood."""
        chance = np.full(len(text.replace("\0", "")), 1 / ALPHABET)
        for grams, (seen, counts, contexts, totals, kinds) in zip(self._grams([text]), self._levels, strict=True):
            if len(seen):
                (gram, known), (context, met) = positions_in(seen, grams), positions_in(contexts, grams >> _BITS)
                own = np.where(known, counts[gram] - _DISCOUNT, 0)
                chance = np.where(met, (own + _DISCOUNT * kinds[context] * chance) / totals[context], chance)
        return float(np.log(chance).sum())


class TrigramModel(Model, name="text.trigrams"):
    """Answers each text with its log-likelihood."""

    corpus: Corpus

    def load(self, context: Context) -> _TextByText:
        return _TextByText(Trigrams(self.corpus.read(context).training_texts), None, context.device)


class CausalModel(Model, name="text.causal-model"):
    """Answers each text with its log-likelihood. An [UNK] is also charged for the choice of its character."""

    model: Pretrained

    def load(self, context: Context) -> _TextByText:
        model = self.model.weights("AutoModelForCausalLM", context, "causal language model")
        tokenizer = self.model.read("AutoTokenizer", context)
        starts = (tokenizer.bos_token_id, tokenizer.cls_token_id, tokenizer.eos_token_id, 0)
        start, window = next(each for each in starts if each is not None), min(token_limit(model, tokenizer), 1024) - 1

        def likelihood(text: str) -> float:
            ids = [start, *tokenizer.encode(text, add_special_tokens=False)]
            total = -ids[1:].count(tokenizer.unk_token_id) * float(np.log(ALPHABET))
            for first in range(0, len(ids) - 1, window):
                piece = torch.tensor(ids[first : first + window + 1], device=context.device)
                total -= float(functional.cross_entropy(model(piece[None]).logits[0, :-1], piece[1:], reduction="sum"))
            return total

        return _TextByText(likelihood, model, context.device)


class SentenceModel(Model, name="text.sentence-model"):
    """Answers each text with the mean of its tokens' features, at unit length."""

    model: Pretrained

    def load(self, context: Context) -> _TextByText:
        model, tokenizer = self.model.weights("AutoModel", context), self.model.read("AutoTokenizer", context)

        def encode(text: str) -> Array:
            inputs = tokenizer(text, truncation=True, max_length=token_limit(model, tokenizer), return_tensors="pt")
            features = model(**inputs.to(context.device)).last_hidden_state[0]
            return functional.normalize(features.mean(dim=0), dim=0).cpu().numpy()

        return _TextByText(encode, model, context.device)


class MaskedModel(Model, name="text.masked-model"):
    """Answers each text, which it reads unmasked, with {position: {likely Chinese character: log-probability}}."""

    model: Pretrained
    top: int

    def load(self, context: Context) -> _TextByText:
        model = self.model.weights("AutoModelForMaskedLM", context, "masked language model")
        tokenizer = self.model.read("AutoTokenizer", context)
        vocabulary = tokenizer.get_vocab().items()
        characters = {index: token for token, index in vocabulary if is_chinese(token)}
        window = min(_MASKED_WINDOW, token_limit(model, tokenizer) - 2)

        def predict(text: str) -> dict[int, dict[str, float]]:
            found = {}
            for first in range(0, len(text), window):
                piece = text[first : first + window]
                inputs = tokenizer(
                    piece, truncation=True, max_length=window + 2, return_offsets_mapping=True, return_tensors="pt"
                )
                spans = inputs.pop("offset_mapping")[0].tolist()
                scores, tokens = model(**inputs.to(context.device)).logits[0].log_softmax(dim=1).topk(self.top)
                for (start, end), *row in zip(spans, tokens.tolist(), scores.tolist(), strict=True):
                    if end - start == 1:
                        pairs = zip(*row, strict=True)
                        found[first + start] = {characters[at]: score for at, score in pairs if at in characters}
            return found

        return _TextByText(predict, model, context.device)
