"""The steps that attack and purify a few queries."""

import functools
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import torch

from quintain.core import seeds, stored_examples
from quintain.core.campaign import Planner
from quintain.core.spec import Spec
from quintain.core.steps import Array, Context, Needs, Output, Ref, Step
from quintain.tasks.images.data.split import Split
from quintain.tasks.images.purifiers.purifier import Purifier
from quintain.tasks.nn.gradients import Ball
from quintain.tasks.querying.cells import add_shards
from quintain.tasks.retrieval.attack import Batch, HashAttack, Target


class Queries(Spec):
    """A few queries as they are, or as a step left them."""

    split: Split
    rows: tuple[int, ...]
    step: Ref | None = None

    def images(self, context: Context) -> Array:
        if not self.step:
            return self.split.load(context, self.rows)[0]
        return np.stack(list(stored_examples.by_sample(functools.partial(context.table, self.step)).values()))

    def stored(self, images: Array, **columns: Array) -> Output:
        image = pa.FixedShapeTensorArray.from_numpy_ndarray(np.array(images, np.float32, order="C"))
        return {"examples": pa.table({"sample": pa.array(self.rows, pa.int64()), "image": image, **columns})}


class Craft(Step, name="retrieval.craft"):
    attack: HashAttack
    target: Target
    queries: Queries

    def run(self, context: Context) -> Output:
        rows, clean = self.queries.rows, self.queries.images(context)
        ball = Ball(torch.tensor(clean, device=context.device), self.target.eps, self.target.norm)
        crafted = self.attack.craft(Batch(context, self.target, rows, ball)).detach().cpu().numpy()
        examples, originals = (dict(zip(rows, images, strict=True)) for images in (crafted, clean))
        return stored_examples.outputs(examples, originals, self.target.eps)


class Purify(Step, name="retrieval.purify"):
    """A query meets the same noise in every cell, which pairs them. No attack draws from that stream."""

    purifier: Purifier
    queries: Queries
    seed: int
    draw: int = 0

    def run(self, context: Context) -> Output:
        own = np.array([seeds.derive(self.seed, row, "defense", self.draw) for row in self.queries.rows], np.uint64)
        records = self.purifier.apply(context, self.queries.images(context), own)
        return self.queries.stored(records["image"], seconds=records["seconds"].copy())


def after(
    planner: Planner, shards: list[Queries], title: str, build: Callable[[Queries], tuple[Step, Needs]]
) -> list[Queries]:
    """The shards as a step for each leaves them."""
    by_rows = {shard.rows: shard for shard in shards}
    refs = add_shards(planner, list(by_rows), f"{title}, queries", lambda rows: build(by_rows[rows]))
    return [shard.replace(step=ref) for shard, ref in zip(shards, refs, strict=True)]


def add_purification(
    planner: Planner, purifier: Purifier, shards: list[Queries], title: str, seed: int, draw: int
) -> list[Queries]:
    """The shards after one pass through the purifier, under that draw of its noise."""
    once = purifier.replace(votes=1)

    def purify(queries: Queries) -> tuple[Step, Needs]:
        needs = Needs(seconds=len(queries.rows) * once.seconds(queries.split.frame), large=True)
        return Purify(purifier=once, queries=queries, seed=seed, draw=draw), needs

    return after(planner, shards, f"purify {title}, draw {draw + 1}", purify)
