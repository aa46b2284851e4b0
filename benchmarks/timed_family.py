"""A plug-in family of steps that wait, and record where and when they did."""

import time
from collections.abc import Iterator

import pyarrow as pa
import ray

from quintain.core import metrics
from quintain.core.campaign import Campaign, Cell, Planner
from quintain.core.steps import Context, Needs, Output, Ref, Step
from quintain.core.summary import Summary


class Occupy(Step, name="timed.occupy"):
    number: int
    seconds: float
    threads: int

    def run(self, context: Context) -> Output:
        began, place = time.time(), ray.get_runtime_context()
        while time.time() < began + self.seconds:
            context.progress((time.time() - began) / self.seconds)
            time.sleep(0.2)
        row = {"sample": self.number, "outcome": "success", "node": place.get_node_id(), "cpus": self.threads}
        gpus = len(place.get_accelerator_ids()["GPU"])
        return {"samples": pa.Table.from_pylist([{**row, "gpus": gpus, "began": began, "ended": time.time()}])}


class Count(Step, name="timed.count"):
    steps: tuple[Ref, ...]

    def run(self, context: Context) -> Output:
        return Summary(metrics=(metrics.mean("steps", [len(self.steps)]),)).output()


class Timed(Campaign, family="timed"):
    threads: tuple[int, ...]
    """Those of each step."""
    seconds: float

    def expand(self, planner: Planner) -> Iterator[Cell]:
        steps = tuple(
            planner.add(
                Occupy(number=number, seconds=self.seconds, threads=threads),
                f"occupy {number}",
                Needs(seconds=self.seconds, resident=True, threads=threads),
            )
            for number, threads in enumerate(self.threads)
        )
        summary = planner.add(Count(steps=steps), "count")
        yield Cell(coordinates={"name": self.name}, knowledge="oblivious", params={}, summary=summary, samples=steps)
