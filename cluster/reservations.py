"""The CPUs and GPU shares that a pool holds in Ray or waits for. Each is a placement group of one bundle.

A group, unlike a task, keeps its CPUs while a step waits for its host, and passes from step to step at no cost.
One that is not granted yet is what Ray's autoscaler sees as demand.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from quintain.cluster.placement import HostSlot, Node, Placement, Request

LINGER_SECONDS = 2.0
"""How long a reservation outlasts its use. Ray takes up to a second to grant again what it has just got back."""
IDLE_HOST_SECONDS = 900.0
IDLE_AUTOSCALED_HOST_SECONDS = 60.0


class Groups(Protocol):
    def create(self, request: Request, near: str | None) -> Any: ...

    def remove(self, group: Any) -> None: ...


@dataclass(eq=False)
class _Reservation:
    request: Request
    needed_at: float
    node: Node | None = None
    host: HostSlot | None = None


class Reservations:
    def __init__(self, placement: Placement, groups: Groups, end_host: Callable[[HostSlot], None], head: str) -> None:
        self._placement, self._groups, self._end_host, self._head = placement, groups, end_host, head
        self._all: dict[Any, _Reservation] = {}
        self._reviewed = -math.inf
        """When need was last noted. What was needed then still is, however slow the round has been since."""

    def __bool__(self) -> bool:
        return bool(self._all)

    def request(self, request: Request, now: float, near: str | None = None) -> Any:
        group = self._groups.create(request, near)
        self._all[group] = _Reservation(request, now)
        return group

    def is_pending(self, group: Any) -> bool:
        return group in self._all and not self._all[group].node

    def grant(self, group: Any, node: Node | None, now: float) -> None:
        """`node` is None if it has died since."""
        reservation = self._all[group]
        if node is None or reservation.request.extra:
            self._give_back(group)
            return
        reservation.node, reservation.needed_at = node, now
        if reservation.request.resource == "CPU":
            node.reserved += reservation.request.amount
        else:
            reservation.host = HostSlot(node, group, last_used=now)
            node.hosts.append(reservation.host)

    def follow_demand(self, now: float) -> None:
        """After a round of starting steps: note what is needed, and ask Ray for what is missing."""
        self._reviewed = now
        kept, missing = self._placement.kept, self._placement.demand.copy()
        uncovered = {node: math.ceil(node.reserved - node.free) for node in self._placement.nodes.values()}
        for group, each in sorted(self._all.items(), key=lambda item: -item[1].request.amount):
            if each.host:
                needed = not each.host.idle or each.host in kept or each.host in self._placement.awaited
            elif each.node:  # CPUs are needed only if all of them are, or one small step would hold many.
                needed = each.node in kept or uncovered.get(each.node, 0) >= each.request.amount
                uncovered[each.node] = uncovered.get(each.node, 0) - int(each.request.amount) * needed
            else:
                needed = missing[each.request] > 0
                missing[each.request] -= 1
            if needed:
                each.needed_at = now
            elif each.request.nodes and not each.node:  # It was to complete CPUs that have been given back since.
                self._give_back(group)
        for request, count in missing.items():
            warm = iter(self._placement.warm_nodes[request])
            for _ in range(count):
                self.request(request, now, next(warm, None))

    def give_back_unused(self, now: float) -> None:
        """Before a round of starting steps. An idle host on a CPU holds none, but it keeps its node from leaving."""
        placement = self._placement
        idle_seconds = IDLE_AUTOSCALED_HOST_SECONDS if placement.node_types else IDLE_HOST_SECONDS
        for group, each in list(self._all.items()):
            seconds, unused = LINGER_SECONDS, not each.node or each.node.free >= each.request.amount
            if each.host:
                unused = each.host.idle
                seconds = idle_seconds if each.host.actor and "GPU" not in placement.contended else seconds
            dead = each.node and each.node.id not in placement.nodes
            if dead or (unused and self._reviewed - each.needed_at > seconds):
                self._give_back(group)
        for node in placement.nodes.values():
            for host in list(node.hosts) if node.id != self._head else ():
                if not host.gpu_group and host.idle and now - host.last_used > idle_seconds:
                    self._drop(host)

    def pending(self) -> dict[str, float]:
        """The CPUs and GPUs that Ray has yet to grant."""
        amounts: dict[str, float] = defaultdict(float)
        for request, count in Counter(each.request for each in self._all.values() if not each.node).items():
            amounts[request.resource] += count * request.amount
        return dict(amounts)

    def close(self) -> None:
        for group in list(self._all):
            self._give_back(group)
        for node in self._placement.nodes.values():
            for host in list(node.hosts):
                self._drop(host)

    def _give_back(self, group: Any) -> None:
        reservation = self._all.pop(group)
        if reservation.host:
            self._drop(reservation.host)
        elif reservation.node:
            reservation.node.reserved -= reservation.request.amount
        self._groups.remove(group)

    def _drop(self, host: HostSlot) -> None:
        self._end_host(host)
        host.node.hosts.remove(host)
