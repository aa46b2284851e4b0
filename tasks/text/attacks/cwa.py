"""CWordAttacker."""

from collections.abc import Iterable

from pydantic import Field

from quintain.tasks.text.attacks.greedy import GreedyAttack, swaps
from quintain.tasks.text.edits import Edit
from quintain.tasks.text.sample import Sample, Span


class WordAttacker(GreedyAttack, name="cwa"):
    """Synonyms, reordering, traditional forms, pinyin and inserted symbols in the most important words.

    CWordAttacker, reconstructed: the DiffuAdv paper names only its keywords, synonyms and reordering. Keywords are
    ranked by deletion, and reordering swaps neighbouring characters of a word.
    """

    chinese_only = True

    synonyms: int = Field(20, ge=0)
    """Synonyms to try for each word."""
    symbols: str = "*~"
    """Symbols to try inside a word."""

    def propose(self, sample: Sample, word: Span) -> Iterable[Edit]:
        (start, end), text, lexicon = word, sample.text, sample.lexicon
        yield from ((start, end, new) for new in lexicon.synonyms(text[start:end])[: self.synonyms])
        yield from swaps(sample, word, lexicon.traditional)
        chinese = [at for at in range(start, end) if text[at] in lexicon.readings]
        yield from ((at, at + 1, lexicon.readings[text[at]]) for at in chinese)
        for at in chinese[1:]:
            yield at - 1, at + 1, text[at] + text[at - 1]
            yield from ((at, at, symbol) for symbol in self.symbols)
