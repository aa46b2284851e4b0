"""Grading stored examples by asking the model again, outside any budget."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from quintain.core import seeds
from quintain.core.steps import Array


class Numbered(Protocol):
    @property
    def row(self) -> int: ...


Sample = TypeVar("Sample", bound=Numbered)
Example = TypeVar("Example")


@dataclass(frozen=True)
class Judgement:
    prediction: Any = None
    """The commonest answer over the draws."""
    correct: bool = False
    """Whether most draws gave the true answer."""
    fooled: bool = False
    """Whether most draws gave the attacker's goal."""
    error: str | None = None


class BaseJudge(Generic[Sample, Example]):
    """The part of a judge that knows nothing of what it grades."""

    def __init__(self, seed: int, draws: int = 1) -> None:
        self.seed, self.draws = seed, draws

    def ask(self, samples: Sequence[Sample], examples: Sequence[Example], role: str) -> list[Judgement]:
        """A verdict on each example, from draws of a stream that `role` names and no attack has seen."""
        if not samples:
            return []
        streams = np.array([seeds.derive(self.seed, sample.row, role) for sample in samples], np.uint64)
        votes = []
        faults: dict[int, str] = {}
        for draw in range(self.draws):
            answers, broken = self._predict(samples, examples, seeds.mix(streams, draw))
            votes.append(answers)
            faults |= broken
        return [
            Judgement(error=faults[row])
            if row in faults
            else self._count(sample, example, [draw[row] for draw in votes])
            for row, (sample, example) in enumerate(zip(samples, examples, strict=True))
        ]

    def objection(self, sample: Sample, example: Example) -> str | None:
        """Why an example does not count, whatever the model says of it."""
        raise NotImplementedError

    def _predict(
        self, samples: Sequence[Sample], examples: Sequence[Example], row_seeds: Array
    ) -> tuple[Sequence[Any], dict[int, str]]:
        """The model's answer to each example, and why any rows have none."""
        raise NotImplementedError

    def _count(self, sample: Sample, example: Example, votes: list[Any]) -> Judgement:
        raise NotImplementedError
