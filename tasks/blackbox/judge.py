"""The judge: grades stored examples by asking the original model again, outside any budget."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quintain.core import seeds
from quintain.core.steps import Array
from quintain.tasks.blackbox.sample import Sample
from quintain.tasks.blackbox.system import System
from quintain.tasks.blackbox.threat import Threat


@dataclass(frozen=True)
class Verdict:
    prediction: int | None = None
    """The commonest label over the draws."""
    correct: bool = False
    """Whether most draws gave the true label."""
    fooled: bool = False
    """Whether most draws gave the attacker's goal."""
    error: str | None = None


class Judge:
    def __init__(self, system: System, threat: Threat, seed: int) -> None:
        self.system, self.threat, self.seed = system, threat, seed
        self.draws = threat.draws if system.random else 1

    def ask(self, samples: Sequence[Sample], images: Sequence[Array], role: str) -> list[Verdict]:
        """A verdict on each image, from draws of a stream that `role` names and no attack has seen."""
        if not samples:
            return []
        x = np.stack(images)
        streams = np.array([seeds.derive(self.seed, sample.row, role) for sample in samples], np.uint64)
        votes = np.empty((len(x), self.draws), np.int64)
        faults: dict[int, str] = {}
        for draw in range(self.draws):
            self.system.context.progress(0)
            scores, broken = self.system.scores(x, seeds.mix(streams, draw), original=True)
            votes[:, draw] = scores.argmax(axis=1)
            faults |= broken
        return [
            Verdict(error=faults[row]) if row in faults else self._count(sample, votes[row])
            for row, sample in enumerate(samples)
        ]

    def objection(self, sample: Sample, example: Array) -> str | None:
        """Why an example is no valid image, if it is none."""
        if example.shape != sample.image.shape:
            return f"the attack returned an array of shape {example.shape}"
        if not ((example >= 0) & (example <= 1)).all():
            return "the attack returned an image that is not finite or not in [0, 1]"
        return None

    @staticmethod
    def _count(sample: Sample, votes: Array) -> Verdict:
        fooled = votes != sample.label if sample.target is None else votes == sample.target
        return Verdict(
            int(np.bincount(votes).argmax()),
            bool((votes == sample.label).mean() > 0.5),
            bool(fooled.mean() > 0.5),
        )
