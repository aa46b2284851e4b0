"""What the engine's tests share: a family of scripted steps, a pool that runs nothing, and ways to wait."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from quintain.core.campaign import Execution
from quintain.core.plan import Plan, PlannedStep
from quintain.core.work import StepResult

QUINTAIN = str(Path(sys.executable).with_name("quintain"))
PROBE = Path(__file__).with_name("probe_family.py")


def probe(*steps, **keys):
    """A campaign of the `probe` family, with a cell for each of these steps."""
    return {"family": "probe", "plugins": [str(PROBE)], "steps": list(steps), **keys}


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return found


def quintain(*words, home, check=True, **environment):
    env = {**os.environ, "QUINTAIN_HOME": str(home), **environment}
    done = subprocess.run([QUINTAIN, *map(str, words)], env=env, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stderr
    return done


def write(path, campaign):
    path.write_text(json.dumps(campaign))
    return path


def plan(steps, priority=0, optional=(), **execution):
    """A plan as the planner makes it, from `{key: keys it reads}`. A step that none reads ends a cell."""
    read = {key for reads in steps.values() for key in reads}
    cell = {"knowledge": "oblivious", "params": {"threat": {"eps": 0.5}}, "sample_keys": []}
    return Plan(
        name="test",
        family="probe",
        headline="robust_accuracy",
        size_key="data.limit",
        priority=priority,
        document={"seed": 0},
        resolved=[{"execution": Execution(**execution).dump(), "plugins": []}],
        provenance={},
        steps=[
            PlannedStep(key=key, title=key, spec={}, reads=reads, optional=optional) for key, reads in steps.items()
        ],
        cells=[{**cell, "coordinates": {"attack": key}, "summary_key": key} for key in steps if key not in read],
    )


def step_result(value=0.5, uncacheable=False):
    summary = {
        "metrics": [{"metric": "success_rate", "value": value, "low": 0.25, "high": 0.75, "n": 8}],
        "curves": [{"name": "success_by_queries", "x_label": "queries", "x": [1, 10], "y": [0, value]}],
        "warnings": [],
    }
    return StepResult({"summary": f"artifact-{value}"}, 0.0, {}, summary, uncacheable)


class HandPool:
    """Steps end when the test says so."""

    def __init__(self, slots):
        self.slots, self.running, self.started, self.stopped, self.news = slots, [], [], [], []

    def start(self, assignment):
        if len(self.running) >= self.slots:
            return False
        self.running.append(assignment.key)
        self.started.append(assignment.key)
        return True

    def end(self, key, result=None):
        self.running.remove(key)
        self.news.append((key, result or step_result()))

    def stop(self, key, force=False):
        self.stopped.append(key)

    def poll(self, timeout):
        time.sleep(0 if self.news else timeout)
        news, self.news = self.news, []
        return news

    def refusal(self, execution):
        return None

    def describe(self):
        return {}


def bowl_search(trace=None, seconds=0, **keys):
    """A search of the `bowl` family, whose best x is 3."""
    plugins = [str(PROBE.with_name("bowl_family.py"))]
    return {
        "campaign": {"family": "bowl", "plugins": plugins, "trace": trace and str(trace), "seconds": seconds},
        "space": {"guard.x": {"uniform": [0, 6]}},
        "objective": {"metric": "score", "mode": "max", "where": {"defense": "guard"}},
        "trials": 8,
        **keys,
    }
