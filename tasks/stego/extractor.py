"""The contract of a feature extractor, and the step that applies one to a shard of images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import safetensors.numpy

from quintain.core.campaign import Planner
from quintain.core.spec import Entry
from quintain.core.steps import Array, Context, Needs, Output, Ref, Step
from quintain.tasks.stego.planes import Plane
from quintain.tasks.stego.shards import ImageShard


@dataclass(frozen=True)
class Pairs:
    """Training covers with their stego versions."""

    covers: tuple[ImageShard, ...]
    stegos: tuple[tuple[ImageShard, ...], ...]
    """The shards of each payload."""
    pixels: float
    """About how many the covers have in all."""


class Extractor(Entry):
    """Turns an image of any size into a vector."""

    kind = "features"
    jpeg_only: ClassVar[bool] = False
    frequencies: ClassVar[bool] = False
    """Its features are shares of a histogram, whose square roots have steadier variance."""
    seconds: ClassVar[float]
    """Roughly, for a million pixels."""

    def trained(self, planner: Planner, pairs: Pairs, seed: int) -> "Extractor":
        """The extractor that steps use, after any steps that train it."""
        return self

    def needs(self, pixels: float) -> Needs:
        return Needs(seconds=self.seconds * pixels / 1e6)

    def extract(self, context: Context, planes: Sequence[Plane]) -> Iterator[Array]:
        return map(self.features, planes)

    def features(self, plane: Plane) -> Array:
        raise NotImplementedError


class Extract(Step, name="stego.extract"):
    shard: ImageShard
    extractor: Extractor

    def run(self, context: Context) -> Output:
        planes, rows = self.shard.load(context), []
        for row in self.extractor.extract(context, planes):
            rows.append(row)
            context.progress(len(rows) / len(planes))
        return as_features(np.array(rows, np.float32))


def as_features(rows: Array) -> Output:
    return {"features": safetensors.numpy.save({"rows": rows})}


def read_features(context: Context, shards: Sequence[Ref]) -> Array:
    """(images, features), from steps that returned `as_features`."""
    parts = [safetensors.numpy.load(context.data(shard, "features"))["rows"] for shard in shards]
    return np.concatenate([part for part in parts if len(part)] or [np.empty((0, 0), np.float32)])
