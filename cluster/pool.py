"""The Ray pool: starts, watches and stops steps for the supervisor.

Ray retries nothing here. A step runs on CPUs that `Reservations` holds for it, so its task or host asks for none.
"""

import contextlib
import itertools
import math
import queue
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy
from ruamel.yaml.error import YAMLError

from quintain.cluster import ray_resources
from quintain.cluster.host import Host, MakeRunner, run_task, warm_task
from quintain.cluster.placement import TASKS_PER_GPU_HOST, Allocation, HostSlot, Node, Placement, Request
from quintain.cluster.planners import Planners
from quintain.cluster.reservations import Reservations
from quintain.core.campaign import Execution
from quintain.core.errors import device_failed
from quintain.core.plan import PlanReply, PlanRequest
from quintain.core.work import Assignment, Event, Failure, Json, StepResult

_GRACE_SECONDS = 2.0
_NODE_TYPES_SECONDS = 30.0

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
        self._here = ray.get_runtime_context().get_node_id()
        self._granted: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._groups = ray_resources.RayGroups(self._on_granted)
        self._reservations = Reservations(self._placement, self._groups, self._kill_host, self._here)
        self._planners = Planners(make_runner)
        self._lock = threading.Lock()
        """`warm` is called from another thread than the supervisor's."""
        self._closed = threading.Event()
        self._refreshed = 0.0
        self._read_node_types()
        self._refresh_nodes()
        threading.Thread(target=self._follow_node_types, daemon=True).start()

    def warm(self, fully: bool) -> list[Any]:
        """Start this node's hosts, and if `fully` the planner and task workers, so that they have torch imported."""
        calls = self._planners.warm() if fully else []
        with self._lock:
            node, most = self._placement.nodes[self._here], 8 if fully else 2
            if not node.cpus:
                return calls
            if shares := self._placement.gpu_shares(node.resources):
                request = Request("GPU", self._placement.gpu_share, frozenset([node.id]))
                for _ in range(min(most, shares) - len(node.gpu_hosts)):
                    if not (group := self._reservations.request(request, time.monotonic())).wait(2):
                        break
                    self._grant(group)
            else:
                node.hosts += [HostSlot(node) for _ in range(min(most, node.cpus) - len(node.hosts))]
            hosts = (node.gpu_hosts or node.hosts)[:most]
            calls += [self._actor(host).warm.remote(fully) for host in hosts]
        if fully:
            calls += [_warm_task.options(**_on(node)).remote(self._make_runner) for _ in hosts]
        return calls

    def plan(self, request: PlanRequest, timeout: float, attempts: int) -> PlanReply:
        """Check and plan a campaign. Several threads may do so at once."""
        return self._planners.plan(request.replace(gpu=not self.refusal(Execution(device="cuda"))), timeout, attempts)

    def start(self, assignment: Assignment) -> bool:
        with self._lock:
            allocation = self._placement.take(assignment)
            if allocation is None:
                return False
            actor = self._actor(allocation.host) if allocation.host else None
        run_id = next(self._run_ids)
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
        with self._lock:
            self._reservations.follow_demand(time.monotonic())
        news: list[tuple[str, Future[Any] | float]] = []
        with contextlib.suppress(queue.Empty):
            while True:
                news.append(self._events.get(timeout=0 if news else timeout))
        with self._lock:
            events = [(key, self._on_finished(key, each) if isinstance(each, Future) else each) for key, each in news]
            if time.monotonic() - self._refreshed > 1:
                self._refresh_nodes()
            while not self._granted.empty():
                self._grant(self._granted.get())
            self._reservations.give_back_unused(time.monotonic())
            self._placement.new_round(time.monotonic())
        return events

    def refusal(self, execution: Execution) -> str | None:
        return self._placement.refusal(execution)

    def describe(self) -> Json:
        with self._lock:
            nodes = [
                {
                    "node": node.id[:12],
                    "slots": node.cpus,
                    "reserved": round(node.reserved),
                    "busy": math.ceil(node.reserved - node.free),
                    "gpus": int(node.resources.get("GPU", 0)),
                    "hosts": sum(host.actor is not None for host in node.hosts),
                }
                for node in self._placement.nodes.values()
            ]
            return {"nodes": nodes, "running": len(self._running), "waiting_for": self._reservations.pending()}

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            for key in self._running:
                self.stop(key, force=True)
            self._reservations.close()
        self._planners.close()

    def _on_granted(self, group: Any) -> None:
        self._granted.put(group)
        self.wake()

    def _grant(self, group: Any) -> None:
        if self._reservations.is_pending(group):
            node = self._groups.node_of(group)
            if node not in self._placement.nodes:
                self._refresh_nodes()
            self._reservations.grant(group, self._placement.nodes.get(node or ""), time.monotonic())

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
        alive = ray_resources.live_nodes()
        self._placement.update(alive)
        self._placement.contended = self._groups.contended(alive.values()) if self._reservations else set()
        self._planners.end_spare()
        for key, step in self._running.items():
            if step.kill_at and step.kill_at < now:
                self.stop(key, force=True)

    def _follow_node_types(self) -> None:
        while not self._closed.wait(_NODE_TYPES_SECONDS):
            self._read_node_types()

    def _read_node_types(self) -> None:
        # Kubernetes lets a pod read its cluster only if that has an autoscaler, and a file may be half written.
        with contextlib.suppress(OSError, YAMLError):
            self._placement.node_types = ray_resources.node_types()

    def _actor(self, host: HostSlot) -> Any:
        host.last_used = time.monotonic()
        if host.actor is None:
            share = self._placement.gpu_share if host.gpu_group else 0
            where = _on(host.node)
            if host.gpu_group:
                where = {"scheduling_strategy": PlacementGroupSchedulingStrategy(host.gpu_group, 0)}
            options = {"num_cpus": 0, "num_gpus": share, "max_concurrency": TASKS_PER_GPU_HOST + 4}
            host.actor = _Host.options(**options, **where).remote(self._make_runner, share)
        return host.actor

    @staticmethod
    def _kill_host(host: HostSlot) -> None:
        if host.actor is not None:
            ray.kill(host.actor)
            host.actor, host.models = None, []


def _on(node: Node) -> Json:
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node.id, soft=False)}
