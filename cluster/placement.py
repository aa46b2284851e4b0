"""Which reserved CPUs and which host a step gets, and what to ask of Ray for the steps that get none.

This is bookkeeping alone. Ray decides whether and where a reservation is granted; the supervisor decides which step
uses it, so that priorities hold. A step has all it needs when it starts, so it cannot deadlock.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from quintain.core.campaign import Execution
from quintain.core.work import Assignment

Resources = dict[str, float]

TASKS_PER_GPU_HOST = 8
_REMEMBERED_MODELS = 8
_QUICK_SECONDS = 1.0
_LONGEST_BACKOFF_SECONDS = 8
_LEAST_GROWTH = 32
"""The autoscaler is asked for room for this many more steps, or for as many as are running."""
_ROUNDING = 1e-6


def offers(resources: Resources, wanted: Resources) -> bool:
    return all(resources.get(name, 0) >= amount for name, amount in wanted.items())


@dataclass(frozen=True)
class Request:
    """Some CPUs or a share of a GPU, on one node."""

    resource: str
    amount: float
    nodes: frozenset[str] = frozenset()
    """Those that will do, if not all."""
    extra: tuple[tuple[str, float], ...] = ()
    """More resources, by which the autoscaler picks the type of a new node. Such a request is never used."""


@dataclass(eq=False)
class HostSlot:
    """A host, whose actor starts when it is first needed. One on a GPU lasts as long as its reservation."""

    node: "Node"
    gpu_group: Any = None
    actor: Any = None
    models: list[str] = field(default_factory=list)
    """The keys of the models it has most recently used."""
    running: bool = False
    tasks: int = 0
    near_tasks: int = 0
    """Those of its tasks that are on its own node."""
    last_used: float = 0.0

    @property
    def idle(self) -> bool:
        return not (self.running or self.tasks)


@dataclass(eq=False)
class Node:
    id: str
    resources: Resources
    reserved: float = 0
    """The CPUs that Ray has granted on it."""
    busy: float = 0
    hosts: list[HostSlot] = field(default_factory=list)
    losses: int = 0
    """Steps lost on it in a row."""
    backoff_until: float = 0.0

    @property
    def cpus(self) -> int:
        return int(self.resources.get("CPU", 0))

    @property
    def free(self) -> float:
        return self.reserved - self.busy + _ROUNDING

    @property
    def gpu_hosts(self) -> list[HostSlot]:
        return [host for host in self.hosts if host.gpu_group]


@dataclass(frozen=True)
class Allocation:
    """Where a step runs: in its host if `beside`, otherwise as a task on `node`."""

    node: Node
    cpus: float
    host: HostSlot | None
    beside: bool


class Placement:
    def __init__(self, gpu_share: float) -> None:
        self.gpu_share = gpu_share
        self.nodes: dict[str, Node] = {}
        self.node_types: list[Resources] = []
        """The nodes that the autoscaler can add."""
        self.contended: set[str] = set()
        """The resources that other Ray jobs are waiting for."""
        self._running = 0
        self.new_round(0)

    def new_round(self, now: float) -> None:
        """Forget the steps that had to wait. They are offered again."""
        self._now = now
        self.kept: set[Node | HostSlot] = set()
        """Kept free for steps ahead in line that did not fit."""
        self.awaited: set[HostSlot] = set()
        """Hosts on GPUs that waiting steps may use once they have CPUs."""
        self.demand: Counter[Request] = Counter()
        self.warm_nodes: dict[Request, list[str]] = defaultdict(list)
        """Where a request had best be granted, since a host waits there."""

    def record(self, allocation: Allocation, lost: bool, now: float) -> None:
        """Back off from a node that keeps losing steps, or retries would run out before Ray calls it dead."""
        for node in {allocation.node, allocation.host.node if allocation.host else allocation.node}:
            node.losses = node.losses + 1 if lost else 0
            node.backoff_until = now + min(2 ** (node.losses - 1), _LONGEST_BACKOFF_SECONDS) if node.losses > 1 else 0.0

    def update(self, alive: dict[str, Resources]) -> None:
        self.nodes = {name: self.nodes.get(name) or Node(name, resources) for name, resources in alive.items()}

    def refusal(self, execution: Execution) -> str | None:
        wanted = {"CPU": 1, **execution.resources, **({"GPU": 1} if execution.device == "cuda" else {})}
        if self._possible(wanted):
            return None
        which = "of the cluster, or that its autoscaler can add," if self.node_types else "of the cluster"
        return f"No node {which} has {', '.join(f'{amount:g} {name}' for name, amount in wanted.items())}."

    def gpu_shares(self, resources: Resources) -> int:
        return int(resources.get("GPU", 0)) * int(1 / self.gpu_share + _ROUNDING)

    def take(self, step: Assignment) -> Allocation | None:
        """None if the step has to wait. What it and its backlog lack is then in `demand`."""
        if allocation := self._find(step):
            self._count(allocation, 1)
            if host := allocation.host:
                host.models = list(dict.fromkeys([*step.models, *host.models]))[:_REMEMBERED_MODELS]
                if host not in host.node.hosts:
                    host.node.hosts.append(host)
        return allocation

    def release(self, allocation: Allocation) -> None:
        self._count(allocation, -1)

    def _count(self, allocation: Allocation, sign: int) -> None:
        self._running += sign
        allocation.node.busy += sign * allocation.cpus
        if (host := allocation.host) and allocation.beside:
            host.running = sign > 0
        elif host:
            host.tasks += sign
            host.near_tasks += sign * (allocation.node is host.node)

    def _possible(self, wanted: Resources) -> list[Resources]:
        kinds = [*(node.resources for node in self.nodes.values()), *self.node_types]
        return [kind for kind in kinds if offers(kind, wanted)]

    def _find(self, step: Assignment) -> Allocation | None:
        needs, execution = step.needs, step.execution
        wanted = {"CPU": 1, **execution.resources}
        possible = self._possible(wanted)
        hosted = bool(step.models) or needs.resident
        gpu = hosted and execution.device != "cpu" and any(kind.get("GPU") for kind in possible)
        if not possible or (hosted and execution.device == "cuda" and not gpu):
            return None
        beside = needs.resident or execution.placement == "beside"
        if execution.placement == "auto":
            beside = beside or needs.batched or not (gpu or needs.large)
        nodes = [n for n in self.nodes.values() if offers(n.resources, wanted) and n.backoff_until <= self._now]
        if gpu:
            return self._on_gpu(step, nodes, beside)
        cpus = min(needs.threads, max(int(kind["CPU"]) for kind in possible))
        return self._on_cpu(step, nodes, cpus, hosted, beside)

    def _on_cpu(self, step: Assignment, nodes: list[Node], cpus: int, hosted: bool, beside: bool) -> Allocation | None:
        def warmth(host: HostSlot) -> tuple[bool, bool, float]:
            return _holds(host, step), host.actor is not None, host.node.free

        fitting = self._fitting(nodes, cpus)
        idle = [host for node in fitting or nodes for host in node.hosts if host.idle and not host.gpu_group]
        if not fitting:
            self._wait_for_cpus(nodes, cpus)
            warm = [host.node for host in sorted(idle, key=warmth, reverse=True)]
            self._ask(step, nodes, "CPU", cpus, step.backlog, warm)
            return None
        if not hosted:
            # A quick step borrows a warm host; a new process would take longer to start than the step to run.
            idle = [host for host in idle if host.actor and beside and step.needs.seconds < _QUICK_SECONDS]
        roomiest = max(fitting, key=lambda node: node.free)
        host = max(idle, key=warmth, default=HostSlot(roomiest) if hosted else None)
        # A task and its CPU host take turns, so they share the step's CPUs.
        return Allocation(host.node if host else roomiest, cpus, host, beside and host is not None)

    def _on_gpu(self, step: Assignment, nodes: list[Node], beside: bool) -> Allocation | None:
        usable = [host for node in nodes for host in node.gpu_hosts]
        if "GPU" in self.contended:
            usable = usable[: max(1, int(self._ceiling("GPU")))]
        hosts = [host for host in usable if not host.running and host not in self.kept]
        # A model stays on one host until that has two tasks more than another, which then loads a replica.
        fitting = sorted(
            (host for host in hosts if host.tasks < (1 if beside else TASKS_PER_GPU_HOST)),
            key=lambda host: (host.tasks + (0 if _holds(host, step) else 1.5), host.actor is None),
        )

        def cpus_for(host: HostSlot) -> float:
            """A node with more hosts than CPUs divides its CPUs among them."""
            return min(1, host.node.cpus / self.gpu_shares(host.node.resources)) if beside else 1

        for host in fitting:
            # A host computes while its tasks wait, so it works on the CPU of one that is on its own node.
            if found := self._fitting(nodes if host.near_tasks else [host.node], cpus_for(host)):
                node = host.node if host.node in found else max(found, key=lambda node: node.free)
                return Allocation(node, cpus_for(host), host, beside)

        if waited_for := fitting[0] if fitting else min(hosts, key=lambda host: host.tasks, default=None):
            self.kept.add(waited_for)
        for host in fitting[: step.backlog if beside else 1]:
            self._wait_for_cpus(nodes if host.near_tasks else [host.node], cpus_for(host), named=not host.near_tasks)
        if beside:
            useful, present = step.backlog, fitting
        else:
            places = sum(TASKS_PER_GPU_HOST - host.tasks for host in fitting)
            anywhere = min(step.backlog, places) - any(not host.near_tasks for host in fitting[:1])
            self._ask(step, nodes, "CPU", 1, anywhere, [host.node for host in fitting])
            useful, present = self._hosts_for(step.backlog + sum(host.tasks for host in hosts), nodes), hosts
        self.awaited.update(present[:useful])
        self._ask(step, nodes, "GPU", self.gpu_share, useful - len(present))
        return None

    def _hosts_for(self, tasks: int, nodes: list[Node]) -> int:
        """A GPU that the cluster has may be of use to any task, but a new one is worth it only for a full host."""
        at_once = min(tasks, sum(node.cpus for node in nodes))
        present = min(at_once, sum(self.gpu_shares(node.resources) for node in nodes))
        return max(present, math.ceil((tasks if self.node_types else at_once) / TASKS_PER_GPU_HOST))

    def _ceiling(self, resource: str) -> float:
        """The CPUs, or the hosts on GPUs, that steps may use: half of the cluster's while another job waits."""
        if resource not in self.contended:
            return math.inf
        return sum(n.cpus if resource == "CPU" else self.gpu_shares(n.resources) for n in self.nodes.values()) / 2

    def _may_use(self, cpus: float) -> bool:
        if "CPU" not in self.contended or not self._running:
            return True
        return sum(node.busy for node in self.nodes.values()) + cpus <= self._ceiling("CPU") + _ROUNDING

    def _fitting(self, nodes: list[Node], cpus: float) -> list[Node]:
        return [node for node in nodes if node.free >= cpus and node not in self.kept] if self._may_use(cpus) else []

    def _wait_for_cpus(self, nodes: list[Node], cpus: float, named: bool = False) -> None:
        """Keep later steps from using up the CPUs that come free on one node, and ask for the rest of them there.

        A node is kept only where the wait is for this pool's own steps, which will end. Another job may never.
        """
        nodes = [node for node in nodes if node not in self.kept] if self._may_use(cpus) else []
        if enough := [node for node in nodes if node.reserved >= cpus]:
            self.kept.add(max(enough, key=lambda node: node.free))
        partial = [node for node in nodes if (named or node.free >= 1) and node.cpus - node.busy + _ROUNDING >= cpus]
        if node := max(partial, key=lambda node: node.free, default=None):
            self.demand |= Counter([Request("CPU", math.ceil(cpus - node.free), frozenset([node.id]))])

    def _ask(
        self, step: Assignment, nodes: list[Node], resource: str, amount: float, count: int, warm: Iterable[Node] = ()
    ) -> None:
        """Add to the demand, as far as the nodes that there are, or that can be added, could meet it."""

        def places(resources: Resources, reserved: float = 0) -> int:
            if resource == "GPU":
                return self.gpu_shares(resources) - int(reserved)
            return int((resources["CPU"] - reserved) // amount)

        def reserved(node: Node) -> float:
            return len(node.gpu_hosts) if resource == "GPU" else node.reserved

        room = sum(places(node.resources, reserved(node)) for node in nodes)
        wanted = step.execution.resources
        added = [places(kind) for kind in self.node_types if offers(kind, {"CPU": 1, **wanted})]
        growth = max(_LEAST_GROWTH, self._running) if any(added) else 0
        if resource in self.contended:
            held = sum(map(reserved, self.nodes.values()))
            spare = int((self._ceiling(resource) - held) // (amount if resource == "CPU" else 1))
            room, growth = min(room + growth, max(spare, not (held and self._running))), 0
        # `execution.resources` picks nodes and is not used up, so it cannot be part of a reservation that stays.
        request = Request(resource, amount, frozenset(node.id for node in nodes if wanted))
        total = self.demand[request] + max(0, count)
        self.demand[request] = min(total, room + growth) if not wanted else min(total, room) * bool(nodes)
        self.warm_nodes[request] += [node.id for node in warm]
        if wanted and growth and total > room:
            new_nodes = math.ceil(min(total - room, growth) / max(added))
            self.demand[Request(resource, amount, extra=tuple(sorted(wanted.items())))] = new_nodes


def _holds(host: HostSlot, step: Assignment) -> bool:
    return all(model in host.models for model in step.models)
