"""Which node and host a step goes to. This is bookkeeping alone; it never calls Ray.

A step gets all it needs when it starts and waits for nothing afterwards, so placement cannot deadlock.
"""

from dataclasses import dataclass, field
from typing import Any

from quintain.core.campaign import Execution
from quintain.core.work import Assignment

TASKS_PER_GPU_HOST = 8
_REMEMBERED_MODELS = 8
_QUICK_SECONDS = 1.0
_LONGEST_BACKOFF_SECONDS = 8


@dataclass(eq=False)
class HostSlot:
    """The place of one host: a CPU slot or a share of a GPU. Its actor starts when it is first needed."""

    node: "Node"
    gpu_share: float
    actor: Any = None
    models: list[str] = field(default_factory=list)
    """The keys of the models it has most recently used."""
    running: bool = False
    tasks: int = 0
    last_used: float = 0.0


@dataclass(eq=False)
class Node:
    id: str
    resources: dict[str, float]
    busy: int = 0
    hosts: list[HostSlot] = field(default_factory=list)
    losses: int = 0
    """Steps lost on it in a row."""
    backoff_until: float = 0.0

    @property
    def slots(self) -> int:
        return int(self.resources.get("CPU", 0))

    def offers(self, wanted: dict[str, float]) -> bool:
        return all(self.resources.get(name, 0) >= amount for name, amount in wanted.items())


@dataclass(frozen=True)
class Allocation:
    """Where a step runs: in its host if `beside`, otherwise as a task on `node`."""

    node: Node
    slots: int
    host: HostSlot | None
    beside: bool


class Placement:
    def __init__(self, gpu_share: float) -> None:
        self.gpu_share = gpu_share
        self.nodes: dict[str, Node] = {}
        self.reserved: set[Node | HostSlot] = set()
        """Kept free for steps ahead in line that did not fit."""

    def new_round(self, now: float) -> None:
        """Forget the reservations, except of nodes from which it is backing off."""
        avoided = [node for node in self.nodes.values() if node.backoff_until > now]
        self.reserved = {*avoided, *(host for node in avoided for host in node.hosts)}

    def record(self, allocation: Allocation, lost: bool, now: float) -> None:
        """Back off from a node that keeps losing steps, or retries would run out before Ray calls it dead."""
        for node in {allocation.node, allocation.host.node if allocation.host else allocation.node}:
            node.losses = node.losses + 1 if lost else 0
            node.backoff_until = now + min(2 ** (node.losses - 1), _LONGEST_BACKOFF_SECONDS) if node.losses > 1 else 0.0

    def update(self, alive: dict[str, dict[str, float]]) -> None:
        self.nodes = {name: self.nodes.get(name) or self._node(name, resources) for name, resources in alive.items()}

    def _node(self, name: str, resources: dict[str, float]) -> Node:
        node = Node(name, resources)
        shares = int(resources.get("GPU", 0)) * int(1 / self.gpu_share + 1e-9)
        node.hosts = [HostSlot(node, 0) for _ in range(node.slots)] + [
            HostSlot(node, self.gpu_share) for _ in range(shares)
        ]
        return node

    def refusal(self, execution: Execution) -> str | None:
        wanted = {"CPU": 1, **execution.resources, **({"GPU": 1} if execution.device == "cuda" else {})}
        if any(node.offers(wanted) for node in self.nodes.values()):
            return None
        return f"No node of the cluster has {', '.join(f'{amount:g} {name}' for name, amount in wanted.items())}."

    def take(self, step: Assignment) -> Allocation | None:
        allocation = self._find(step)
        if allocation:
            allocation.node.busy += allocation.slots
            if host := allocation.host:
                host.running = allocation.beside
                host.tasks += not allocation.beside
                host.models = list(dict.fromkeys([*step.models, *host.models]))[:_REMEMBERED_MODELS]
        return allocation

    def release(self, allocation: Allocation) -> None:
        allocation.node.busy -= allocation.slots
        if host := allocation.host:
            host.running = False
            host.tasks -= not allocation.beside

    def _find(self, step: Assignment) -> Allocation | None:
        needs, execution = step.needs, step.execution
        nodes = [node for node in self.nodes.values() if node.slots and node.offers(execution.resources)]
        hosted = bool(step.models) or needs.resident
        gpu = hosted and execution.device != "cpu" and any("GPU" in node.resources for node in nodes)
        if hosted and execution.device == "cuda" and not gpu:
            return None
        beside = needs.resident or execution.placement == "beside"
        if execution.placement == "auto":
            beside = beside or needs.batched or not (gpu or needs.large)
        if gpu:
            return self._on_gpu(step, nodes, beside)

        def room(node: Node) -> int:
            return node.slots - node.busy - min(needs.threads, node.slots)

        unreserved = [node for node in nodes if node not in self.reserved]
        fitting = [node for node in unreserved if room(node) >= 0]
        if not fitting:
            if unreserved:
                self.reserved.add(max(unreserved, key=room))
            return None
        idle = [host for node in fitting for host in node.hosts if not (host.gpu_share or host.running or host.tasks)]
        if not hosted:
            # A quick step borrows a warm host; a new process would take longer to start than the step to run.
            idle = [host for host in idle if host.actor and beside and needs.seconds < _QUICK_SECONDS]
        host = max(
            idle, key=lambda host: (self._holds(host, step), host.actor is not None, room(host.node)), default=None
        )
        node = host.node if host else max(fitting, key=room)
        # A task and its CPU host take turns, so together they fill one slot.
        return Allocation(node, min(needs.threads, node.slots), host, beside and host is not None)

    def _on_gpu(self, step: Assignment, nodes: list[Node], beside: bool) -> Allocation | None:
        hosts = [
            host
            for node in nodes
            for host in node.hosts
            if host.gpu_share and not host.running and host not in self.reserved
        ]
        fitting = [host for host in hosts if host.tasks < (1 if beside else TASKS_PER_GPU_HOST)]
        if not fitting:
            if hosts:
                self.reserved.add(min(hosts, key=lambda host: host.tasks))
            return None
        # A model stays on one host until that has two tasks more than another, which then loads a replica.
        host = min(fitting, key=lambda host: host.tasks + (0 if self._holds(host, step) else 1.5))
        if beside:
            return Allocation(host.node, 0, host, True)
        free = [node for node in nodes if node.busy < node.slots and node not in self.reserved]
        if not free:
            return None
        return Allocation(host.node if host.node in free else max(free, key=lambda n: n.slots - n.busy), 1, host, False)

    @staticmethod
    def _holds(host: HostSlot, step: Assignment) -> bool:
        return all(model in host.models for model in step.models)
