"""WordHandling."""

from collections.abc import Iterable

from pydantic import Field

from quintain.tasks.text.attacks.greedy import GreedyAttack, swaps
from quintain.tasks.text.edits import Edit
from quintain.tasks.text.palette import HOMOPHONES
from quintain.tasks.text.sample import Sample, Span


class WordHandling(GreedyAttack, name="whd"):
    """Homophones in the most important words.

    WordHandling (Journal of Software, 2019), as the DiffuAdv paper describes it. Its formula for importance was not
    available, so words are ranked by deletion. A character's homophones share its commonest toneless reading.
    """

    chinese_only = True

    candidates: int = Field(HOMOPHONES, ge=1)
    """Homophones to try for each character, commonest first."""

    def propose(self, sample: Sample, word: Span) -> Iterable[Edit]:
        return swaps(sample, word, sample.lexicon.homophones, self.candidates)
