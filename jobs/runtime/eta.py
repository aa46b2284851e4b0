"""How long a campaign still takes, and how far it is.

The planner's estimates are rough, each kind of step in its own way, and steps run one at a time or many at once.
So the estimates are corrected by what like steps have taken, and the steps that are left are played through on as
many CPUs as the campaign has been getting.
"""

import heapq
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from quintain.core.plan import PlannedStep

_DOUBT = 0.01
"""A measurement counts as much as the estimate once it covers this share of the work that it speaks for."""
_MOST_DOUBT_SECONDS = 30.0
_MEMORY_SECONDS = 10.0
"""The number of CPUs is an average over about this long."""
_STALLED_SECONDS = 2.0
_STEPS_PER_SECOND = 2000
"""Playing through takes time in proportion to the steps, so it is done less often where there are more."""
_SHORTEST = 1e-3
_DISPATCH_SECONDS = 0.1
_RECENCY = 3

Group = tuple[str, ...]
"""All steps, those of one class, or one series of them, by the first 0, 1 or 2 parts of a series."""


@dataclass(frozen=True)
class _Step:
    planned: PlannedStep
    position: int
    seconds: float
    series: Group
    """Its class, and its title without the numbers at the end."""


class Eta:
    def __init__(self, steps: Iterable[PlannedStep], now: float) -> None:
        self._steps: dict[str, _Step] = {}
        self._planned: dict[Group, float] = defaultdict(float)
        for position, step in enumerate(steps):
            series = str(step.spec.get("name")), re.sub(r"(?<![\d\W])[\d\W]+$", "", step.title)
            self._steps[step.key] = _Step(step, position, max(_SHORTEST, step.needs.seconds), series)
            for group in ((), series[:1], series):
                self._planned[group] += self._steps[step.key].seconds
        self._measured: dict[Group, tuple[float, float]] = {}
        """The estimated seconds of the steps that have run, and the ratio of the actual to those, by series."""
        self._started: dict[str, float] = {}
        self._first_report: dict[str, tuple[float, float]] = {}
        """When a running step was first seen under way, and how far. What it spent until then was for starting."""
        self._width = 0
        """The threads of the running steps."""
        self._full = self._full_width = 0.0
        """The time for which steps were waiting, and the integral of the width over it."""
        self._clock = self._idle_since = now
        self._played, self._end, self._progress = -math.inf, math.inf, 0.0

    def advance(self, now: float, waiting: bool) -> None:
        """Call it before anything changes, with whether steps have been waiting for room."""
        passed, self._clock = now - self._clock, now
        if self._started:
            self._idle_since = now
        if waiting and self.idle_seconds < _STALLED_SECONDS:
            kept = math.exp(-passed / _MEMORY_SECONDS)
            self._full = self._full * kept + 1 - kept
            self._full_width = self._full_width * kept + (1 - kept) * self._width

    @property
    def idle_seconds(self) -> float:
        return self._clock - self._idle_since

    def start(self, key: str) -> None:
        self._started[key] = self._clock
        self._width += self._steps[key].planned.needs.threads

    def end(self, key: str, seconds: float | None) -> None:
        """A finished step has the `seconds` that it ran, which leave out the start of its process."""
        step, took = self._steps[key], self._clock - self._started.pop(key)
        self._first_report.pop(key, None)
        self._width -= step.planned.needs.threads
        if seconds is not None:
            _add(self._measured, step, step.seconds, min(took, seconds + _DISPATCH_SECONDS))

    def estimate(self, left: Iterable[str], fractions: Mapping[str, float], cpus: float) -> tuple[float, float | None]:
        """The share of the work that is done, and the seconds to go, unless too little has run to tell.

        `cpus` is what the campaign can expect, and counts until its steps have had to wait for room.
        """
        if self._clock - self._played >= len(self._steps) / _STEPS_PER_SECOND:
            self._played = self._clock
            self._play(list(left), fractions, cpus)
        stalled = self.idle_seconds > _STALLED_SECONDS and fractions.keys().isdisjoint(left)
        return self._progress, None if stalled or self._end == math.inf else max(_SHORTEST, self._end - self._clock)

    def _play(self, left: list[str], fractions: Mapping[str, float], cpus: float) -> None:
        measured = self._measured.copy()
        for key in self._started:
            if fraction := fractions.get(key):
                since, first = self._first_report.setdefault(key, (self._clock, fraction))
                if fraction > first:
                    _add(measured, self._steps[key], (fraction - first) * self._steps[key].seconds, self._clock - since)
        ratios = self._ratios(measured)

        def remaining(key: str) -> float:
            step, fraction = self._steps[key], fractions.get(key, 0.0)
            whole, spent = step.seconds * ratios[step.series], self._clock - self._started.get(key, self._clock)
            # One that is silent and overdue is taken to be two thirds through.
            return whole * (1 - fraction) if fraction else max(whole - spent, spent / 2)

        seconds = {key: remaining(key) for key in left}
        total = sum(planned * ratios[group] for group, planned in self._planned.items() if len(group) == 2)
        self._progress = max(self._progress, 1 - sum(seconds.values()) / total)
        if sum(estimated for estimated, _ in measured.values()) >= _doubt(
            sum(self._steps[key].seconds for key in left)
        ):
            trust = min(1.0, self._full * _MEMORY_SECONDS)  # A moment's wait, as for a reservation, says little.
            width = trust * self._full_width / (self._full or 1) + (1 - trust) * cpus
            self._end = self._clock + self._makespan(seconds, fractions, max(width, _DOUBT))

    def _ratios(self, measured: dict[Group, tuple[float, float]]) -> dict[Group, float]:
        """Actual over estimated seconds: the geometric mean within a group, drawn towards that of the larger group."""
        evidence: dict[Group, float] = defaultdict(float)
        logs: dict[Group, float] = defaultdict(float)
        for series, (estimated, ratio) in measured.items():
            for group in ((), series[:1], series):
                evidence[group] += estimated
                logs[group] += estimated * math.log(max(ratio, _SHORTEST**2))
        ratios: dict[Group, float] = {}
        for group, planned in self._planned.items():  # A group comes after the larger one that it is in.
            doubt, expected = _doubt(planned), math.log(ratios.get(group[:-1], 1.0))
            ratios[group] = math.exp((logs[group] + doubt * expected) / (evidence[group] + doubt))
        return ratios

    def _makespan(self, seconds: dict[str, float], running: Mapping[str, float], width: float) -> float:
        """Start ready steps in the plan's order, as the supervisor does, with no step more than fits."""
        slots = max(1, round(width))
        readers, missing = defaultdict(list), Counter[str]()
        for key in seconds:
            for read in self._steps[key].planned.reads:
                if read in seconds:
                    readers[read].append(key)
                    missing[key] += 1
        ready = sorted(
            (-1 if key in running else self._steps[key].position, key) for key in seconds if not missing[key]
        )
        ends: list[tuple[float, int, str]] = []
        now, used = 0.0, 0
        while ready or ends:
            while ready:
                position, key = ready[0]
                threads = min(slots, self._steps[key].planned.needs.threads)
                if position >= 0 and used + threads > slots:
                    break
                heapq.heappop(ready)
                heapq.heappush(ends, (now + seconds[key] * (1 if position < 0 else slots / width), threads, key))
                used += threads
            now, threads, key = heapq.heappop(ends)
            used -= threads
            for reader in readers[key]:
                missing[reader] -= 1
                if not missing[reader]:
                    heapq.heappush(ready, (self._steps[reader].position, reader))
        return now


def _doubt(seconds: float) -> float:
    return min(_MOST_DOUBT_SECONDS, _DOUBT * seconds)


def _add(measured: dict[Group, tuple[float, float]], step: _Step, estimated: float, took: float) -> None:
    """Later steps weigh more, since the first ones load and compile their models."""
    before, ratio = measured.get(step.series, (0.0, 0.0))
    weight = _RECENCY * estimated / (before + _RECENCY * estimated)
    measured[step.series] = before + estimated, ratio + weight * (took / estimated - ratio)
