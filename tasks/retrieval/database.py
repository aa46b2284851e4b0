"""The items that queries are searched among: their codes, and the targets that are drawn from them."""

import functools
from collections.abc import Sequence
from typing import Literal

import numpy as np

from quintain.core import seeds
from quintain.core.campaign import Planner
from quintain.core.errors import QuintainError, SettingError
from quintain.core.files import Fetcher
from quintain.core.spec import Spec
from quintain.core.steps import Array, Context, Needs, Output, Ref, Step
from quintain.tasks.images.data.split import Split
from quintain.tasks.retrieval.hasher import Encoder
from quintain.tasks.retrieval.threat import TargetRule
from quintain.tasks.retrieval.words import vectors

Side = Literal["image", "text"]

_CHUNK = 256
_LARGE_SECONDS = 0.005
_ENOUGH_ITEMS = 9


class Encode(Step, name="retrieval.encode"):
    encoder: Encoder
    split: Split
    start: int
    stop: int

    def run(self, context: Context) -> Output:
        text = self.encoder.text
        texts = self.split.source.open(context).texts() if text else np.empty(0)
        found: dict[str, list[Array]] = {}
        for start in range(self.start, self.stop, _CHUNK):
            context.progress((start - self.start) / (self.stop - self.start))
            rows = range(start, min(start + _CHUNK, self.stop))
            images, _ = self.split.load(context, rows)
            found.setdefault("image", []).append(context.forward(self.encoder.network)(images, output="raw"))
            if text:
                words = vectors(texts[rows], text.size)
                found.setdefault("text", []).append(context.forward(text.network)(words, output="raw"))
        outputs = {side: np.concatenate(parts) for side, parts in found.items()}
        for side, output in outputs.items():
            if not np.isfinite(output).all():
                row = self.start + int(np.isfinite(output).all(axis=1).argmin())
                raise QuintainError(f"The hash model's output is not finite for the {side} of database item {row}.")
            if output.min() >= 0 and len(output) > 1:
                raise QuintainError(
                    "The hash model's output is never negative, so every code is the same. "
                    "A bit is the sign of an output: return what a sigmoid would be given, or subtract 0.5."
                )
        bits = {"bits": str(outputs["image"].shape[1]).encode()}
        return bits | {side: np.packbits(output >= 0, axis=1).tobytes() for side, output in outputs.items()}


class Codes(Spec):
    """The database under one hash model."""

    shards: tuple[Ref, ...]

    def bits(self, context: Context) -> int:
        return int(context.data(self.shards[0], "bits"))

    def read(self, context: Context, side: Side = "image") -> Array:
        """(items, bits) booleans."""
        bits = self.bits(context)
        octets = np.frombuffer(b"".join(context.data(shard, side) for shard in self.shards), np.uint8)
        return np.unpackbits(octets.reshape(-1, -(-bits // 8)), axis=1, count=bits).view(bool)


def encode(planner: Planner, encoder: Encoder, split: Split, title: str) -> Codes:
    """Schedule the encoding of every item."""
    items, large = len(split.labels(planner)), encoder.seconds > _LARGE_SECONDS
    size, shards = 1024 if large else 8192, []
    for start in range(0, items, size):
        step = Encode(encoder=encoder, split=split, start=start, stop=min(items, start + size))
        needs = Needs(seconds=(step.stop - start) * encoder.seconds, large=large)
        shards.append(planner.add(step, f"encode {title}, items {start + 1}-{step.stop}", needs))
    return Codes(shards=tuple(shards))


class Collection(Spec):
    """The queries and the database, with a target for each query that depends on no victim, attack or defense."""

    queries: Split
    database: Split
    classes: int
    rule: TargetRule
    seed: int

    def labels(self, fetcher: Fetcher) -> Array:
        """The database's, as (items, classes) booleans."""
        return self.database.label_sets(fetcher, self.classes)

    def targets(
        self, fetcher: Fetcher, rows: Sequence[int], count: int = 1, content: Array | None = None
    ) -> list[Array]:
        """For each query, up to `count` items whose labels are exactly its target.

        `content` holds what an attack reads of each item. They are drawn in its order, and not the database's.
        """
        sets, members = _groups(np.packbits(self.labels(fetcher), axis=1).tobytes(), self.classes)
        sizes = np.array([len(group) for group in members])
        chosen = []
        for row, own in zip(rows, self.queries.label_sets(fetcher, self.classes)[list(rows)], strict=True):
            allowed = sets.any(axis=1)
            if self.rule in ("disjoint", "different"):
                allowed &= (sets != own).any(axis=1)
                # Each is a preference, since a query may carry so many labels that no set avoids them.
                for wish in [~sets[:, own].any(axis=1)] * (self.rule == "disjoint") + [sizes >= _ENOUGH_ITEMS]:
                    allowed = allowed & wish if (allowed & wish).any() else allowed
            if not allowed.any():
                raise SettingError("data.database", f"has no labels to serve as a target for query {row}.")
            weights = allowed * (sizes if self.rule == "item" else 1)
            rng = seeds.stream(self.seed, row, "target")
            group = members[rng.choice(len(sets), p=weights / weights.sum())].tolist()
            if content is not None:
                group.sort(key=lambda item: np.asarray(content[item]).tobytes())
            chosen.append(rng.permutation(group)[:count])
        return chosen


@functools.lru_cache(maxsize=2)
def _groups(octets: bytes, classes: int) -> tuple[Array, list[Array]]:
    """The distinct label sets, and the items that have each."""
    distinct, group, sizes = np.unique(np.frombuffer(octets, f"V{-(-classes // 8)}"), False, True, True)
    sets = np.unpackbits(distinct.view(np.uint8).reshape(len(distinct), -1), axis=1, count=classes).view(bool)
    return sets, np.split(np.argsort(group, kind="stable"), sizes.cumsum()[:-1])
