"""A genetic search."""

from collections.abc import Iterator

import numpy as np
from pydantic import Field
from scipy import special

from quintain.core.spec import Number
from quintain.tasks.text.attack import QueryAttack, Search
from quintain.tasks.text.chinese.words import CLAUSE_MARKS, CONJUNCTIONS, FILLERS
from quintain.tasks.text.edits import Edit, Edits
from quintain.tasks.text.sample import Sample


class Genetic(QueryAttack, name="ga"):
    """A genetic search over synonyms, swapped conjuncts and neutral words at the start of a clause.

    The search of Alzantot et al., "Generating Natural Language Adversarial Examples" (2018), with the three kinds of
    edit that the DiffuAdv paper names. To fit a budget of hundreds the population is small and a mutation is random,
    not the best of eight. Synonyms come from a list, not from embeddings and a language model.
    """

    chinese_only = True

    population: int = Field(10, ge=2)
    synonyms: int = Field(20, ge=1)
    """Synonyms to choose from for each word."""
    temperature: Number = Field(0.1, gt=0)
    """Of the softmax over margins that chooses parents."""

    def search(self, sample: Sample, budget: int) -> Search:
        rng, genes = sample.rng, self._genes(sample)
        if not genes:
            return
        population = [self._mutate(sample, (), genes) for _ in range(self.population)]
        margins = (yield population).margins
        while True:
            chances = special.softmax(-margins / self.temperature)
            parents = rng.choice(len(population), (self.population - 1, 2), p=chances)
            children = [self._mutate(sample, _cross(sample, population[a], population[b]), genes) for a, b in parents]
            elite = int(margins.argmin())
            population = [population[elite], *children]
            margins = np.append(margins[elite], (yield children).margins)

    def _genes(self, sample: Sample) -> list[list[Edit]]:
        """For each place that can change, its alternatives."""
        valid = ([edits[0] for edits in sample.rule.extensions((), options)] for options in self._options(sample))
        return [gene[: self.synonyms] for gene in valid if gene]

    def _options(self, sample: Sample) -> Iterator[list[Edit]]:
        text, words = sample.text, sample.words
        for start, end in words:
            yield [(start, end, new) for new in sample.lexicon.synonyms(text[start:end])[: 2 * self.synonyms]]
            if start == 0 or text[start - 1] in CLAUSE_MARKS:
                yield [(start, start, filler) for filler in FILLERS]
        for (first, _), (start, end), (_, last) in zip(words, words[1:], words[2:], strict=False):
            left, right = text[first:start], text[end:last]
            if text[start:end] in CONJUNCTIONS and (left + right).isalpha():
                yield [(first, last, right + text[start:end] + left)]

    @staticmethod
    def _mutate(sample: Sample, edits: Edits, genes: list[list[Edit]]) -> Edits:
        """Change one place. Where the rule has no room for that, other edits give way."""
        rng = sample.rng
        gene = genes[rng.integers(len(genes))]
        new = gene[rng.integers(len(gene))]
        kept = [edit for edit in edits if edit[1] <= new[0] or new[1] <= edit[0]]
        while not (mutant := next(sample.rule.extensions(tuple(kept), [new]), None)):
            del kept[rng.integers(len(kept))]
        return mutant


def _cross(sample: Sample, first: Edits, second: Edits) -> Edits:
    """Each place as one parent or the other has it."""
    parents = [{edit[:2]: edit for edit in parent} for parent in (first, second)]
    places = sorted(parents[0].keys() | parents[1].keys())
    sides = sample.rng.integers(2, size=len(places))
    return tuple(parents[side][place] for place, side in zip(places, sides, strict=True) if place in parents[side])
