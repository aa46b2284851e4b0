"""One text under attack."""

import functools
from dataclasses import dataclass

import numpy as np

from quintain.tasks.text.chinese.lexicon import Lexicon
from quintain.tasks.text.chinese.words import segment
from quintain.tasks.text.tasks import CLAUSE_END, LabelledText
from quintain.tasks.text.validity import Rule

Span = tuple[int, int]


@dataclass(frozen=True)
class Sample:
    """All that an attack knows before its first query."""

    document: LabelledText
    rule: Rule
    lexicon: Lexicon
    rng: np.random.Generator
    """The attack's own stream for this text."""

    @property
    def row(self) -> int:
        return self.document.row

    @property
    def text(self) -> str:
        return self.document.text

    @functools.cached_property
    def words(self) -> list[Span]:
        return [(start, end) for word, start, end in segment(self.text) if CLAUSE_END not in word]
