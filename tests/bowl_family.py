"""A plug-in family with a known best setting, whose shards leave a trace of each run in a folder."""

import os
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from pydantic import model_validator

from quintain.core import metrics, seeds
from quintain.core.campaign import Campaign, Cell, Part, share_of
from quintain.core.errors import QuintainError
from quintain.core.spec import Spec
from quintain.core.steps import Ref, Step
from quintain.core.summary import Summary

SHARD = 16


class Data(Spec):
    limit: int = 64
    part: Part = "all"


class Guard(Spec):
    x: float = 0
    """The score peaks at 3 against the attack `strong`, and grows without end against `weak`."""
    low: float = 0
    high: float = 1
    """Neither end of the interval changes anything."""
    fails_above: float = 100

    @model_validator(mode="after")
    def _ordered(self):
        if self.low > self.high:
            raise ValueError("low is above high")
        return self


class Measure(Step, name="bowl.measure"):
    guard: Guard | None
    attack: str
    rows: tuple[int, ...]
    trace: str | None
    seconds: float

    def run(self, context):
        x = self.guard.x if self.guard else 0
        if self.guard and x > self.guard.fails_above:
            raise QuintainError("x is too large")
        time.sleep(self.seconds)
        if self.trace and self.guard:
            Path(self.trace, f"{x}_{self.attack}_{self.rows[0]}_{os.getpid()}-{time.time_ns()}").touch()
        level = 1 - (x - 3) ** 2 / 20 if self.attack == "strong" else 0.6 + x / 5
        noise = np.array([seeds.stream(row, repr(self.guard)).normal(0, 0.01) for row in self.rows])
        rows = {"sample": self.rows, "outcome": ["failure"] * len(self.rows), "score": level + noise}
        return {"samples": pa.table({**rows, "clean": np.full(len(self.rows), 1 - x / 10)})}


class Average(Step, name="bowl.average"):
    shards: tuple[Ref, ...]

    def run(self, context):
        table = pa.concat_tables(context.table(shard, "samples") for shard in self.shards)
        found = [metrics.mean(name, table[name].to_pylist()) for name in ("score", "clean")]
        return Summary(metrics=found).output(table.select(["sample", "score"]))


class Bowl(Campaign, family="bowl"):
    headline = "score"

    data: Data = Data()
    guard: Guard = Guard()
    trace: str | None = None
    seconds: float = 0

    def expand(self, planner):
        rows = share_of(range(1000), self.data.part)[: self.data.limit]
        for defense, guard in (("none", None), ("guard", self.guard)):
            for attack in ("weak", "strong"):
                parts = [tuple(rows[start : start + SHARD]) for start in range(0, len(rows), SHARD)]
                common = {"guard": guard, "attack": attack, "trace": self.trace, "seconds": self.seconds}
                shards = tuple(planner.add(Measure(rows=part, **common), "measure") for part in parts)
                yield Cell(
                    coordinates={"attack": attack, "defense": defense},
                    knowledge="adaptive" if attack == "strong" else "oblivious",
                    params={},
                    summary=planner.add(Average(shards=shards), "average"),
                    samples=shards,
                )
