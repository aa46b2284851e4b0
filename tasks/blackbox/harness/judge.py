"""The judge of images: asks the original model, and takes the majority of a random one's answers."""

from collections.abc import Sequence

import numpy as np
import torch

from quintain.core.steps import Array
from quintain.tasks.blackbox.harness.quantisation import nearest_level, quantised
from quintain.tasks.blackbox.harness.system import System, fools
from quintain.tasks.blackbox.sample import Sample
from quintain.tasks.blackbox.threat import Threat
from quintain.tasks.images.victims.classifier import rows_per_call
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

    def sendable(self, sample: Sample, example: Array) -> Array:
        """An example as the meter would have sent it."""
        if not sample.threat.levels or self.flaw(sample, example):
            return example
        return quantised(torch.tensor(example[None]), torch.tensor(sample.image[None]), sample.threat)[0].numpy()

    def as_png(self, samples: Sequence[Sample], examples: Sequence[Array]) -> list[str | None]:
        """What becomes of each success when it is saved with 8 bits: it `survives`, is `undone`, or lies `outside`."""
        saved = [nearest_level(example, 256) for example in examples]
        found: list[str | None] = ["survives"] * len(samples)
        changed = [row for row, example in enumerate(examples) if np.abs(saved[row] - example).max() > 1e-6]
        judgements = self.ask([samples[row] for row in changed], [saved[row] for row in changed], "png")
        for row, judgement in zip(changed, judgements, strict=True):
            threat, clean = samples[row].threat, nearest_level(samples[row].image, 256)
            if not judgement.fooled:
                found[row] = None if judgement.error else "undone"
            elif threat.distance(saved[row][None], clean)[0] > threat.radius:
                found[row] = "outside"
        return found

    def _predict(
        self, samples: Sequence[Sample], examples: Sequence[Array], row_seeds: Array
    ) -> tuple[list[int], dict[int, str]]:
        device = self.system.context.device
        size, labels = rows_per_call(examples[0].size, device), []
        faults: dict[int, str] = {}
        for start in range(0, len(examples), size):
            self.system.context.progress(0)
            x = to_device(np.stack(examples[start : start + size], dtype=np.float32), device)
            _, found, broken = self.system.answer(x, row_seeds[start : start + size], original=True)
            labels += found.tolist()
            faults |= {start + row: why for row, why in broken.items()}
        return labels, faults

    def _count(self, sample: Sample, example: Array, votes: list[int]) -> Judgement:
        fooled = np.count_nonzero(fools(np.array(votes), sample.goal, sample.target is not None))
        commonest = max(sorted(set(votes)), key=votes.count)
        return Judgement(commonest, 2 * votes.count(sample.label) > len(votes), bool(2 * fooled > len(votes)))
