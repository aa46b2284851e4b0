"""One running campaign, as the supervisor holds it in memory: which steps are ready, and what is left."""

import heapq
import time
from collections import defaultdict
from collections.abc import Container, Iterator

from quintain.core import versions
from quintain.core.work import Assignment, Json, Outputs, StepResult


class CampaignState:
    def __init__(self, head: Json, steps: list[Json], cells: list[Json]) -> None:
        self.id: str = head["id"]
        self.priority: int = head["priority"]
        self.execution: Json = head["resolved"][0]["execution"]
        self.plugins: list[Json] = head["resolved"][0]["plugins"]
        self.mismatch = versions.mismatch(versions.installed(), head["provenance"].get("versions", {}))
        """How this supervisor differs from the code that made the plan, whose keys then misname the results."""
        self.open = {step["key"]: step for step in steps if step["state"] == "pending"}
        self.outputs: dict[str, Outputs] = {step["key"]: step["outputs"] for step in steps if step["state"] == "done"}
        self.flawed = {step["key"] for step in steps if step["flawed"]}
        self.failed = any(step["state"] == "failed" for step in steps)
        self.cells: dict[str, list[int]] = defaultdict(list)
        """The cells that each summary step finishes."""
        for cell in cells:
            self.cells[cell["summary_key"]].append(cell["cell"])
        self.running = 0
        self.turn = 0
        """When it last started a step, so that equals take turns."""
        self.unplaceable_since: float | None = None

        self._ready: list[tuple[int, str]] = []
        self._readers: dict[str, list[str]] = defaultdict(list)
        for position, (key, step) in enumerate(self.open.items()):
            missing = [read for read in step["job"]["reads"] if read not in self.outputs]
            step.update(position=position, missing=len(missing))
            for read in missing:
                self._readers[read].append(key)
            self.offer(key)
        self._total = sum(map(_seconds, steps)) or 1.0
        self._left = sum(map(_seconds, self.open.values()))
        self.start_clock()

    def start_clock(self) -> None:
        """Measure the pace from now, so that steps from the cache do not count towards it."""
        self._began, self._left_at_start = time.monotonic(), self._left

    def offer(self, key: str) -> None:
        """Put a step in line, if all that it reads is done."""
        if not self.open[key]["missing"]:
            heapq.heappush(self._ready, (self.open[key]["position"], key))

    def next_ready(self, taken: Container[str]) -> Assignment | None:
        """The earliest ready step that is not in `taken`. It stays in line until it is taken or closed."""
        while self._ready and (self._ready[0][1] not in self.open or self._ready[0][1] in taken):
            heapq.heappop(self._ready)
        if not self._ready:
            return None
        key = self._ready[0][1]
        job = self.open[key]["job"]
        reads = {read: self.outputs[read] for read in job["reads"]}
        return Assignment(key, job["spec"], reads, job["models"], job["needs"], self.execution, self.plugins)

    def finish(self, key: str, receipt: StepResult) -> None:
        self._left -= _seconds(self.open.pop(key))
        self.outputs[key] = receipt.outputs
        if receipt.flawed:
            self.flawed.add(key)
        for reader in self._readers.pop(key, ()):
            if reader in self.open:
                self.open[reader]["missing"] -= 1
                self.offer(reader)

    def fail(self, key: str) -> Iterator[Json]:
        """Close a step and all that depends on it."""
        self.failed = True
        pending = [key]
        while pending:
            if step := self.open.pop(pending.pop(), None):
                self._left -= _seconds(step)
                pending += self._readers.pop(step["key"], ())
                yield step

    def progress(self, fractions: dict[str, float]) -> Json:
        """The campaign's columns, given how far each running step is."""
        if not self.open:
            return {
                "state": "failed" if self.failed else "done",
                "steps_done": len(self.outputs),
                "progress": 1,
                "eta": None,
            }
        left = self._left - sum(
            share * _seconds(self.open[key]) for key, share in fractions.items() if key in self.open
        )
        done = self._left_at_start - left
        eta = (time.monotonic() - self._began) * left / done if done > 0.005 * self._left_at_start else None
        return {"steps_done": len(self.outputs), "progress": 1 - left / self._total, "eta": eta}


def _seconds(step: Json) -> float:
    return float(step["job"]["needs"]["seconds"])
