"""Tuning a hash model on what a purifier makes of its training images."""

from collections.abc import Iterator

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from quintain.core import seeds
from quintain.core.campaign import Planner
from quintain.tasks.images.purifiers.purifier import Purifier
from quintain.tasks.images.victims.training import augmented
from quintain.tasks.nn.devices import to_device
from quintain.tasks.nn.fitting import images_of
from quintain.tasks.nn.objectives import TrainingObjective
from quintain.tasks.querying.cells import shard_rows
from quintain.tasks.retrieval.data import RetrievalData
from quintain.tasks.retrieval.hasher import Encoder
from quintain.tasks.retrieval.hashers.further import Further
from quintain.tasks.retrieval.hashers.pairwise import Pairs, Pairwise
from quintain.tasks.retrieval.hashers.training import TrainingData
from quintain.tasks.retrieval.shards import Queries, add_purification


class PurifierTuned(Further, name="purifier-tuned"):
    """Trains `base` further, with its own loss, on clean images and on purified ones, so both get the same codes.

    It is no part of RetPur's paper. It sees no query and no attack.
    """

    purifier: Purifier
    """The defense that it will stand behind, or a cheaper one like it."""
    images: int = Field(2000, ge=2)
    """How many training images are purified, once each: a seeded draw."""
    epochs: int = Field(1, ge=1)
    """Passes over the training data. Each batch is joined by half as many purified images, shifted and mirrored."""
    batch: int = Field(64, ge=2)
    """Clean images per update."""
    purified: tuple[Queries, ...] = Field((), repr=False)

    def deploy(self, planner: Planner, data: RetrievalData, seed: int) -> Encoder:
        start = self.base.deploy(planner, data, seed)
        split, own = data.part_for(planner, "train", start.frame), seeds.derive(seed, "tuning")
        rows = np.random.default_rng(own).permutation(len(split.labels(planner)))[: self.images].tolist()
        shards = [Queries(split=split, rows=each) for each in shard_rows(rows, 64, 64)]
        purifier = self.purifier.prepare(planner, data, start, seed)
        purified = add_purification(planner, purifier, shards, "training images", own, 0)
        return self.replace(purified=purified).train(planner, data, start, seed, cost=1.5)

    def objective(self, data: TrainingData) -> TrainingObjective:
        assert isinstance(self.base, Pairwise)
        return _Mixing(self.purified, self.base, data)


class _Mixing(Pairs):
    def __init__(self, purified: tuple[Queries, ...], design: Pairwise, data: TrainingData) -> None:
        super().__init__(design, data)
        self.rows = torch.tensor([row for shard in purified for row in shard.rows])
        self.pixels = np.concatenate(
            [(255 * shard.images(data.context)).round().astype(np.uint8) for shard in purified]
        )

    def losses(self, rows: Tensor, x: Tensor) -> Iterator[Tensor]:
        chosen = torch.randint(len(self.rows), (max(2, len(rows) // 2),))
        both = torch.cat([x, augmented(images_of(self.pixels, chosen, str(x.device)))])
        clean, purified = self.image(both).split([len(rows), len(chosen)])
        labels = self.data.labels[to_device(self.rows[chosen], x.device)]
        yield self.banked_loss(clean, rows) + self.design.loss(purified, labels, self)
