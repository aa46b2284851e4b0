"""Checks on a victim before any attack on it runs."""

from typing import Literal

import numpy as np
from torch import nn

from quintain.core.errors import QuintainError, blames_sample
from quintain.core.spec import Spec
from quintain.core.steps import Array, Context, Output, Ref, Step
from quintain.tasks.images.split import Split
from quintain.tasks.victims.classifier import Classifier, read_output
from quintain.tasks.victims.fusion import random_state
from quintain.tasks.victims.victim import Network


class Findings(Spec):
    classes: int
    output: Literal["logits", "probabilities"]
    random: bool
    """Whether the victim has randomness of its own."""
    mended: tuple[str, ...] = ()

    @staticmethod
    def read(context: Context, check: Ref) -> "Findings":
        return Findings.model_validate_json(context.data(check, "findings"))


class Check(Step, name="blackbox.check"):
    """Runs a victim twice on a few images, mends what has one right reading and refuses the rest."""

    network: Network
    output: Literal["auto", "logits", "probabilities"]
    split: Split
    rows: tuple[int, ...]

    def run(self, context: Context) -> Output:
        classifier: Classifier = context.load(self.network)
        images, _ = self.split.load(context, self.rows)
        before = random_state()
        raw, again = self._answers(classifier, images), self._answers(classifier, images)
        random = before != random_state() or not np.array_equal(raw, again)

        output = read_output(classifier.module, raw) if self.output == "auto" else self.output
        classes = max(2, raw.shape[1])
        highest = int(self.split.labels(context).max())
        if highest >= classes:
            raise QuintainError(f"The data has the label {highest}, but the victim has only {classes} classes.")

        mended = []
        stateful = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)
        if classifier.was_training and any(isinstance(part, stateful) for part in classifier.module.modules()):
            mended.append("The model was in training mode, and was put in evaluation mode.")
        if self.output == "auto" and output == "probabilities":
            mended.append("The model returns probabilities; their logarithms were used as logits.")
        if raw.shape[1] == 1:
            mended.append("The model has one output, which was read as the score of class 1 against class 0.")
        findings = Findings(classes=classes, output=output, random=random, mended=tuple(mended))
        return {"findings": findings.model_dump_json().encode()}

    @staticmethod
    def _answers(classifier: Classifier, images: Array) -> Array:
        """The module's own outputs, for the images that it answers."""
        answers, why = [], "its output is NaN"
        for image in images:
            try:
                answers.append(classifier(image[None], output="raw", original=True)[0])
            except Exception as error:
                if not blames_sample(error):
                    raise
                why = f"it raised {error!r}"
        answers = [answer for answer in answers if not np.isnan(answer).any()]
        if not answers:
            raise QuintainError(f"The victim answers none of {len(images)} images of shape {images.shape[1:]}: {why}")
        return np.stack(answers)
