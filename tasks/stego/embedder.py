"""The contract of an embedder, and the step that applies one to a shard of covers."""

from collections.abc import Callable
from typing import ClassVar

import numpy as np
import pyarrow as pa
from scipy import optimize

from quintain.core import seeds
from quintain.core.errors import QuintainError
from quintain.core.spec import Entry
from quintain.core.steps import Array, Context, Output, Ref, Step
from quintain.tasks.stego.planes import Domain, Plane
from quintain.tasks.stego.shards import ImageShard

Sender = Callable[[float, np.random.Generator], Array]
"""Draws the int8 changes that would carry a payload in one cover."""

Odds = Callable[[float], Array]
"""The (2, …) float32 odds of +1 and of −1 against no change, which fall as the multiplier λ grows."""

_WET = 1e13
_LEAST_LOG_ODDS = -60.0
"""Smaller odds would be denormal numbers, which are slow."""


class Embedder(Entry):
    """Simulates the changes of an optimal code. No message can be recovered."""

    kind = "embedder"
    domain: ClassVar[Domain] = "spatial"
    seconds: ClassVar[float] = 0.3
    """Roughly, for a million pixels."""

    def prepare(self, cover: Plane) -> Sender:
        """Do the work that every payload shares."""
        odds = self.odds(cover)
        units = cover.values.size if cover.table is None else nonzero_ac(cover.values)

        def send(payload: float, rng: np.random.Generator) -> Array:
            up, down = probabilities(odds, payload * units)
            draw = rng.random(up.shape, np.float32)
            changes: Array = (draw < up).astype(np.int8) - (1 - draw <= down)
            return changes

        return send

    def odds(self, cover: Plane) -> Odds:
        """By default those of Gibbs' distribution, exp(−λ·cost)."""
        costs = np.nan_to_num(self.costs(cover), nan=_WET).clip(0, _WET).astype(np.float32)
        costs = -costs / (np.median(costs.ravel()[::7]) or np.float32(1))
        allowed = room(cover)
        return lambda multiplier: np.exp(np.maximum(np.float32(multiplier) * costs, _LEAST_LOG_ODDS)) * allowed

    def costs(self, cover: Plane) -> Array:
        """The cost of changing each value: in the values' shape, or with +1 and −1 along a first axis."""
        raise NotImplementedError


def room(cover: Plane) -> Array:
    """(2, …): 1 where +1, and where −1, keeps a value in range."""
    low, high = (0, 255) if cover.table is None else (-1023, 1023)
    return np.stack([cover.values < high, cover.values > low]).astype(np.float32)


def nonzero_ac(coefficients: Array) -> int:
    return int(np.count_nonzero(coefficients) - np.count_nonzero(coefficients[..., 0, 0]))


def probabilities(odds: Odds, bits: float) -> Array:
    """The (2, …) probabilities of +1 and −1 whose entropy is `bits`."""
    tried: dict[float, float] = {}

    def excess(log_multiplier: float) -> float:
        if log_multiplier not in tried:
            each = odds(np.exp(log_multiplier))
            total = 1 + each[0] + each[1]
            weighted = each * np.log(each + np.float32(1e-30))
            nats = float((np.log(total) - (weighted[0] + weighted[1]) / total).sum())
            tried[log_multiplier] = np.log((nats / np.log(2) + 1e-9) / (bits + 1e-9))
        return tried[log_multiplier]

    near, step = 1.5, 1.0 if excess(1.5) > 0 else -1.0
    while excess(near) * excess(near + step) > 0:
        near, step = near + step, 2 * step
        if abs(near + step) > 64:
            raise QuintainError("it cannot carry that payload")
    each = odds(np.exp(optimize.brentq(excess, near, near + step, xtol=5e-4)))
    found: Array = each / (1 + each[0] + each[1])
    return found


class Embed(Step, name="stego.embed"):
    """Returns `changes`, with a column for each payload. A cover's costs are computed once for them all."""

    covers: Ref
    embedder: Embedder
    payloads: tuple[float, ...]
    seed: int
    where_possible: bool = False
    """Leave a cover unchanged if it cannot carry a payload, rather than fail."""

    def run(self, context: Context) -> Output:
        places = context.table(self.covers, "images", ["row", "tile", "name"]).to_pylist()
        columns: dict[str, list[bytes]] = {str(payload): [] for payload in self.payloads}
        for done, (place, cover) in enumerate(zip(places, ImageShard(covers=self.covers).load(context), strict=True)):
            context.progress(done / len(places))
            try:
                send = self.embedder.prepare(cover)
                for payload in self.payloads:
                    rng = seeds.stream(
                        self.seed, "embed", place["row"], place["tile"], self.embedder.name, str(payload)
                    )
                    columns[str(payload)].append(self._changes(send, cover, payload, rng).astype(np.int8).tobytes())
            except QuintainError as error:
                raise QuintainError(f"{self.embedder.name} fails on the cover {place['name']}: {error}.") from error
        return {"changes": pa.table({name: pa.array(each, pa.large_binary()) for name, each in columns.items()})}

    def _changes(self, send: Sender, cover: Plane, payload: float, rng: np.random.Generator) -> Array:
        try:
            return send(payload, rng)
        except QuintainError:
            if not self.where_possible:
                raise
            return np.zeros_like(cover.values)
