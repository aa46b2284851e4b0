"""The validity rule. It is the same for every attack, and the judge applies it again to what an attack returns."""

import itertools
import unicodedata
from collections.abc import Iterable, Iterator

from quintain.core.errors import require
from quintain.tasks.text.chinese.lexicon import Lexicon
from quintain.tasks.text.edits import Edit, Edits, added, apply
from quintain.tasks.text.tasks import CLAUSE_END, LabelledText, Task
from quintain.tasks.text.threat import Threat

_LONGEST_REORDERING = 9


class Rule:
    """Which edits of one document are valid."""

    def __init__(self, document: LabelledText, task: Task, threat: Threat, lexicon: Lexicon) -> None:
        text = self._text = document.text
        self._lexicon, self._meaning = lexicon, lexicon.meaning
        self._plain = text.translate(lexicon.folding)
        self._distance = require("rapidfuzz.distance", "text").Levenshtein.distance
        self.cap = max(1, int(threat.edit_rate * len(text) + 1e-9))
        """The most that the edits' distances may add up to."""
        self._unlike_cap = int((1 - threat.similarity) * len(text) + 1e-9)
        spans = task.spans(document)
        self._borders = {offset for span in spans for offset in span}
        self._protected = spans if threat.protect_spans else []
        self._frozen = {*task.frozen(text), *(at for span in self._protected for at in range(*span))}
        self._costs: dict[Edit, tuple[int, int] | str] = {}
        self._passages: dict[Edits, str | None] = {}

    def objection(self, edits: Edits) -> str | None:
        """Why these edits are not valid together, if they are not."""
        distance = unlike = 0
        previous = (-1, 0)
        for edit in edits:
            cost = self._cost(edit)
            if isinstance(cost, str):
                return cost
            if edit[0] < previous[1] or edit[:2] == previous:
                return "its edits overlap or are out of order"
            distance, unlike, previous = distance + cost[0], unlike + cost[1], edit[:2]
        if distance > self.cap:
            return "it is over the edit cap"
        if unlike > self._unlike_cap:
            return "it is not similar enough"
        return next(filter(None, map(self._passage, self._clusters(edits))), None)

    def extensions(self, edits: Edits, options: Iterable[Edit]) -> Iterator[Edits]:
        """`edits` with each of the options that it can take."""
        return (longer for option in options if not self.objection(longer := added(edits, option)))

    def spent(self, edits: Edits) -> int:
        return sum(self._distance(self._text[start:end], new) for start, end, new in edits)

    def substitutes(self, at: int, alike: str) -> str:
        """Those of some characters, all like the one at `at`, that may replace it on their own."""
        if at in self._frozen:
            return ""
        plain, meaning = self._plain, self._meaning
        before, old, after = plain[at - 1 : at], plain[at], plain[at + 1 : at + 2]
        # Characters that are part of no guarded word are all the same to the rule, so one check serves them.
        neutral = None if meaning.touches(before, old, after) else True
        kept = ""
        for new, folded in zip(alike, alike.translate(self._lexicon.folding), strict=True):
            special = folded == old or meaning.touches(before, folded, after) or meaning.opposed(old, folded)
            allowed = not self.objection(((at, at + 1, new),)) if special or neutral is None else neutral
            neutral = neutral if special else allowed
            kept += new * allowed
        return kept

    def _cost(self, edit: Edit) -> tuple[int, int] | str:
        """An edit's distance, and how much of that is unlike the original; or why it is never allowed."""
        if edit not in self._costs:
            start, end, new = edit
            old, folding = self._text[start:end], self._lexicon.folding
            inside = any(first < start < last for first, last in self._protected)
            if not 0 <= start <= end <= len(self._text) or old == new:
                self._costs[edit] = "an edit lies outside the text or changes nothing"
            elif inside or CLAUSE_END in new or not self._frozen.isdisjoint(range(start, end)):
                self._costs[edit] = "it edits a clause's end or a protected span"
            elif not self._borders.isdisjoint(range(start + 1, end)) or (not new and {start, end} <= self._borders):
                self._costs[edit] = "an edit crosses the end of a gold span"
            elif self._meaning.opposed(self._plain[start:end], new.translate(folding)):
                self._costs[edit] = "it puts in an antonym"
            else:
                distance = self._distance(old, new)
                self._costs[edit] = distance, min(distance, self._unlike(old, new))
        return self._costs[edit]

    def _unlike(self, old: str, new: str) -> int:
        lexicon = self._lexicon
        if (
            (len(old) == 1 == len(new) and lexicon.alike(old, new))
            or new in lexicon.synonyms(old)
            or new == lexicon.readings.get(old)
            or (len(old) <= _LONGEST_REORDERING and sorted(old) == sorted(new))
            or _without_marks(old) == _without_marks(new)
        ):
            return 0
        if len(old) == len(new):
            return sum(not alike for alike in map(lexicon.alike, old, new))
        return max(len(old), len(new))

    def _clusters(self, edits: Edits) -> Iterator[Edits]:
        """Runs of edits so near each other that together they could make or break one word."""
        gaps = [at for at in range(1, len(edits)) if edits[at][0] - edits[at - 1][1] >= self._meaning.reach]
        return (edits[first:last] for first, last in itertools.pairwise([0, *gaps, len(edits)]) if first < last)

    def _passage(self, edits: Edits) -> str | None:
        if edits not in self._passages:
            reach, folding = self._meaning.reach, self._lexicon.folding
            first = max(0, edits[0][0] - reach)
            old = self._plain[first : edits[-1][1] + reach]
            new = apply(old, ((start - first, end - first, new.translate(folding)) for start, end, new in edits))
            disguised = not any(self._cost(edit)[1] for edit in edits)
            self._passages[edits] = self._meaning.objection(old, new, disguised)
        return self._passages[edits]


def _without_marks(text: str) -> str:
    return "".join(character for character in text if unicodedata.category(character)[0] not in "PSZ")
