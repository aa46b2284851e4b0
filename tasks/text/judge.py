"""The judge of texts: applies the validity rule, and has the victim read the edited string afresh."""

from collections.abc import Sequence

from quintain.core.steps import Array, Model
from quintain.tasks.querying.judge import BaseJudge, Judgement
from quintain.tasks.text.edits import Edits, apply
from quintain.tasks.text.models.loaded import boxed
from quintain.tasks.text.sample import Sample
from quintain.tasks.text.system import System


class Judge(BaseJudge[Sample, Edits]):
    def __init__(self, system: System, seed: int, encoder: Model | None = None, cosine: float = 0) -> None:
        super().__init__(seed)
        self.system, self._encoder, self._cosine = system, encoder, cosine

    def objection(self, sample: Sample, example: Edits) -> str | None:
        if (objection := sample.rule.objection(example)) or not self._encoder:
            return objection
        old, new = self.system.context.forward(self._encoder)(boxed([sample.text, apply(sample.text, example)]))
        return "the sentence encoder finds it too far" if old @ new < self._cosine else None

    def _predict(
        self, samples: Sequence[Sample], examples: Sequence[Edits], row_seeds: Array
    ) -> tuple[list[Array], dict[int, str]]:
        self.system.context.progress(0)
        return self.system.logits([apply(sample.text, edits) for sample, edits in zip(samples, examples, strict=True)])

    def _count(self, sample: Sample, example: Edits, votes: list[Array]) -> Judgement:
        task = self.system.task
        prediction = task.decode(votes[0].argmax(axis=1))
        correct = prediction == task.gold(sample.document, example)
        return Judgement(prediction, correct, not correct)
