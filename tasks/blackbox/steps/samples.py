"""From rows of the test data to the samples that an attack is given."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from quintain.core import seeds
from quintain.core.errors import QuintainError
from quintain.core.steps import Array, Context
from quintain.tasks.blackbox.attack import Attack
from quintain.tasks.blackbox.harness.quantisation import nearest_level
from quintain.tasks.blackbox.harness.system import System
from quintain.tasks.blackbox.sample import Sample
from quintain.tasks.blackbox.setting import Setting
from quintain.tasks.blackbox.threat import Threat
from quintain.tasks.images.data.split import Split

_POOL, _EXEMPLARS = 64, 8


def load_samples(system: System, split: Split, rows: Sequence[int], threat: Threat, seed: int) -> list[Sample]:
    context, classes = system.context, system.findings.classes
    if isinstance(threat.target, int) and threat.target >= classes:
        raise QuintainError(f"The target is class {threat.target}, but the victim has {classes} classes.")
    images, labels = split.load(context, rows)
    images = nearest_level(images, threat.levels) if threat.levels else images
    images.flags.writeable = False
    samples = []
    for row, image, label in zip(rows, images, labels.tolist(), strict=True):
        target = _target(threat, seed, row, label, classes)
        exemplars = functools.partial(_exemplars, context, split, seed, row, label, target)
        samples.append(Sample(row, image, label, target, threat, seeds.stream(seed, row, "attack"), exemplars))
    return samples


def split_for(setting: Setting, attack: Attack, rows: Sequence[int]) -> Split:
    """The test data with all the images that an attack on these rows may read."""
    planner, test = setting.planner, setting.test
    if not (attack.reads_exemplars and test.source.open(planner).partial):
        return test.only(planner, rows)
    threat, seed, labels, classes = setting.threat, setting.seed, test.labels(planner), _known_classes(setting)
    pools: list[Any] = []
    if threat.target is None:  # A label that none of the first images has shares its pool with every other such.
        first = set(labels[:_POOL].tolist())
        pools += (_pool(labels, label, None) for label in first.intersection(labels[list(rows)].tolist()) | {-1})
    elif isinstance(threat.target, int) or classes:
        for row in rows:
            target = _target(threat, seed, row, label := int(labels[row]), classes)
            pools.append(_chosen(labels, seed, row, label, target))
    else:
        targets = np.unique(labels if threat.target == "random" else [0, *(labels[list(rows)] + 1)])
        pools += (_pool(labels, -1, target) for target in targets.tolist())
    return test.only(planner, itertools.chain(rows, *pools))


def _known_classes(setting: Setting) -> int:
    """How many the victim's check will find, or 0 if planning cannot be sure."""
    victim, data = setting.victim, setting.data
    if victim.reject is not None:
        return 0
    names_of_data = data.train or data.reader(setting.planner, "test").numbered  # They may be fewer than the outputs.
    return victim.outputs or (0 if names_of_data else len(victim.classes or ()))


def _target(threat: Threat, seed: int, row: int, label: int, classes: int) -> int | None:
    if not isinstance(threat.target, str):
        return threat.target
    ahead = 1 if threat.target == "next" else int(seeds.stream(seed, row, "target").integers(1, classes))
    return (label + ahead) % classes


def _pool(labels: Array, label: int, target: int | None) -> Array:
    return np.flatnonzero(labels != label if target is None else labels == target)[:_POOL]


def _chosen(labels: Array, seed: int, row: int, label: int, target: int | None) -> list[int]:
    return list(seeds.stream(seed, row, "exemplars").permutation(_pool(labels, label, target))[:_EXEMPLARS].tolist())


def _exemplars(context: Context, split: Split, seed: int, row: int, label: int, target: int | None) -> Array:
    chosen = _chosen(split.labels(context), seed, row, label, target)
    return split.load(context, chosen)[0] if chosen else np.empty(0, np.float32)
