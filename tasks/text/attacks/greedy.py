"""The search that the word-level baselines share: rank the words, then take the best edit of each in turn."""

import functools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping

import numpy as np

from quintain.tasks.text.attack import Answer, QueryAttack, Search
from quintain.tasks.text.edits import Edit, Edits, Probe
from quintain.tasks.text.sample import Sample, Span

Proposer = Callable[[Span], Iterable[Edit]]


def greedy(sample: Sample, budget: int, propose: Proposer, blank: str = "") -> Search:
    """A word's importance is the fall in the margin when each of its characters is replaced by `blank`."""
    rule = sample.rule
    words = [word for word in sample.words if any(rule.extensions((), propose(word)))]
    if not words:
        return
    ranked, margin = yield from _rank(sample, words, max(1, budget // 3), blank)
    edits: Edits = ()
    for word in ranked:
        if candidates := list(rule.extensions(edits, dict.fromkeys(propose(word)))):
            margins = (yield candidates).margins
            if margins.min() < margin:
                edits, margin = candidates[margins.argmin()], margins.min()
        if rule.spent(edits) >= rule.cap:
            return


def _rank(
    sample: Sample, words: list[Span], queries: int, blank: str
) -> Generator[list[Edits], Answer, tuple[list[Span], float]]:
    """The words by importance, and the clean margin. If `queries` are too few, neighbours are ranked together."""
    size = -(-len(words) // queries)
    groups = [words[first : first + size] for first in range(0, len(words), size)]
    probes = [Probe((start, end, blank * (end - start)) for start, end in group) for group in groups]
    margins = (yield [(), *(probes if len(groups) > 1 else [])]).margins
    order = np.argsort(margins[1:], kind="stable").tolist() or [0]
    return [word for index in order for word in groups[index]], float(margins[0])


class GreedyAttack(QueryAttack):
    """A baseline is the edits that it proposes for a word."""

    def propose(self, sample: Sample, word: Span) -> Iterable[Edit]:
        raise NotImplementedError

    def search(self, sample: Sample, budget: int) -> Search:
        return greedy(sample, budget, functools.partial(self.propose, sample))


def swaps(sample: Sample, word: Span, table: Mapping[str, str], most: int = 1) -> Iterator[Edit]:
    """Each character of a word replaced by each of its first substitutes in a table."""
    return ((at, at + 1, new) for at in range(*word) for new in table.get(sample.text[at], "")[:most])
