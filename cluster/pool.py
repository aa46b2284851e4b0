"""The Ray pool: starts, watches and stops steps for the supervisor.

Ray retries nothing here, and tasks ask it for no CPU: `Placement` counts the slots.
"""

import itertools
import queue
import time
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from quintain.cluster.host import Host, MakeRunner, run_task, warm_task
from quintain.cluster.placement import TASKS_PER_GPU_HOST, Allocation, HostSlot, Node, Placement
from quintain.core.work import Assignment, Event, Failure, Json, StepResult

_GRACE_SECONDS = 2.0
_IDLE_HOST_SECONDS = 900.0

_Host: Any = ray.remote(Host)
_run_task: Any = ray.remote(num_cpus=0, max_retries=0)(run_task)
_warm_task: Any = ray.remote(num_cpus=0, max_retries=0)(warm_task)


@dataclass
class _RunningStep:
    ticket: int
    seat: Allocation
    actor: Any
    result: Any
    stopped: bool = False
    kill_at: float | None = None


class RayPool:
    def __init__(self, make_runner: MakeRunner, supervisor: Any, gpu_share: float) -> None:
        """`supervisor` is the actor whose `report` method passes progress on to this pool's."""
        self._make_runner, self._supervisor = make_runner, supervisor
        self._placement = Placement(gpu_share)
        self._flights: dict[str, _RunningStep] = {}
        self._news: queue.SimpleQueue[tuple[str, Future[Any] | float]] = queue.SimpleQueue()
        self._tickets = itertools.count()
        self._planner: Any = None
        self._surveyed = 0.0
        self._survey()

    def warm(self, fully: bool) -> list[Any]:
        """Start this node's hosts, and if `fully` the planner and task workers, so that they have torch imported."""
        calls = [self._planning_host().warm.remote(True)] if fully else []
        if node := self._placement.nodes.get(ray.get_runtime_context().get_node_id()):
            berths = ([berth for berth in node.berths if berth.gpu_share] or node.berths)[: 8 if fully else 2]
            calls += [self._host(berth).warm.remote(fully) for berth in berths]
            if fully:
                calls += [_warm_task.options(**_on(node)).remote(self._make_runner) for _ in berths]
        return calls

    def plan(self, request: Json, timeout: float, attempts: int) -> Json:
        """Check and plan a campaign in a process of its own, since that runs the user's code."""
        for _ in range(attempts):
            try:
                return dict(ray.get(self._planning_host().plan.remote(request), timeout=timeout))
            except ray.exceptions.RayError as error:
                ray.kill(self._planner)
                self._planner = None
                if isinstance(error, ray.exceptions.GetTimeoutError):
                    return {"error": f"Checking the campaign took more than {timeout:g} s. Does its code hang?"}
                cause = error
        return {"error": f"The process that checks campaigns died: {cause}"}

    def start(self, assignment: Assignment) -> bool:
        seat = self._placement.take(assignment)
        if seat is None:
            return False
        ticket, actor = next(self._tickets), self._host(seat.berth) if seat.berth else None
        if seat.beside:
            result = actor.run.remote(ticket, assignment, self._supervisor)  # type: ignore[union-attr]
        else:
            result = _run_task.options(**_on(seat.node)).remote(self._make_runner, assignment, actor, self._supervisor)
        self._flights[assignment.key] = _RunningStep(ticket, seat, actor, result)
        result.future().add_done_callback(lambda future: self._news.put((assignment.key, future)))
        return True

    def stop(self, key: str, force: bool = False) -> None:
        flight = self._flights[key]
        berth, flight.stopped = flight.seat.berth, True
        if flight.seat.beside:
            flight.actor.interrupt.remote(flight.ticket)
        else:
            ray.cancel(flight.result, force=force, recursive=False)
        if not force:
            flight.kill_at = time.monotonic() + _GRACE_SECONDS
            return
        flight.kill_at = None
        if berth and berth.actor is flight.actor:  # Whatever ignores an interrupt may be stuck in the host.
            self._retire(berth)

    def report(self, key: str, fraction: float) -> None:
        self._news.put((key, fraction))

    def wake(self) -> None:
        """End the current `poll`, with news of no step."""
        self.report("", 0)

    def poll(self, timeout: float) -> list[Event]:
        if time.monotonic() - self._surveyed > 1:
            self._survey()
        events: list[Event] = []
        try:
            while True:
                key, news = self._news.get(timeout=0 if events else timeout)
                events.append((key, self._land(key, news) if isinstance(news, Future) else news))
        except queue.Empty:
            self._placement.new_round(time.monotonic())
            return events

    def refusal(self, execution: Json) -> str | None:
        return self._placement.refusal(execution)

    def describe(self) -> Json:
        nodes = [
            {
                "node": node.id[:12],
                "slots": node.slots,
                "busy": node.busy,
                "gpus": int(node.resources.get("GPU", 0)),
                "hosts": sum(berth.actor is not None for berth in node.berths),
            }
            for node in list(self._placement.nodes.values())
        ]
        return {"nodes": nodes, "running": len(self._flights)}

    def close(self) -> None:
        for key in self._flights:
            self.stop(key, force=True)
        for node in self._placement.nodes.values():
            for berth in node.berths:
                self._retire(berth)
        if self._planner:
            ray.kill(self._planner)

    def _land(self, key: str, future: Future[Any]) -> StepResult | Failure:
        flight = self._flights.pop(key)
        self._placement.release(flight.seat)
        try:
            result: StepResult | Failure = future.result()
        except ray.exceptions.TaskCancelledError:
            result = Failure("stopped", "It was stopped.")
        except Exception as error:
            result = Failure("lost", f"Its process died or could not start. {type(error).__name__}: {error}")
        lost = isinstance(result, Failure) and result.kind == "lost" and not flight.stopped
        self._placement.record(flight.seat, lost, time.monotonic())
        if (berth := flight.seat.berth) and berth.actor is flight.actor:
            berth.last_used = time.monotonic()
            # A task's own death says nothing of its host; but a host that died, or whose GPU failed, is replaced.
            host_at_fault = flight.seat.beside or future.exception() is None
            if isinstance(result, Failure) and host_at_fault and (result.kind == "lost" or "CUDA" in result.message):
                self._retire(berth)
        return result

    def _survey(self) -> None:
        now = self._surveyed = time.monotonic()
        self._placement.update({node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]})
        for key, flight in self._flights.items():
            if flight.kill_at and flight.kill_at < now:
                self.stop(key, force=True)
        here = ray.get_runtime_context().get_node_id()
        for node in self._placement.nodes.values():
            for berth in node.berths:
                idle = not berth.running and not berth.tasks and now - berth.last_used > _IDLE_HOST_SECONDS
                if idle and (berth.gpu_share or node.id != here):  # Others may want the GPU or the node.
                    self._retire(berth)

    def _host(self, berth: HostSlot) -> Any:
        berth.last_used = time.monotonic()
        if berth.actor is None:
            options = {"num_cpus": 0, "num_gpus": berth.gpu_share, "max_concurrency": TASKS_PER_GPU_HOST + 4}
            berth.actor = _Host.options(**options, **_on(berth.node)).remote(self._make_runner, berth.gpu_share)
        return berth.actor

    def _planning_host(self) -> Any:
        if self._planner is None:
            here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
            self._planner = _Host.options(num_cpus=0, scheduling_strategy=here).remote(self._make_runner, 0)
        return self._planner

    @staticmethod
    def _retire(berth: HostSlot) -> None:
        if berth.actor is not None:
            ray.kill(berth.actor)
            berth.actor, berth.models = None, []


def _on(node: Node) -> Json:
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node.id, soft=False)}
