"""PGAS."""

from collections.abc import Iterable

from quintain.tasks.text.attacks.greedy import GreedyAttack, swaps
from quintain.tasks.text.edits import Edit
from quintain.tasks.text.sample import Sample, Span


class Polyphones(GreedyAttack, name="pgas"):
    """Polyphonic characters in the most important words, replaced by others that are drawn the same.

    PGAS, as the DiffuAdv paper describes it. Its dictionary was not available, so the substitutes are Unicode's CJK
    compatibility ideographs, which encode a polyphone's second reading. NFC undoes every edit.
    """

    chinese_only = True

    polyphones_only: bool = True
    """With false, any character that has a compatibility ideograph."""

    def propose(self, sample: Sample, word: Span) -> Iterable[Edit]:
        lexicon = sample.lexicon
        found = swaps(sample, word, lexicon.twins)
        return (edit for edit in found if not self.polyphones_only or sample.text[edit[0]] in lexicon.polyphones)
