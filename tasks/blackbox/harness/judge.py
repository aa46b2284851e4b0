"""The judge of images: asks the original model, and takes the majority of a random one's answers."""

from collections.abc import Sequence

import numpy as np

from quintain.core.steps import Array
from quintain.tasks.blackbox.harness.system import System, fools
from quintain.tasks.blackbox.sample import Sample
from quintain.tasks.blackbox.threat import Threat
from quintain.tasks.nn.devices import to_device
from quintain.tasks.querying.judge import BaseJudge, Judgement


class Judge(BaseJudge[Sample, Array]):
    def __init__(self, system: System, threat: Threat, seed: int) -> None:
        super().__init__(seed, threat.draws if system.random else 1)
        self.system = system

    def attackable(self, sample: Sample) -> bool:
        return sample.target != sample.label

    def flaw(self, sample: Sample, example: Array) -> str | None:
        if example.shape != sample.image.shape:
            return f"the attack returned an array of shape {example.shape}"
        if not ((example >= 0) & (example <= 1)).all():
            return "the attack returned an image that is not finite or not in [0, 1]"
        return None

    def objection(self, sample: Sample, example: Array) -> str | None:
        threat, distance = sample.threat, sample.threat.distance(example[None], sample.image)[0]
        outside = f"the attack returned an image at {distance:g}, outside the radius {threat.eps:g}"
        return outside if distance > threat.radius else None

    def _predict(
        self, samples: Sequence[Sample], examples: Sequence[Array], row_seeds: Array
    ) -> tuple[list[int], dict[int, str]]:
        self.system.context.progress(0)
        x = to_device(np.stack(examples, dtype=np.float32), self.system.context.device)
        _, labels, faults = self.system.answer(x, row_seeds, original=True)
        return labels.tolist(), faults

    def _count(self, sample: Sample, example: Array, votes: list[int]) -> Judgement:
        fooled = np.count_nonzero(fools(np.array(votes), sample.goal, sample.target is not None))
        commonest = max(sorted(set(votes)), key=votes.count)
        return Judgement(commonest, 2 * votes.count(sample.label) > len(votes), bool(2 * fooled > len(votes)))
