"""What runs in Ray's workers: hosts that keep models loaded, and stateless tasks that query them."""

import contextlib
import functools
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import ray

from quintain.cluster import logs
from quintain.cluster.dynamic_batching import DynamicBatcher
from quintain.core.errors import Interrupted, Lost
from quintain.core.plan import PlanReply, PlanRequest
from quintain.core.work import Assignment, Failure, Json, Runner, StepResult

MakeRunner = Callable[[float], Runner]
"""Takes the share of a GPU that the process may use."""


class Host:
    """A threaded actor. The pool gives it either one step to run or several tasks to serve."""

    def __init__(self, make_runner: MakeRunner, gpu_share: float) -> None:
        self._runner = _start_runner(make_runner, gpu_share)
        self._batcher = DynamicBatcher(
            functools.partial(self._on_model_thread, self._runner.forward), self._runner.device != "cpu"
        )
        self._stopped: int | None = None
        self._thread = ThreadPoolExecutor(1)

    def _on_model_thread[T](self, work: Callable[..., T], *arguments: Any) -> T:
        """Always on one thread, since each would keep its own freed memory and its own compiled kernels."""
        return self._thread.submit(work, *arguments).result()

    def warm(self, fully: bool) -> None:
        self._on_model_thread(self._runner.warm, fully)

    def plan(self, request: PlanRequest) -> PlanReply:
        return self._on_model_thread(self._runner.plan, request)

    def run(self, run_id: int, assignment: Assignment, supervisor: Any) -> StepResult | Failure:
        send = _throttled(supervisor, assignment.key)

        def report(fraction: float) -> None:
            if self._stopped == run_id:
                raise Interrupted
            send(fraction)

        return self._on_model_thread(self._runner.run, assignment, report, None)

    def interrupt(self, run_id: int) -> None:
        self._stopped = run_id

    def forward(self, reference: str, inputs: Any, seeds: Any, arguments: Json) -> Any:
        """The answer, or the exception as a value, so that the task sees it as it was raised."""
        try:
            return self._batcher(reference, inputs, seeds, arguments)
        except Exception as error:
            return _portable(error)

    def describe(self, references: list[str]) -> Json:
        found = self._runner.describe(references)
        if self._batcher.merged.intersection(references):
            found["notes"].append("batches merged across tasks")
        return found


class HostHandle:
    """A host as a task sees it."""

    def __init__(self, host: Any) -> None:
        self._host = host

    def forward(self, reference: str, inputs: Any, seeds: Any, arguments: Json) -> Any:
        answer = _get(self._host.forward.remote(reference, np.ascontiguousarray(inputs), seeds, arguments))
        if isinstance(answer, Exception):
            raise answer
        return answer.copy()  # Ray's arrays are read-only.

    def describe(self, references: list[str]) -> Json:
        return dict(_get(self._host.describe.remote(references)))


def run_task(make_runner: MakeRunner, assignment: Assignment, host: Any, supervisor: Any) -> StepResult | Failure:
    runner = _start_runner(make_runner, 0)
    return runner.run(assignment, _throttled(supervisor, assignment.key), HostHandle(host) if host else None)


def warm_task(make_runner: MakeRunner) -> None:
    _start_runner(make_runner, 0).warm(False)


def _start_runner(make_runner: MakeRunner, gpu_share: float) -> Runner:
    worker = ray._private.worker.global_worker
    logs.limit(worker.get_out_file_path(), worker.get_err_file_path())
    if not gpu_share:  # Ray leaves every GPU visible to such a process, and a library would open the first.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return make_runner(gpu_share)


def _get(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except ray.exceptions.RayError as error:
        raise Lost(f"its model host died ({type(error).__name__})") from error


def _portable(error: Exception) -> Exception:
    """The error, or its text if the task may lack the module that defines its class."""
    known = type(error).__module__.partition(".")[0] in ("builtins", "quintain", "torch")
    return error if known else RuntimeError(repr(error))


def _throttled(supervisor: Any, key: str) -> Callable[[float], None]:
    last = time.monotonic()

    def send(fraction: float) -> None:
        nonlocal last
        if time.monotonic() - last > 1:
            last = time.monotonic()
            with contextlib.suppress(ray.exceptions.RayError):
                supervisor.report.remote(key, fraction)

    return send
