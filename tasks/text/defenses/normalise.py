"""Undoing substitutions before the victim reads them."""

import functools
import itertools
from collections import Counter

from quintain.core.steps import Context
from quintain.tasks.text.chinese.lexicon import Lexicon
from quintain.tasks.text.chinese.words import is_chinese
from quintain.tasks.text.data.corpus import Corpus
from quintain.tasks.text.defense import Defense, Preprocessor

_FAMILIAR = 3
"""How often a pair of characters must stand in the training texts to be preferred to an unseen one."""


class Normalise(Defense, name="normalise"):
    """Fold Unicode variants and traditional forms, and mend look-alikes that make no sense where they stand.

    A character is mended if the training texts never have it beside either neighbour, but have a look-alike there.
    """

    in_gradient = True

    lookalikes: bool = True
    """Mend look-alikes as well as folding variants."""

    def preprocessor(self, context: Context, corpus: Corpus, lexicon: Lexicon) -> Preprocessor:
        return _normaliser(lexicon, tuple(corpus.read(context).training_texts) if self.lookalikes else ())


class Normaliser(Preprocessor):
    def __init__(self, lexicon: Lexicon, texts: tuple[str, ...]) -> None:
        counts = lexicon.counts
        # NFKC would also turn ， into a comma, though the victim has learnt from the first.
        self._folding = {
            code: plain
            for code, plain in lexicon.folding.items()
            if is_chinese(plain) or (chr(code) not in counts and plain in counts)
        }
        self._pairs = Counter(a + b for text in texts for a, b in itertools.pairwise(self.singly(text)))
        self._originals: dict[str, str] = {}
        for original, substitutes in lexicon.lookalikes.items() if texts else ():
            for substitute in substitutes:
                self._originals[substitute] = self._originals.get(substitute, "") + original
        self._mend = functools.lru_cache(2**16)(self._likeliest)

    def singly(self, characters: str) -> str:
        return characters.translate(self._folding)

    def __call__(self, text: str) -> str:
        text, pairs, originals = self.singly(text), self._pairs, self._originals
        padded = f"\0{text}\0"
        return "".join(
            each
            if each not in originals or before + each in pairs or each + after in pairs
            else self._mend(before, each, after)
            for before, each, after in zip(padded, text, padded[2:], strict=False)
        )

    def _likeliest(self, before: str, character: str, after: str) -> str:
        seen, best = max((self._pairs[before + c] + self._pairs[c + after], c) for c in self._originals[character])
        return best if seen >= _FAMILIAR else character


_normaliser = functools.lru_cache(maxsize=2)(Normaliser)
