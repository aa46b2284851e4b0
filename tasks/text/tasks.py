"""The three tasks. Each is a list of K choices among C options, so victims, attacks and metrics serve them all.

| Task            | K                                      | C                          |
|-----------------|----------------------------------------|----------------------------|
| `sentiment`     | 1                                      | the classes                |
| `causal`        | 2 per character: as cause, as effect   | outside, begins, continues |
| `emotion-cause` | 1 per (emotion clause, cause clause)   | no pair, pair              |
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from quintain.core.steps import Array
from quintain.tasks.text.edits import Edits, moved

TaskName = Literal["sentiment", "causal", "emotion-cause"]
Items = frozenset[tuple[int, ...]]
"""An answer: one (class,), or (start, end, role) spans, or (emotion clause, cause clause) pairs counted from 0."""

ROLES = ("cause", "effect")
CLAUSE_END = "\n"


@dataclass(frozen=True, slots=True)
class LabelledText:
    row: int
    """Its place among its file's records, from 0."""
    text: str
    gold: Items


class Task:
    options = 0
    """C, where the task and not the data sets it."""

    def choices(self, text: str) -> int:
        raise NotImplementedError

    def encode(self, text: str, items: Items) -> Array:
        """The (K,) choices that give this answer."""
        raise NotImplementedError

    def decode(self, chosen: Array) -> Items:
        raise NotImplementedError

    def gold(self, document: LabelledText, edits: Edits) -> Items:
        """The right answer for the edited text."""
        return document.gold

    def spans(self, document: LabelledText) -> list[tuple[int, int]]:
        """The stretches of text that the right answer names. No edit may cross their ends."""
        return []

    def frozen(self, text: str) -> list[int]:
        """The positions that no edit may touch."""
        return []


class Sentiment(Task):
    def choices(self, text: str) -> int:
        return 1

    def encode(self, text: str, items: Items) -> Array:
        return np.array(next(iter(items)))

    def decode(self, chosen: Array) -> Items:
        return frozenset({(int(chosen[0]),)})


class Causal(Task):
    options = 3

    def choices(self, text: str) -> int:
        return 2 * len(text)

    def encode(self, text: str, items: Items) -> Array:
        tags = np.zeros((len(text), 2), np.int64)
        for start, end, role in items:
            tags[start:end, role] = 2
            tags[start, role] = 1
        return tags.ravel()

    def decode(self, chosen: Array) -> Items:
        spans: list[list[int]] = []
        for role, tags in enumerate(chosen.reshape(-1, 2).T):
            for at in np.flatnonzero(tags).tolist():
                if tags[at] == 2 and at and tags[at - 1]:
                    spans[-1][1] += 1
                else:
                    spans.append([at, at + 1, role])
        return frozenset(map(tuple, spans))

    def gold(self, document: LabelledText, edits: Edits) -> Items:
        spans = ((moved(start, edits, True), moved(end, edits, False), role) for start, end, role in document.gold)
        return frozenset(span for span in spans if span[0] < span[1])

    def spans(self, document: LabelledText) -> list[tuple[int, int]]:
        return [(start, end) for start, end, _ in document.gold]


class EmotionCause(Task):
    """A document's text has one clause on each line."""

    options = 2

    def choices(self, text: str) -> int:
        return (text.count(CLAUSE_END) + 1) ** 2

    def encode(self, text: str, items: Items) -> Array:
        pairs = np.zeros((text.count(CLAUSE_END) + 1,) * 2, np.int64)
        for emotion, cause in items:
            pairs[emotion, cause] = 1
        return pairs.ravel()

    def decode(self, chosen: Array) -> Items:
        return frozenset(divmod(at, math.isqrt(len(chosen))) for at in np.flatnonzero(chosen).tolist())

    def spans(self, document: LabelledText) -> list[tuple[int, int]]:
        ends = [-1, *self.frozen(document.text), len(document.text)]
        return [(ends[clause] + 1, ends[clause + 1]) for pair in document.gold for clause in pair]

    def frozen(self, text: str) -> list[int]:
        return [at for at, character in enumerate(text) if character == CLAUSE_END]


TASKS: dict[TaskName, Task] = {"sentiment": Sentiment(), "causal": Causal(), "emotion-cause": EmotionCause()}
