"""Checks on a victim before any attack on it runs."""

from typing import Literal

import numpy as np
from scipy import special

from quintain.core.batching import Batcher
from quintain.core.campaign import Planner
from quintain.core.errors import QuintainError, blames_sample
from quintain.core.services import Refused
from quintain.core.steps import Array, Context, Needs, Output, Ref, Step
from quintain.tasks.blackbox.harness.system import Findings
from quintain.tasks.images.data.classes import beyond_outputs
from quintain.tasks.images.data.section import spread_rows
from quintain.tasks.images.data.split import Split
from quintain.tasks.images.victims.classifier import Classifier, read_output
from quintain.tasks.images.victims.layers import IMAGENET
from quintain.tasks.images.victims.victim import Deployed, Network
from quintain.tasks.nn.accelerate.fusion import random_state
from quintain.tasks.nn.seeding import seeded

_CHECKED_ROWS, _SCALING_ROWS, _SCALINGS = 8, 64, 5


class Check(Step, name="blackbox.check"):
    """Runs a victim twice on a few images, mends what has one right reading and refuses the rest."""

    network: Network
    output: Literal["auto", "logits", "probabilities"]
    split: Split
    rows: tuple[int, ...]
    scaling: bool = False
    """Whether to look for signs that the victim expects another range of pixels."""
    reject: int | None = None

    @property
    def most_queries(self) -> int:
        return len(self.rows) * (1 + (self.network.random is None)) + self.scaling * _SCALING_ROWS * (1 + _SCALINGS)

    def run(self, context: Context) -> Output:
        classifier: Classifier = context.load(self.network)
        images, _ = self.split.load(context, self.rows)
        before = random_state()
        raw, random = self._answers(classifier, images), self.network.random
        if random is None:
            random = not np.array_equal(raw, self._answers(classifier, images)) or before != random_state()

        output = read_output(classifier.module, raw) if self.output == "auto" else self.output
        classes = max(2, raw.shape[1])
        if self.reject is not None:
            if classes < 3 or not -classes <= self.reject < classes:
                raise QuintainError(f"`reject` is {self.reject}, but the victim has {raw.shape[1]} outputs.")
            classes -= 1
        labels = self.split.labels(context)
        if labels.max() >= classes:
            raise QuintainError(f"The data {beyond_outputs(labels, classes)}")
        if self.scaling:
            self._check_scaling(context, classifier, output)

        mended = []
        if classifier.was_training:
            mended.append("The model was in training mode, and was put in evaluation mode.")
        if self.output == "auto" and output == "probabilities":
            mended.append("The model returns probabilities; their logarithms were used as logits.")
        if raw.shape[1] == 1:
            mended.append("The model has one output, which was read as the score of class 1 against class 0.")
        findings = Findings(classes=classes, output=output, random=random, mended=tuple(mended), reject=self.reject)
        return {"findings": findings.model_dump_json().encode()}

    def _check_scaling(self, context: Context, classifier: Classifier, output: str) -> None:
        """Refuse a victim that errs often on pixels in [0, 1], and clearly less often on the same images rescaled."""
        images, labels = self.split.load(context, spread_rows(len(self.split.labels(context)), _SCALING_ROWS))

        def correct(x: Array) -> Array:
            context.progress(0)
            try:
                with seeded(0):
                    logits = Batcher(classifier)(x, output=output, original=True)
                return np.asarray(np.delete(logits, [] if self.reject is None else self.reject, 1).argmax(1) == labels)
            except Exception as error:
                if not (blames_sample(error) or isinstance(error, Refused)):
                    raise
                return np.full(len(x), x is images)  # A crash is no evidence of another range.

        plain = correct(images)
        if plain.mean() > 0.7:
            return
        rescaled = {advice: correct((images - mean) / std) for advice, (mean, std) in _scalings(images).items()}
        advice, best = max(rescaled.items(), key=lambda item: item[1].sum())
        gained, lost = int((best & ~plain).sum()), int((plain & ~best).sum())
        if gained and special.bdtr(lost, gained + lost, 0.5) < 1e-3:  # McNemar's exact test
            raise QuintainError(
                f"The victim seems to expect another pixel range: of {len(images)} images it classifies "
                f"{plain.sum()} correctly in [0, 1], and {best.sum()} {advice}."
            )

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


def add_check(planner: Planner, victim: Deployed, test: Split, rows: list[int], title: str) -> Ref:
    scaling = spread_rows(len(test.labels(planner)), _SCALING_ROWS) if victim.own_scaling else []
    step = Check(
        network=victim.network,
        output=victim.output,
        split=test.only(planner, rows[:_CHECKED_ROWS] + scaling),
        rows=tuple(rows[:_CHECKED_ROWS]),
        scaling=victim.own_scaling,
        reject=victim.reject,
    )
    return planner.add(step, f"check {title}", Needs(resident=True))


def _scalings(images: Array) -> dict[str, tuple[Array | float, Array | float]]:
    """The mean and std of each range that models are often trained on, by what to tell the user."""
    own = images.mean(axis=(0, 2, 3))[:, None, None], images.std(axis=(0, 2, 3))[:, None, None] + 1e-6
    found: dict[str, tuple[Array | float, Array | float]] = {
        "in 0..255. Give it `std: 1/255`": (0, 1 / 255),
        "in [-1, 1]. Give it the `mean` and `std` that it was trained with, such as 0.5 and 0.5": (0.5, 0.5),
        "normalised. Give it the `mean` and `std` that it was trained with": own,
    }
    if images.shape[1] == 3:
        mean, std = np.reshape(IMAGENET, (2, 3, 1, 1))
        found["normalised as for ImageNet. Give it the `mean` and `std` that it was trained with"] = mean, std
        found["with ImageNet's normalisation undone. Give it `mean: 0` and `std: 1`"] = -mean / std, 1 / std
    return found
