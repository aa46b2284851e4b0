"""The detached actor in which the supervisor lives, and how to find, start and end it."""

import functools
import threading
import traceback
from collections.abc import Callable
from typing import Any

import ray

from quintain.cluster.host import MakeRunner
from quintain.cluster.pool import RayPool
from quintain.core.errors import redact

NAMESPACE = "quintain"
HEAD = "node:__internal_head__"

Serve = Callable[[RayPool, threading.Event], None]
"""Supervises until the event is set. If it returns or raises before that, it is called again with a new pool."""


class SupervisorActor:
    def __init__(self, serve: Serve, make_runner: MakeRunner, gpu_share: float) -> None:
        handle = ray.get_runtime_context().current_actor
        self._new_pool = functools.partial(RayPool, make_runner, handle, gpu_share)
        self._pool = self._new_pool()
        self._pool.warm(fully=False)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._keep_serving, args=(serve,), daemon=True)
        self._thread.start()

    def _keep_serving(self, serve: Serve) -> None:
        while True:
            try:
                serve(self._pool, self._stop)
            except Exception:  # The queue is in SQL, so starting afresh loses only the running steps.
                print(redact(traceback.format_exc()), flush=True)
            self._pool.close()
            if self._stop.wait(1):
                return
            self._pool = self._new_pool()

    def report(self, key: str, fraction: float) -> None:
        self._pool.report(key, fraction)

    def warm(self) -> list[Any]:
        return self._pool.warm(fully=True)

    def stop(self) -> None:
        self._stop.set()
        self._thread.join(10)


def start(name: str, serve: Serve, make_runner: MakeRunner, gpu_share: float) -> Any:
    """The actor of this name, started if there is none. It lives on the head node, which outlives workers."""
    return (
        ray.remote(SupervisorActor)
        .options(
            name=name,
            namespace=NAMESPACE,
            get_if_exists=True,
            lifetime="detached",
            max_restarts=-1,
            num_cpus=0,
            resources={HEAD: 0.001},
        )
        .remote(serve, make_runner, gpu_share)
    )


def warm(actor: Any) -> None:
    """Wait until the first campaign would find every process ready."""
    calls = ray.get(actor.warm.remote(), timeout=120)
    ray.wait(calls, num_returns=len(calls), timeout=120)


def end(name: str) -> None:
    try:
        actor = ray.get_actor(name, NAMESPACE)
    except ValueError:
        return
    ray.wait([actor.stop.remote()], timeout=15)
    ray.kill(actor)
