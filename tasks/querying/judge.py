"""Grading samples before and after an attack by asking the model again, outside any budget."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from quintain.core import seeds
from quintain.core.steps import Array
from quintain.tasks.querying.budget import QueryCounter


class Numbered(Protocol):
    @property
    def row(self) -> int: ...


@dataclass(frozen=True)
class Judgement:
    prediction: Any = None
    """The commonest answer over the draws."""
    correct: bool = False
    """Whether most draws gave the true answer."""
    fooled: bool = False
    """Whether most draws gave the attacker's goal."""
    error: str | None = None


@dataclass
class Evaluation[Sample: Numbered, Example]:
    """What became of one sample."""

    sample: Sample
    clean: Judgement
    outcome: str
    error: str | None
    queries: int = 0
    example: Example | None = None
    objection: str | None = None
    """Why the threat does not allow the example."""
    judgement: Judgement | None = None
    doubt: str | None = None
    note: str | None = None

    @property
    def row(self) -> dict[str, Any]:
        """The columns that every family stores."""
        columns = {"sample": self.sample.row, "outcome": self.outcome, "queries": self.queries, "error": self.error}
        correct = None if self.clean.error else self.clean.correct
        return columns | {"clean_correct": correct, "doubt": self.doubt, "note": self.note}


class BaseJudge[Sample: Numbered, Example]:
    """The part of a judge that knows nothing of what it grades."""

    def __init__(self, seed: int, draws: int = 1) -> None:
        self.seed, self.draws = seed, draws

    def evaluate(
        self,
        samples: Sequence[Sample],
        clean: Sequence[Example],
        attack: Callable[[list[Sample]], tuple[QueryCounter, Mapping[int, Example]]],
    ) -> list[Evaluation[Sample, Example]]:
        """Judge the clean samples, have `attack` craft examples for those answered correctly, and judge these."""
        results: list[Evaluation[Sample, Example]] = [
            Evaluation(sample, judgement, "error" if judgement.error else "skipped", judgement.error)
            for sample, judgement in zip(samples, self.ask(samples, clean, "clean"), strict=True)
        ]
        attacked = [result for result in results if result.clean.correct and self.attackable(result.sample)]
        if not attacked:
            return results
        counter, examples = attack([result.sample for result in attacked])
        allowed = []
        for owner, result in enumerate(attacked):
            result.queries, example = int(counter.queries[owner]), examples.get(owner)
            result.error = counter.errors.get(owner) or (None if example is None else self.flaw(result.sample, example))
            result.outcome = "error" if result.error else "failure"
            result.doubt, result.note = counter.doubts.get(owner), counter.notes.get(owner)
            if example is not None and not result.error:
                result.example, result.objection = example, self.objection(result.sample, example)
                allowed += [] if result.objection else [(result, example)]
        judgements = self.ask([result.sample for result, _ in allowed], [example for _, example in allowed], "judge")
        for (result, _), judgement in zip(allowed, judgements, strict=True):
            result.judgement, result.error = judgement, judgement.error
            result.outcome = "error" if judgement.error else "success" if judgement.fooled else "failure"
        return results

    def ask(self, samples: Sequence[Sample], examples: Sequence[Example], role: str) -> list[Judgement]:
        """A judgement of each example, from draws of a stream that `role` names and no attack has seen."""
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

    def attackable(self, sample: Sample) -> bool:
        return True

    def flaw(self, sample: Sample, example: Example) -> str | None:
        """Why an example is no valid input, which is an error of the attack."""
        return None

    def objection(self, sample: Sample, example: Example) -> str | None:
        """Why the threat does not allow an example, whatever the model says of it."""
        raise NotImplementedError

    def _predict(
        self, samples: Sequence[Sample], examples: Sequence[Example], row_seeds: Array
    ) -> tuple[Sequence[Any], dict[int, str]]:
        """The model's answer to each example, and why any rows have none."""
        raise NotImplementedError

    def _count(self, sample: Sample, example: Example, votes: list[Any]) -> Judgement:
        raise NotImplementedError
