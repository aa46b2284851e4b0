"""A plug-in family of steps that only wait, so that the engine is all there is to measure."""

import time
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from quintain.core import metrics, seeds
from quintain.core.campaign import Campaign, Cell, Planner
from quintain.core.steps import Array, Context, Model, Output, Ref, Step
from quintain.core.summary import Summary


class Doubling:
    nbytes = 1

    def __init__(self) -> None:
        self.notes: list[str] = []

    def batch_size(self, inputs: Array) -> int:
        return 1

    def __call__(self, inputs: Array, seeds: Array | None = None) -> Array:
        return 2 * inputs


class Double(Model, name="trivial.double"):
    def load(self, context: Context) -> Doubling:
        return Doubling()


def value(number: int) -> float:
    """What step `number` feeds its model."""
    return float(seeds.stream(number).random())


class Wait(Step, name="trivial.wait"):
    number: int
    seconds: float
    model: Double = Double()

    def run(self, context: Context) -> Output:
        end = time.monotonic() + self.seconds
        while True:
            answer = context.forward(self.model)(np.array([value(self.number)]))
            context.progress(0.5)
            if time.monotonic() >= end:
                return {"samples": pa.table({"sample": [self.number], "outcome": ["success"], "distance": answer})}
            time.sleep(0.05)


class Average(Step, name="trivial.average"):
    waits: tuple[Ref, ...]

    def run(self, context: Context) -> Output:
        values = [context.table(wait, "samples")["distance"][0].as_py() for wait in self.waits]
        return Summary(metrics=(metrics.mean("distance", values),)).output()


class Trivial(Campaign, family="trivial"):
    first: int = 0
    count: int
    per_cell: int = 100
    seconds: float = 0

    def expand(self, planner: Planner) -> Iterator[Cell]:
        end = self.first + self.count
        for start in range(self.first, end, self.per_cell):
            numbers = range(start, min(start + self.per_cell, end))
            waits = tuple(planner.add(Wait(number=n, seconds=self.seconds), f"wait {n}") for n in numbers)
            summary = planner.add(Average(waits=waits), f"average from {start}")
            yield Cell(coordinates={"start": start}, knowledge="oblivious", params={}, summary=summary, samples=waits)
