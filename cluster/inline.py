"""The inline pool: the same steps, one at a time, in this process and with no Ray."""

import queue
import threading
import time

from quintain.core.campaign import Execution
from quintain.core.errors import Interrupted
from quintain.core.work import Assignment, Event, Failure, Json, Runner


class InlinePool:
    """A step runs on a thread of its own, so that the supervisor can keep its lease and cancel it."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._stop = threading.Event()

    def start(self, assignment: Assignment) -> bool:
        if self._thread:
            return False
        stop = self._stop = threading.Event()
        last = 0.0

        def report(fraction: float) -> None:
            nonlocal last
            if stop.is_set():
                raise Interrupted
            if time.monotonic() - last > 0.2:
                last = time.monotonic()
                self._events.put((assignment.key, fraction))

        def run() -> None:
            result = self._runner.run(assignment, report, None)
            if self._thread is threading.current_thread():
                self._events.put((assignment.key, result))

        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()
        return True

    def stop(self, key: str, force: bool = False) -> None:
        self._stop.set()
        if force:  # A thread cannot be killed, so it is left behind.
            self._thread = None
            self._events.put((key, Failure("stopped", "It was stopped.")))

    def poll(self, timeout: float) -> list[Event]:
        try:
            event = self._events.get(timeout=timeout)
        except queue.Empty:
            return []
        if not isinstance(event[1], float | int):
            self._thread = None
        return [event]

    def refusal(self, execution: Execution) -> str | None:
        if execution.device == "cuda" and self._runner.device == "cpu":
            return "This machine has no GPU that torch can use."
        return None

    def describe(self) -> Json:
        return {"nodes": [], "running": int(self._thread is not None)}

    def close(self) -> None:
        self._stop.set()
        if thread := self._thread:
            thread.join(5)
