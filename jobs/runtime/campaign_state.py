"""One running campaign, as the supervisor holds it in memory: which steps are ready, and what is left."""

import heapq
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterator
from dataclasses import dataclass, field

from quintain.core import versions
from quintain.core.plan import PlannedStep
from quintain.core.work import Assignment, StepResult
from quintain.db.campaigns import Progress
from quintain.db.queue import QueuedCampaign
from quintain.jobs.runtime.eta import Eta


@dataclass
class OpenStep:
    planned: PlannedStep
    position: int
    attempts: int
    missing: int = 0
    """How many of the steps that it reads have not ended."""
    failures: Counter[str] = field(default_factory=Counter)

    @property
    def shape(self) -> Hashable:
        """All that decides which resources it takes."""
        step, needs = self.planned, self.planned.needs
        return bool(step.models), step.service is None, needs.resident, needs.large, needs.batched, needs.threads


class CampaignState:
    def __init__(self, queued: QueuedCampaign, clock: Callable[[], float] = time.monotonic) -> None:
        self.id, self.priority = queued.id, queued.priority
        self.execution, self.plugins, self.submission = queued.execution, queued.plugins, queued.submission
        self.mismatch = versions.mismatch(versions.installed(), queued.versions)
        """How this supervisor differs from the code that made the plan, whose keys then misname the results."""
        self._steps = {
            step.planned.key: OpenStep(step.planned, i, step.attempts) for i, step in enumerate(queued.steps)
        }
        self.open = {s.planned.key: self._steps[s.planned.key] for s in queued.steps if s.state == "pending"}
        self.logged: set[str] = set()
        self.outputs = {step.planned.key: step.outputs or {} for step in queued.steps if step.state == "done"}
        self.uncacheable = {step.planned.key for step in queued.steps if step.uncacheable or step.state == "failed"}
        self.failed = any(step.state == "failed" for step in queued.steps)
        self.cells: dict[str, list[int]] = defaultdict(list)
        """The cells that each summary step finishes."""
        for cell, key in queued.summary_keys.items():
            self.cells[key].append(cell)
        self.running = 0
        self.turn = 0
        """When it last started a step, so that equals take turns."""
        self.unplaceable_since: float | None = None

        self._ready: list[tuple[int, str]] = []
        self._backlog: dict[Hashable, set[str]] = defaultdict(set)
        """The keys in line, by shape."""
        self._held: dict[str, list[tuple[int, str]]] = defaultdict(list)
        """Ready steps, by the server that they wait for."""
        self._readers: dict[str, list[str]] = defaultdict(list)
        self._line_up()
        self._clock, self._eta = clock, Eta((step.planned for step in queued.steps), clock())

    def _line_up(self) -> None:
        self._ready.clear()
        self._backlog.clear()
        self._readers.clear()
        for key, step in self.open.items():
            waited_for = [read for read in step.planned.reads if read in self.open]
            step.missing = len(waited_for)
            for read in waited_for:
                self._readers[read].append(key)
            self.offer(key)

    def reopen(self, reader: str, artifact: str) -> list[PlannedStep]:
        """Have the steps run again that made a damaged artifact which another reads."""
        makers = [key for key in self.open[reader].planned.reads if artifact in self.outputs.get(key, {}).values()]
        for key in makers:
            self.open[key] = self._steps[key]
            del self.outputs[key]
        self._line_up()
        return [self._steps[key].planned for key in makers]

    def is_particular(self, key: str) -> bool:
        """Whether a step, as this campaign runs it, may give other than its key stands for."""
        return bool(self.mismatch) or not self.uncacheable.isdisjoint(self._steps[key].planned.reads)

    def on_start(self, key: str) -> None:
        self._advance()
        self._eta.start(key)
        self._backlog[self._steps[key].shape].discard(key)
        self.running += 1

    def on_end(self, key: str, seconds: float | None) -> None:
        """Of a step that this campaign started. `seconds` is None if it did not finish."""
        self._advance()
        self._eta.end(key, seconds)
        self.running -= 1

    @property
    def idle_seconds(self) -> float:
        """For how long none of its steps had been running, when it last reported its progress."""
        return self._eta.idle_seconds

    def _advance(self) -> None:
        self._eta.advance(self._clock(), waiting=any(self._backlog.values()))

    def offer(self, key: str) -> None:
        """Put a step in line, if all that it reads has ended."""
        if not self.open[key].missing:
            heapq.heappush(self._ready, (self.open[key].position, key))
            self._backlog[self.open[key].shape].add(key)

    def next_ready(self, taken: Container[str], busy: Container[str]) -> Assignment | None:
        """The earliest ready step that is not in `taken`, and needs no server in `busy`.

        It stays in line until it is taken or closed.
        """
        for service in [service for service in self._held if service not in busy]:
            for entry in self._held.pop(service):
                heapq.heappush(self._ready, entry)
        while True:
            if not self._ready:
                return None
            key = self._ready[0][1]
            if key in self.open and key not in taken:
                step = self.open[key].planned
                if not step.service or step.service.name not in busy:
                    break
                self._held[step.service.name].append(self._ready[0])
            heapq.heappop(self._ready)
            self._backlog[self._steps[key].shape].discard(key)
        reads = {read: self.outputs[read] for read in step.reads if read in self.outputs}
        backlog = 1 if step.service else len(self._backlog[self.open[key].shape])
        backlog = max(1, min(backlog, (self.execution.workers or 2**31) - self.running))
        return Assignment(
            key, step.spec, reads, step.models, step.needs, self.execution, self.plugins, self.submission, backlog
        )

    def finish(self, key: str, result: StepResult) -> None:
        step = self.open.pop(key)
        self._backlog[step.shape].discard(key)
        self.outputs[key] = result.outputs
        if result.uncacheable:
            self.uncacheable.add(key)
        for reader in self._readers.pop(key, ()):
            self._release(reader)

    def _release(self, reader: str) -> None:
        if reader in self.open:
            self.open[reader].missing -= 1
            self.offer(reader)

    def fail(self, key: str) -> Iterator[OpenStep]:
        """Close a step and all that cannot do without it."""
        self.failed = True
        pending = [key]
        while pending:
            if step := self.open.pop(pending.pop(), None):
                self._backlog[step.shape].discard(step.planned.key)
                self.uncacheable.add(closed := step.planned.key)
                for reader in self._readers.pop(closed, ()):
                    if reader in self.open and closed in self.open[reader].planned.optional:
                        self._release(reader)
                    else:
                        pending.append(reader)
                yield step

    def progress(self, fractions: dict[str, float], cpus: float = 1) -> Progress:
        """The campaign's columns, given how far each running step is, and its share of the cluster's CPUs."""
        if not self.open:
            return Progress(
                state="failed" if self.failed else "done", steps_done=len(self.outputs), progress=1, eta=None
            )
        self._advance()
        progress, eta = self._eta.estimate(self.open, fractions, min(cpus, self.execution.workers or cpus))
        return Progress(steps_done=len(self.outputs), progress=progress, eta=eta)
