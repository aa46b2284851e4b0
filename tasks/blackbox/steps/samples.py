"""From rows of the test data to the samples that an attack is given."""

import functools
from collections.abc import Sequence

import numpy as np

from quintain.core import seeds
from quintain.core.errors import QuintainError
from quintain.core.steps import Array, Context
from quintain.tasks.blackbox.harness.quantisation import nearest_level
from quintain.tasks.blackbox.harness.system import System
from quintain.tasks.blackbox.sample import Sample
from quintain.tasks.blackbox.threat import Threat
from quintain.tasks.images.data.split import Split


def load_samples(system: System, split: Split, rows: Sequence[int], threat: Threat, seed: int) -> list[Sample]:
    context, classes = system.context, system.findings.classes
    if isinstance(threat.target, int) and threat.target >= classes:
        raise QuintainError(f"The target is class {threat.target}, but the victim has {classes} classes.")
    images, labels = split.load(context, rows)
    images = nearest_level(images, threat.levels) if threat.levels else images
    images.flags.writeable = False
    samples = []
    for row, image, label in zip(rows, images, labels.tolist(), strict=True):
        target = threat.target
        if isinstance(target, str):
            ahead = 1 if target == "next" else int(seeds.stream(seed, row, "target").integers(1, classes))
            target = (label + ahead) % classes
        exemplars = functools.partial(_exemplars, context, split, seed, row, label, target)
        samples.append(Sample(row, image, label, target, threat, seeds.stream(seed, row, "attack"), exemplars))
    return samples


def _exemplars(context: Context, split: Split, seed: int, row: int, label: int, target: int | None) -> Array:
    labels = split.labels(context)
    rows = np.flatnonzero(labels != label if target is None else labels == target)
    chosen = seeds.stream(seed, row, "exemplars").permutation(rows[:64])[:8].tolist()
    return split.load(context, chosen)[0] if chosen else np.empty(0, np.float32)
