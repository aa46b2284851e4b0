"""A plug-in family whose steps do as they are told, and leave a trace of each attempt in a folder."""

import os
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

from quintain.core import metrics, seeds
from quintain.core.campaign import Campaign, Cell
from quintain.core.spec import Spec
from quintain.core.steps import Model, Needs, Ref, Step
from quintain.core.summary import Summary


class Multiplier:
    def __init__(self, factor, nbytes):
        self.factor, self.nbytes, self.notes = factor, nbytes, []

    def batch_size(self, inputs):
        return 64

    def __call__(self, inputs, seeds=None):
        return inputs * self.factor


class Multiply(Model, name="probe.multiply"):
    factor: int
    nbytes: int
    trace: str | None

    def load(self, context):
        if self.trace:
            Path(self.trace, f"load-{self.factor}-{time.time_ns()}").write_text(str(os.getpid()))
        return Multiplier(self.factor, self.nbytes)


class Script(Spec):
    number: int
    model: int | None = None
    nbytes: int = 1
    resident: bool = False
    seconds: float = 0
    trace: str | None = None
    gate: str | None = None
    """The step keeps querying its model until this file exists."""
    fault: str | None = None
    prints: int = 0
    """Bytes, to stdout and again to stderr."""


class Act(Step, name="probe.act"):
    script: Script
    model: Multiply | None

    def run(self, context):
        script = self.script
        if script.trace:
            draft = Path(script.trace, f".{os.getpid()}")
            draft.write_text(f"{os.getpid()} {os.getppid()}")
            draft.rename(draft.with_name(f"step-{script.number}-{time.time_ns()}"))
        if script.fault == "raise":
            raise ZeroDivisionError("as scripted, with postgresql://user:hunter2@db/name in it")
        if script.fault == "exit":
            os._exit(1)
        if script.fault == "hang":
            time.sleep(3600)
        for descriptor in (1, 2) * (script.prints // 2**20):
            os.write(descriptor, b"." * 2**20 + b"\n")
        forward = context.forward(self.model) if self.model else lambda values: values
        end = time.monotonic() + script.seconds
        while time.monotonic() < end or (script.gate and not Path(script.gate).exists()):
            forward(np.ones(1))
            context.progress(0.5)
            time.sleep(0.05)
        values = forward(seeds.stream(script.number).random(4))
        rows = {"sample": range(4), "outcome": ["success"] * 4, "queries": [1] * 4, "distance": values}
        return {"samples": pa.table(rows)}


class Total(Step, name="probe.total"):
    act: Ref

    def run(self, context):
        distances = context.table(self.act, "samples")["distance"].to_pylist()
        return Summary(metrics=(metrics.mean("distance", distances),)).output()


class Probe(Campaign, family="probe"):
    steps: tuple[Script, ...]

    def expand(self, planner):
        for script in self.steps:
            model = script.model and Multiply(factor=script.model, nbytes=script.nbytes, trace=script.trace)
            act = planner.add(Act(script=script, model=model), f"act {script.number}", Needs(resident=script.resident))
            total = planner.add(Total(act=act), f"total {script.number}")
            yield Cell(
                coordinates={"step": script.number}, knowledge="oblivious", params={}, summary=total, samples=(act,)
            )
