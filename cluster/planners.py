"""The processes that check and plan campaigns. That runs users' code, so a slow one must not hold up the rest."""

import math
import threading
import time
from typing import Any, cast

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from quintain.cluster.host import Host, MakeRunner
from quintain.core.plan import PlanReply, PlanRequest

MOST_PLANNERS = 8
_SLOW_SECONDS = 1.0
"""Another planner starts only when each has spent this long on one request, since starting one takes longer."""
_SPARE_SECONDS = 60.0

_Host: Any = ray.remote(Host)


class Planners:
    """They are on the head node and hold no CPU, so that a full cluster still takes submissions."""

    def __init__(self, make_runner: MakeRunner) -> None:
        self._make_runner = make_runner
        self._changed = threading.Condition()
        self._idle: dict[Any, float] = {}
        self._busy: dict[Any, float] = {}
        """Each with the time since when. One that is starting is busy, and never counts as slow."""
        self._closed = False

    def warm(self) -> list[Any]:
        """Have the first planner import all that it may need."""
        with self._changed:
            planners = [*self._idle, *self._busy] or [self._start()]
        return [planners[0].warm.remote(True)]

    def plan(self, request: PlanRequest, timeout: float, attempts: int) -> PlanReply:
        for _ in range(attempts):
            planner = self._take()
            try:
                reply = cast(PlanReply, ray.get(planner.plan.remote(request), timeout=timeout))
            except ray.exceptions.RayError as error:
                self._put_back(planner, alive=False)
                if isinstance(error, ray.exceptions.GetTimeoutError):
                    return PlanReply(error=f"Checking the campaign took more than {timeout:g} s. Does its code hang?")
                cause = error
            else:
                self._put_back(planner)
                return reply
        return PlanReply(error=f"The process that checks campaigns died: {cause}")

    def end_spare(self) -> None:
        with self._changed:
            for planner, since in list(self._idle.items())[:-1]:
                if time.monotonic() - since > _SPARE_SECONDS:
                    del self._idle[planner]
                    ray.kill(planner)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for planner in [*self._idle, *self._busy]:
                ray.kill(planner)

    def _take(self) -> Any:
        with self._changed:
            while not self._closed:
                if self._idle:
                    planner, _ = self._idle.popitem()
                    self._busy[planner] = time.monotonic()
                    return planner
                slow = all(time.monotonic() - since > _SLOW_SECONDS for since in self._busy.values())
                if slow and len(self._busy) < MOST_PLANNERS:
                    self._start()
                else:
                    self._changed.wait(_SLOW_SECONDS / 10)
        raise ConnectionAbortedError("The supervisor has stopped.")

    def _start(self) -> Any:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        planner = _Host.options(num_cpus=0, scheduling_strategy=here).remote(self._make_runner, 0)
        self._busy[planner] = math.inf
        threading.Thread(target=self._await_start, args=(planner,), daemon=True).start()
        return planner

    def _await_start(self, planner: Any) -> None:
        ray.wait([planner.warm.remote(False)])
        self._put_back(planner)

    def _put_back(self, planner: Any, alive: bool = True) -> None:
        with self._changed:
            del self._busy[planner]
            if alive:
                self._idle[planner] = time.monotonic()
            else:
                ray.kill(planner)
            self._changed.notify_all()
