"""The Ray pool: starts, watches and stops steps for the supervisor.

Ray retries nothing here, and tasks ask it for no CPU: `Placement` counts the slots.
"""

import itertools
import queue
import time
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, cast

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from quintain.cluster.host import Host, MakeRunner, run_task, warm_task
from quintain.cluster.placement import TASKS_PER_GPU_HOST, Allocation, HostSlot, Node, Placement
from quintain.core.campaign import Execution
from quintain.core.errors import device_failed
from quintain.core.plan import PlanReply, PlanRequest
from quintain.core.work import Assignment, Event, Failure, Json, StepResult

_GRACE_SECONDS = 2.0
_IDLE_HOST_SECONDS = 900.0

_Host: Any = ray.remote(Host)
_run_task: Any = ray.remote(num_cpus=0, max_retries=0)(run_task)
_warm_task: Any = ray.remote(num_cpus=0, max_retries=0)(warm_task)


@dataclass
class _RunningStep:
    run_id: int
    allocation: Allocation
    actor: Any
    result: Any
    stopped: bool = False
    kill_at: float | None = None


class RayPool:
    def __init__(self, make_runner: MakeRunner, supervisor: Any, gpu_share: float) -> None:
        """`supervisor` is the actor whose `report` method passes progress on to this pool's."""
        self._make_runner, self._supervisor = make_runner, supervisor
        self._placement = Placement(gpu_share)
        self._running: dict[str, _RunningStep] = {}
        self._events: queue.SimpleQueue[tuple[str, Future[Any] | float]] = queue.SimpleQueue()
        self._run_ids = itertools.count()
        self._planner: Any = None
        self._refreshed = 0.0
        self._refresh_nodes()

    def warm(self, fully: bool) -> list[Any]:
        """Start this node's hosts, and if `fully` the planner and task workers, so that they have torch imported."""
        calls = [self._planning_host().warm.remote(True)] if fully else []
        if node := self._placement.nodes.get(ray.get_runtime_context().get_node_id()):
            hosts = ([host for host in node.hosts if host.gpu_share] or node.hosts)[: 8 if fully else 2]
            calls += [self._actor(host).warm.remote(fully) for host in hosts]
            if fully:
                calls += [_warm_task.options(**_on(node)).remote(self._make_runner) for _ in hosts]
        return calls

    def plan(self, request: PlanRequest, timeout: float, attempts: int) -> PlanReply:
        """Check and plan a campaign in a process of its own, since that runs the user's code."""
        request = request.replace(gpu=not self.refusal(Execution(device="cuda")))
        for _ in range(attempts):
            try:
                return cast(PlanReply, ray.get(self._planning_host().plan.remote(request), timeout=timeout))
            except ray.exceptions.RayError as error:
                ray.kill(self._planner)
                self._planner = None
                if isinstance(error, ray.exceptions.GetTimeoutError):
                    return PlanReply(error=f"Checking the campaign took more than {timeout:g} s. Does its code hang?")
                cause = error
        return PlanReply(error=f"The process that checks campaigns died: {cause}")

    def start(self, assignment: Assignment) -> bool:
        allocation = self._placement.take(assignment)
        if allocation is None:
            return False
        run_id, actor = next(self._run_ids), self._actor(allocation.host) if allocation.host else None
        if allocation.beside:
            result = actor.run.remote(run_id, assignment, self._supervisor)  # type: ignore[union-attr]
        else:
            result = _run_task.options(**_on(allocation.node)).remote(
                self._make_runner, assignment, actor, self._supervisor
            )
        self._running[assignment.key] = _RunningStep(run_id, allocation, actor, result)
        result.future().add_done_callback(lambda future: self._events.put((assignment.key, future)))
        return True

    def stop(self, key: str, force: bool = False) -> None:
        step = self._running[key]
        host, step.stopped = step.allocation.host, True
        if step.allocation.beside:
            step.actor.interrupt.remote(step.run_id)
        else:
            ray.cancel(step.result, force=force, recursive=False)
        if not force:
            step.kill_at = time.monotonic() + _GRACE_SECONDS
            return
        step.kill_at = None
        if host and host.actor is step.actor:  # Whatever ignores an interrupt may be stuck in the host.
            self._kill_host(host)

    def report(self, key: str, fraction: float) -> None:
        self._events.put((key, fraction))

    def wake(self) -> None:
        """End the current `poll`, with an event of no step."""
        self.report("", 0)

    def poll(self, timeout: float) -> list[Event]:
        if time.monotonic() - self._refreshed > 1:
            self._refresh_nodes()
        events: list[Event] = []
        try:
            while True:
                key, event = self._events.get(timeout=0 if events else timeout)
                events.append((key, self._on_finished(key, event) if isinstance(event, Future) else event))
        except queue.Empty:
            self._placement.new_round(time.monotonic())
            return events

    def refusal(self, execution: Execution) -> str | None:
        return self._placement.refusal(execution)

    def describe(self) -> Json:
        nodes = [
            {
                "node": node.id[:12],
                "slots": node.slots,
                "busy": node.busy,
                "gpus": int(node.resources.get("GPU", 0)),
                "hosts": sum(host.actor is not None for host in node.hosts),
            }
            for node in list(self._placement.nodes.values())
        ]
        return {"nodes": nodes, "running": len(self._running)}

    def close(self) -> None:
        for key in self._running:
            self.stop(key, force=True)
        for node in self._placement.nodes.values():
            for host in node.hosts:
                self._kill_host(host)
        if self._planner:
            ray.kill(self._planner)

    def _on_finished(self, key: str, future: Future[Any]) -> StepResult | Failure:
        step = self._running.pop(key)
        self._placement.release(step.allocation)
        try:
            result: StepResult | Failure = future.result()
        except ray.exceptions.TaskCancelledError:
            result = Failure("stopped", "It was stopped.")
        except Exception as error:
            result = Failure("lost", f"Its process died or could not start. {type(error).__name__}: {error}")
        lost = isinstance(result, Failure) and result.kind == "lost" and not step.stopped
        self._placement.record(step.allocation, lost, time.monotonic())
        if (host := step.allocation.host) and host.actor is step.actor:
            host.last_used = time.monotonic()
            # A task's own death says nothing of its host; but a host that died, or whose GPU failed, is replaced.
            host_at_fault = step.allocation.beside or future.exception() is None
            if (
                isinstance(result, Failure)
                and host_at_fault
                and (result.kind == "lost" or device_failed(result.message))
            ):
                self._kill_host(host)
        return result

    def _refresh_nodes(self) -> None:
        now = self._refreshed = time.monotonic()
        self._placement.update({node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]})
        for key, step in self._running.items():
            if step.kill_at and step.kill_at < now:
                self.stop(key, force=True)
        here = ray.get_runtime_context().get_node_id()
        for node in self._placement.nodes.values():
            for host in node.hosts:
                idle = not host.running and not host.tasks and now - host.last_used > _IDLE_HOST_SECONDS
                if idle and (host.gpu_share or node.id != here):  # Others may want the GPU or the node.
                    self._kill_host(host)

    def _actor(self, host: HostSlot) -> Any:
        host.last_used = time.monotonic()
        if host.actor is None:
            options = {"num_cpus": 0, "num_gpus": host.gpu_share, "max_concurrency": TASKS_PER_GPU_HOST + 4}
            host.actor = _Host.options(**options, **_on(host.node)).remote(self._make_runner, host.gpu_share)
        return host.actor

    def _planning_host(self) -> Any:
        if self._planner is None:
            here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
            self._planner = _Host.options(num_cpus=0, scheduling_strategy=here).remote(self._make_runner, 0)
        return self._planner

    @staticmethod
    def _kill_host(host: HostSlot) -> None:
        if host.actor is not None:
            ray.kill(host.actor)
            host.actor, host.models = None, []


def _on(node: Node) -> Json:
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node.id, soft=False)}
