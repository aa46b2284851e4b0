"""Models of language that are independent of the victim: for fluency, similarity and masked prediction."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from quintain.core.steps import Array, Context, Model
from quintain.tasks.nn.accelerate.packing import pack
from quintain.tasks.text.chinese.words import is_chinese
from quintain.tasks.text.data.corpus import Corpus
from quintain.tasks.text.edits import codes_of
from quintain.tasks.text.models.embeddings import positions_in
from quintain.tasks.text.models.loaded import LoadedModel, boxed, by_length
from quintain.tasks.text.models.pretrained import Pretrained, token_limit

ALPHABET = 2**15
"""The n-gram model falls back on this many equally likely characters, so each unseen one is paid for."""
_ORDER, _DISCOUNT, _BITS = 3, 0.75, 21
_MASKED_WINDOW = 254
_TOKENS = 1024
"""In a batch. Each has a logit for the whole vocabulary."""


class _LoadedLanguageModel(LoadedModel):
    def __init__(self, answer: Callable[[list[str]], Sequence[Any]], module: object, device: str) -> None:
        super().__init__(module, device)
        self.answer = answer
        if isinstance(module, torch.nn.Module):
            pack(module)

    def __call__(self, inputs: Array, seeds: Array | None = None, **arguments: Any) -> Array:
        with torch.inference_mode():
            return boxed(self.answer(inputs.tolist()) if len(inputs) else [])


def _padded(sequences: Sequence[list[int]], device: str) -> Iterator[tuple[list[int], Tensor, Tensor]]:
    """Batches of token sequences: their numbers, the tokens padded on the right, and the mask of real ones."""
    for rows in by_length([len(each) for each in sequences], _TOKENS):
        tokens = pad_sequence([torch.tensor(sequences[row]) for row in rows], batch_first=True, padding_value=-1)
        yield rows, tokens.clamp_min(0).to(device), (tokens >= 0).long().to(device)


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

    def __call__(self, texts: Sequence[str]) -> list[float]:
        """The natural log-likelihood of each."""
        owners = np.repeat(np.arange(len(texts)), [len(text.replace("\0", "")) for text in texts])
        chance = np.full(len(owners), 1 / ALPHABET)
        for grams, (seen, counts, contexts, totals, kinds) in zip(self._grams(texts), self._levels, strict=True):
            if len(seen):
                (gram, known), (context, met) = positions_in(seen, grams), positions_in(contexts, grams >> _BITS)
                own = np.where(known, counts[gram] - _DISCOUNT, 0)
                chance = np.where(met, (own + _DISCOUNT * kinds[context] * chance) / totals[context], chance)
        return list(np.bincount(owners, np.log(chance), len(texts)).tolist())


class TrigramModel(Model, name="text.trigrams"):
    """Answers each text with its log-likelihood."""

    corpus: Corpus

    def load(self, context: Context) -> _LoadedLanguageModel:
        return _LoadedLanguageModel(Trigrams(self.corpus.read(context).training_texts), None, context.device)


class CausalModel(Model, name="text.causal-model"):
    """Answers each text with its log-likelihood. An [UNK] is also charged for the choice of its character."""

    model: Pretrained

    def load(self, context: Context) -> _LoadedLanguageModel:
        model = self.model.weights("AutoModelForCausalLM", context, "causal language model")
        tokenizer = self.model.read("AutoTokenizer", context)
        starts = (tokenizer.bos_token_id, tokenizer.cls_token_id, tokenizer.eos_token_id, 0)
        start, window = next(each for each in starts if each is not None), min(token_limit(model, tokenizer), 1024) - 1

        def likelihood(texts: list[str]) -> list[float]:
            encoded = [[start, *ids] for ids in tokenizer(texts, add_special_tokens=False)["input_ids"]]
            totals = [-ids[1:].count(tokenizer.unk_token_id) * float(np.log(ALPHABET)) for ids in encoded]
            pieces = [(text, first) for text, ids in enumerate(encoded) for first in range(0, len(ids) - 1, window)]
            sequences = [encoded[text][first : first + window + 1] for text, first in pieces]
            for rows, tokens, mask in _padded(sequences, context.device):
                logits = model(input_ids=tokens, attention_mask=mask).logits[:, :-1].flatten(0, 1)
                losses = functional.cross_entropy(logits, tokens[:, 1:].flatten(), reduction="none")
                for row, loss in zip(rows, (losses.view(len(rows), -1) * mask[:, 1:]).sum(1).tolist(), strict=True):
                    totals[pieces[row][0]] -= loss
            return totals

        return _LoadedLanguageModel(likelihood, model, context.device)


class SentenceModel(Model, name="text.sentence-model"):
    """Answers each text with the mean of its tokens' features, at unit length."""

    model: Pretrained

    def load(self, context: Context) -> _LoadedLanguageModel:
        model, tokenizer = self.model.weights("AutoModel", context), self.model.read("AutoTokenizer", context)

        def encode(texts: list[str]) -> list[Array]:
            sequences = tokenizer(texts, truncation=True, max_length=token_limit(model, tokenizer))["input_ids"]
            found: dict[int, Array] = {}
            for rows, tokens, mask in _padded(sequences, context.device):
                features = model(input_ids=tokens, attention_mask=mask).last_hidden_state
                sums = (features * mask[..., None]).sum(dim=1)
                found.update(zip(rows, functional.normalize(sums).cpu().numpy(), strict=True))
            return [found[row] for row in range(len(texts))]

        return _LoadedLanguageModel(encode, model, context.device)


class MaskedModel(Model, name="text.masked-model"):
    """Answers each text, which it reads unmasked, with {position: {likely Chinese character: log-probability}}."""

    model: Pretrained
    top: int

    def load(self, context: Context) -> _LoadedLanguageModel:
        model = self.model.weights("AutoModelForMaskedLM", context, "masked language model")
        tokenizer = self.model.read("AutoTokenizer", context)
        vocabulary = tokenizer.get_vocab().items()
        characters = {index: token for token, index in vocabulary if is_chinese(token)}
        window = min(_MASKED_WINDOW, token_limit(model, tokenizer) - 2)

        def predict(texts: list[str]) -> list[dict[int, dict[str, float]]]:
            pieces = [(text, first) for text, each in enumerate(texts) for first in range(0, len(each), window)]
            cut = [texts[text][first : first + window] for text, first in pieces]
            inputs = tokenizer(cut, truncation=True, max_length=window + 2, return_offsets_mapping=True)
            found: list[dict[int, dict[str, float]]] = [{} for _ in texts]
            for rows, tokens, mask in _padded(inputs["input_ids"], context.device):
                scores, likely = model(input_ids=tokens, attention_mask=mask).logits.log_softmax(dim=2).topk(self.top)
                for row, *positions in zip(rows, likely.tolist(), scores.tolist(), strict=True):
                    text, first = pieces[row]
                    for (start, end), *best in zip(inputs["offset_mapping"][row], *positions, strict=False):
                        if end - start == 1:
                            pairs = zip(*best, strict=True)
                            found[text][first + start] = {characters[at]: p for at, p in pairs if at in characters}
            return found

        return _LoadedLanguageModel(predict, model, context.device)
