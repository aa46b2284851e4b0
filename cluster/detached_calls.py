"""Long calls in detached actors on the head node, which outlive the supervisor that started them."""

from collections.abc import Callable
from typing import Any

import ray

from quintain.cluster.supervisor_actor import HEAD, NAMESPACE


class _DetachedCall:
    def run(self, call: Callable[[], None]) -> None:
        call()


class DetachedCalls:
    def __init__(self) -> None:
        self._running: dict[str, tuple[Any, Any]] = {}

    def ensure(self, name: str, call: Callable[[], None]) -> None:
        """Make the call, unless it is running. Where an earlier supervisor's still is, this one follows it."""
        if name not in self._running:
            # Only a detached actor's death frees the placement groups of a Tuner inside it.
            options = {"lifetime": "detached", "get_if_exists": True, "num_cpus": 0, "resources": {HEAD: 0.001}}
            actor = ray.remote(_DetachedCall).options(name=f"call-{name}", namespace=NAMESPACE, **options).remote()
            self._running[name] = actor, actor.run.remote(call)  # type: ignore[attr-defined]

    def ended(self) -> list[tuple[str, str | None]]:
        """The calls that have ended since the last look, each with its error."""
        found = []
        for name, (actor, result) in list(self._running.items()):
            try:
                error = ray.get(result, timeout=0)
            except ray.exceptions.GetTimeoutError:
                continue
            except ray.exceptions.RayError as cause:
                error = str(cause)
            ray.kill(actor)
            del self._running[name]
            found.append((name, error))
        return found

    def close(self) -> None:
        for actor, _ in self._running.values():
            ray.kill(actor)
