"""Which node and host a step goes to. This is bookkeeping alone; it never calls Ray.

A step gets all it needs when it starts and waits for nothing afterwards, so placement cannot deadlock.
"""

from dataclasses import dataclass, field
from typing import Any

from quintain.core.work import Assignment, Json

TASKS_PER_GPU_HOST = 8
_REMEMBERED_MODELS = 8
_QUICK_SECONDS = 1.0
_LONGEST_SHUN_SECONDS = 8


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
    berths: list[HostSlot] = field(default_factory=list)
    losses: int = 0
    """Steps lost on it in a row."""
    shunned_until: float = 0.0

    @property
    def slots(self) -> int:
        return int(self.resources.get("CPU", 0))

    def offers(self, wanted: dict[str, float]) -> bool:
        return all(self.resources.get(name, 0) >= amount for name, amount in wanted.items())


@dataclass(frozen=True)
class Allocation:
    """Where a step runs: in its berth's host if `beside`, otherwise as a task on `node`."""

    node: Node
    slots: int
    berth: HostSlot | None
    beside: bool


class Placement:
    def __init__(self, gpu_share: float) -> None:
        self.gpu_share = gpu_share
        self.nodes: dict[str, Node] = {}
        self.reserved: set[Node | HostSlot] = set()
        """Kept free for steps ahead in line that did not fit."""

    def new_round(self, now: float) -> None:
        """Forget the reservations, except of nodes that are being shunned."""
        shunned = [node for node in self.nodes.values() if node.shunned_until > now]
        self.reserved = {*shunned, *(berth for node in shunned for berth in node.berths)}

    def record(self, seat: Allocation, lost: bool, now: float) -> None:
        """Shun a node that keeps losing steps. Ray takes seconds to call one dead; retries must not run out first."""
        for node in {seat.node, seat.berth.node if seat.berth else seat.node}:
            node.losses = node.losses + 1 if lost else 0
            node.shunned_until = now + min(2 ** (node.losses - 1), _LONGEST_SHUN_SECONDS) if node.losses > 1 else 0.0

    def update(self, alive: dict[str, dict[str, float]]) -> None:
        self.nodes = {name: self.nodes.get(name) or self._node(name, resources) for name, resources in alive.items()}

    def _node(self, name: str, resources: dict[str, float]) -> Node:
        node = Node(name, resources)
        shares = int(resources.get("GPU", 0)) * int(1 / self.gpu_share + 1e-9)
        node.berths = [HostSlot(node, 0) for _ in range(node.slots)] + [
            HostSlot(node, self.gpu_share) for _ in range(shares)
        ]
        return node

    def refusal(self, execution: Json) -> str | None:
        wanted = {"CPU": 1, **execution["resources"], **({"GPU": 1} if execution["device"] == "cuda" else {})}
        if any(node.offers(wanted) for node in self.nodes.values()):
            return None
        return f"No node of the cluster has {', '.join(f'{amount:g} {name}' for name, amount in wanted.items())}."

    def take(self, step: Assignment) -> Allocation | None:
        seat = self._find(step)
        if seat:
            seat.node.busy += seat.slots
            if berth := seat.berth:
                berth.running = seat.beside
                berth.tasks += not seat.beside
                berth.models = list(dict.fromkeys(step.models + berth.models))[:_REMEMBERED_MODELS]
        return seat

    def release(self, seat: Allocation) -> None:
        seat.node.busy -= seat.slots
        if berth := seat.berth:
            berth.running = False
            berth.tasks -= not seat.beside

    def _find(self, step: Assignment) -> Allocation | None:
        needs, execution = step.needs, step.execution
        nodes = [node for node in self.nodes.values() if node.slots and node.offers(execution["resources"])]
        hosted = bool(step.models) or needs["resident"]
        gpu = hosted and execution["device"] != "cpu" and any("GPU" in node.resources for node in nodes)
        if hosted and execution["device"] == "cuda" and not gpu:
            return None
        beside = needs["resident"] or execution["placement"] == "beside"
        if execution["placement"] == "auto" and not gpu:
            beside = beside or not needs["large"]
        if gpu:
            return self._on_gpu(step, nodes, beside)

        def room(node: Node) -> int:
            return node.slots - node.busy - min(needs["threads"], node.slots)

        unreserved = [node for node in nodes if node not in self.reserved]
        fitting = [node for node in unreserved if room(node) >= 0]
        if not fitting:
            if unreserved:
                self.reserved.add(max(unreserved, key=room))
            return None
        idle = [b for node in fitting for b in node.berths if not (b.gpu_share or b.running or b.tasks)]
        if not hosted:
            # A quick step borrows a warm host; a new process would take longer to start than the step to run.
            idle = [berth for berth in idle if berth.actor and beside and needs["seconds"] < _QUICK_SECONDS]
        berth = max(idle, key=lambda b: (self._holds(b, step), b.actor is not None, room(b.node)), default=None)
        node = berth.node if berth else max(fitting, key=room)
        # A task and its CPU host take turns, so together they fill one slot.
        return Allocation(node, min(needs["threads"], node.slots), berth, beside and berth is not None)

    def _on_gpu(self, step: Assignment, nodes: list[Node], beside: bool) -> Allocation | None:
        berths = [b for node in nodes for b in node.berths if b.gpu_share and not b.running and b not in self.reserved]
        fitting = [berth for berth in berths if berth.tasks < (1 if beside else TASKS_PER_GPU_HOST)]
        if not fitting:
            if berths:
                self.reserved.add(min(berths, key=lambda berth: berth.tasks))
            return None
        # A model stays on one host until that has two tasks more than another, which then loads a replica.
        berth = min(fitting, key=lambda b: b.tasks + (0 if self._holds(b, step) else 1.5))
        if beside:
            return Allocation(berth.node, 0, berth, True)
        free = [node for node in nodes if node.busy < node.slots and node not in self.reserved]
        if not free:
            return None
        return Allocation(
            berth.node if berth.node in free else max(free, key=lambda n: n.slots - n.busy), 1, berth, False
        )

    @staticmethod
    def _holds(berth: HostSlot, step: Assignment) -> bool:
        return all(model in berth.models for model in step.models)
