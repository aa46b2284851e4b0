"""CWordCheater."""

from collections.abc import Iterable

from pydantic import Field

from quintain.tasks.text.attacks.greedy import GreedyAttack, swaps
from quintain.tasks.text.edits import Edit
from quintain.tasks.text.sample import Sample, Span


class WordCheater(GreedyAttack, name="cwc"):
    """Look-alikes from a convolutional autoencoder of glyphs, homophones and punctuation in the most important words.

    CWordCheater, as the DiffuAdv paper and its own abstract describe it. The campaign's validity rule stands in for
    its Universal Sentence Encoder; `threat.encoder` adds such a check for every attack.
    """

    chinese_only = True

    lookalikes: int = Field(10, ge=1)
    """Look-alikes to try for each character."""
    homophones: int = Field(3, ge=0)
    marks: str = "、"
    """Punctuation to try inside a word."""

    def propose(self, sample: Sample, word: Span) -> Iterable[Edit]:
        yield from swaps(sample, word, sample.lexicon.lookalikes, self.lookalikes)
        yield from swaps(sample, word, sample.lexicon.homophones, self.homophones)
        yield from ((at, at, mark) for at in range(word[0] + 1, word[1]) for mark in self.marks)
