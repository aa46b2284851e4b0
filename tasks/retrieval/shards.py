"""The steps that attack and purify a few queries."""

import numpy as np
import pyarrow as pa
import torch

from quintain.core import seeds
from quintain.core.spec import Spec
from quintain.core.steps import Array, Context, Output, Ref, Step
from quintain.tasks.images.data.split import Split
from quintain.tasks.images.purifiers.purifier import Purifier
from quintain.tasks.nn.gradients import Ball
from quintain.tasks.retrieval.attack import Batch, HashAttack, Target


class Queries(Spec):
    """A few queries as they are, or as a step left them."""

    split: Split
    rows: tuple[int, ...]
    step: Ref | None = None

    def images(self, context: Context) -> Array:
        if not self.step:
            return self.split.load(context, self.rows)[0]
        column = context.table(self.step, "examples", ["image"])["image"].combine_chunks()
        return np.array(column.to_numpy_ndarray())

    def stored(self, images: Array, **columns: Array) -> Output:
        image = pa.FixedShapeTensorArray.from_numpy_ndarray(np.array(images, np.float32, order="C"))
        return {"examples": pa.table({"sample": pa.array(self.rows, pa.int64()), "image": image, **columns})}


class Craft(Step, name="retrieval.craft"):
    attack: HashAttack
    target: Target
    queries: Queries

    def run(self, context: Context) -> Output:
        ball = Ball(
            torch.tensor(self.queries.images(context), device=context.device), self.target.eps, self.target.norm
        )
        crafted = self.attack.craft(Batch(context, self.target, self.queries.rows, ball))
        return self.queries.stored(crafted.detach().cpu().numpy())


class Purify(Step, name="retrieval.purify"):
    """A query meets the same noise in every cell, which pairs them. No attack draws from that stream."""

    purifier: Purifier
    queries: Queries
    seed: int

    def run(self, context: Context) -> Output:
        own = np.array([seeds.derive(self.seed, row, "defense") for row in self.queries.rows], np.uint64)
        records = self.purifier.apply(context, self.queries.images(context), own)
        return self.queries.stored(records["image"], seconds=records["seconds"].copy())
