"""The supervisor: the only writer of results and the only owner of retries.

Its memory is a copy of the queue in SQL, so a new one carries on where a killed one stopped. In an outage of
the database it works on from that copy, and commits what it has to record afterwards.
"""

import contextlib
import dataclasses
import itertools
import time
from collections import deque
from dataclasses import dataclass

from quintain.core import versions
from quintain.core.services import Service
from quintain.core.work import Failure, StepResult, WorkerPool
from quintain.db import outages
from quintain.db.leases import Lease
from quintain.db.outages import DiskFull, Unavailable
from quintain.db.queue import Changes, Queue, cached
from quintain.jobs.runtime.campaign_state import CampaignState

_POLL_SECONDS = 0.2
_EAGER_SECONDS = 3.0
_REPORT_SECONDS = 1.0
_UNPLACEABLE_SECONDS = 600.0
_STARVED_SECONDS = 10.0
_STARVED = "waiting for Ray to grant CPUs or GPUs; `quintain cluster status` says how many"
_RETRY_SECONDS = 0.5, 3.0


@dataclass
class _Attempt:
    starter: CampaignState
    heard: float
    service: Service | None
    fraction: float = 0.0
    stopped: Failure | None = None
    """Why the supervisor ended it. This outranks whatever the pool then reports."""


class Supervisor:
    def __init__(self, lease: Lease, pool: WorkerPool, attempts: int) -> None:
        self.queue, self.pool = Queue(lease), pool
        self.campaigns: dict[str, CampaignState] = {}
        self._limits = {"mistake": 1, "crash": min(2, attempts), "hung": min(2, attempts), "lost": attempts}
        self._limits["damaged"] = attempts
        self._attempts: dict[str, _Attempt] = {}
        self._changes = Changes()
        self._uncommitted: deque[Changes] = deque()
        """A round each, since a later one may undo an earlier."""
        self.outage: Unavailable | None = None
        """Why the database cannot be used, while that lasts."""
        self._turns = itertools.count(1)
        self._synced = self._reported = self._checked = self._retry_at = self._outage_began = 0.0
        self.expect()

    def expect(self) -> None:
        """Look for new campaigns often for a while, since a client or a search is about to queue one."""
        self._expecting = time.monotonic() + _EAGER_SECONDS

    def tick(self) -> None:
        """One round: hear from the pool and the clients, record the news, then start what can start."""
        eager = not self._attempts and time.monotonic() < self._expecting  # With nothing running, CPU is to spare.
        pause = _POLL_SECONDS / 20 if eager else _POLL_SECONDS
        for key, news in self.pool.poll(pause):
            if isinstance(news, StepResult | Failure):
                self._on_finished(key, news)
            elif attempt := self._attempts.get(key):
                attempt.heard, attempt.fraction = time.monotonic(), min(1.0, max(attempt.fraction, news))
        if time.monotonic() - self._checked >= _REPORT_SECONDS:  # Before the database can make the news stale.
            self._checked = time.monotonic()
            self._enforce_deadlines()
        self._close_round()
        if time.monotonic() >= self._retry_at:
            self._use_database(pause)
        # Cut off for long, it would miss a cancellation, or double the work of a successor.
        if not self.outage or time.monotonic() - self._outage_began < outages.SECONDS:
            self._dispatch()

    def _use_database(self, pause: float) -> None:
        began = time.monotonic()
        try:
            self._commit()
            if time.monotonic() - self._synced >= pause:
                self._sync()
                self._close_round()
                self._commit()
        except Unavailable as error:
            self._on_outage(error, began)
        else:
            if self.outage:
                lasted = time.monotonic() - self._outage_began
                for state in self.campaigns.values():
                    self._log(state, f"Steps went on through {lasted:.0f} s without SQL. {self.outage}", "warning")
            self.outage = None

    def _on_outage(self, error: Unavailable, began: float) -> None:
        if not self.outage:
            self._outage_began = began
        self.outage = error
        shortest, longest = _RETRY_SECONDS  # A try may block for seconds, in which no step starts.
        self._retry_at = time.monotonic() + min(longest, max(shortest, time.monotonic() - began))
        if isinstance(error, DiskFull):  # Nothing could be stored, and no client could be told in another way.
            with contextlib.suppress(Unavailable):
                self.queue.fail_all(f"{error} Then resume the campaign.")
                self.campaigns.clear()
                self._stop_unwanted()

    def _sync(self) -> None:
        self._synced = time.monotonic()
        active = self.queue.active()
        dropped = [campaign for campaign in self.campaigns if active.get(campaign) != "running"]
        for campaign in dropped:
            del self.campaigns[campaign]
        try:
            for campaign in active:
                if campaign not in self.campaigns:
                    self._admit(campaign)
        finally:
            if dropped:
                self._stop_unwanted()

    def _stop_unwanted(self) -> None:
        for key, attempt in self._attempts.items():
            if not attempt.stopped and not self._waiting_for(key):
                attempt.stopped = Failure("stopped", "No campaign wants it.")
                self.pool.stop(key)

    def _admit(self, campaign: str) -> None:
        if admitted := self.queue.admit(campaign):
            self.expect()
            state = CampaignState(admitted)
            found = cached(self.queue.database, state.open)
            self.campaigns[campaign] = state
            if state.submission.fresh:  # It still shares with the other trials of its search, and replaces the rest.
                stale = [key for key, each in found.items() if each.provenance.get("submission") != state.submission.id]
                self._changes.forgotten += stale
                for key in stale:
                    del found[key]
            for key, result in found.items():
                self._finish(state, key, result, attempts=0)
            self._log(state, f"running {len(state.open)} steps; {len(found)} came from the cache")
            if state.mismatch:
                self._log(state, f"There is {state.mismatch} where it was planned. Nothing will be cached.", "warning")

    def _dispatch(self) -> None:
        """Higher priority first; among equals, the campaign with the fewest steps running."""
        line = list(self.campaigns.values())
        while line:
            state = min(line, key=lambda each: (-each.priority, each.running, each.turn))
            room = state.running < (state.execution.workers or 2**31)
            busy = {attempt.service.name for attempt in self._attempts.values() if attempt.service}
            assignment = state.next_ready(self._attempts, busy) if room else None
            if assignment and self.pool.start(assignment):
                self._attempts[assignment.key] = _Attempt(
                    state, time.monotonic(), state.open[assignment.key].planned.service
                )
                state.on_start(assignment.key)
                state.turn = next(self._turns)
            else:
                line.remove(state)

    def _on_finished(self, key: str, result: StepResult | Failure) -> None:
        attempt = self._attempts.pop(key, None)
        if attempt is None:
            return
        attempt.starter.on_end(key, result.seconds if isinstance(result, StepResult) else None)
        outcome = result if isinstance(result, StepResult) else attempt.stopped or result
        for state in self._waiting_for(key):
            if not _applies(outcome, key, attempt.starter, state):
                state.offer(key)
            elif isinstance(outcome, StepResult):
                self._on_result(state, key, outcome)
            else:
                self._on_failure(state, key, outcome)

    def _on_result(self, state: CampaignState, key: str, result: StepResult) -> None:
        step, uncacheable = state.open[key], result.uncacheable or state.is_particular(key)
        self._finish(state, key, dataclasses.replace(result, uncacheable=uncacheable), step.attempts + 1)
        for line in (line for line in result.log if line not in state.logged):
            state.logged.add(line)
            self._log(state, line, "note")
        if result.seconds >= 1:
            self._log(state, f"{step.planned.title}: done in {result.seconds:.1f} s")

    def _on_failure(self, state: CampaignState, key: str, failure: Failure) -> None:
        step = state.open[key]
        step.attempts += 1
        step.failures[failure.kind] += 1
        if step.failures[failure.kind] >= self._limits[failure.kind] or step.attempts >= self._limits["lost"]:
            self._fail(state, key, failure.message)
            return
        self._changes.steps.append((state.id, key, step.attempts, None))
        if makers := state.reopen(key, failure.artifact) if failure.artifact else []:
            self._changes.forgotten += [maker.key for maker in makers]
            self._changes.reopened += [(state.id, maker.key) for maker in makers]
            self._log(
                state, f"The result of '{makers[0].title}' was missing or damaged, and is computed again.", "note"
            )
        else:
            self._log(state, f"{step.planned.title}: trying again. {failure.message}", "warning")
            state.offer(key)

    def _finish(self, state: CampaignState, key: str, result: StepResult, attempts: int) -> None:
        state.finish(key, result)
        self._changes.steps.append((state.id, key, attempts, result))
        for cell in state.cells.get(key, ()):
            self._changes.cells.append((state.id, cell, result.summary or "Its last step returned no summary."))
            state.failed |= result.summary is None

    def _fail(self, state: CampaignState, key: str, why: str) -> None:
        error = f"{state.open[key].planned.title}: {why}"
        self._log(state, error, "error")
        for step in state.fail(key):
            self._changes.steps.append((state.id, step.planned.key, step.attempts, error))
            self._changes.cells += [(state.id, cell, error) for cell in state.cells.get(step.planned.key, ())]

    def _close_round(self) -> None:
        for state in [state for state in self.campaigns.values() if not state.open]:
            self._changes.campaigns[state.id] = state.progress({})
            self._log(state, "failed" if state.failed else "done")
            del self.campaigns[state.id]
        if self._changes:
            self._uncommitted.append(self._changes)
            self._changes = Changes()

    def _commit(self) -> None:
        """Record the closed rounds in order. Recording one twice changes nothing but the log."""
        report = None
        if self.outage or time.monotonic() - self._reported >= _REPORT_SECONDS:
            self._reported = time.monotonic()
            report = {**self.pool.describe(), "versions": versions.installed()}
            fractions = {key: attempt.fraction for key, attempt in self._attempts.items()}
            if not self._uncommitted:
                self._uncommitted.append(Changes())
            cpus = sum(node["slots"] for node in report.get("nodes", ()))
            for state in self.campaigns.values():
                share = max(1, cpus / len(self.campaigns))
                self._uncommitted[-1].campaigns[state.id] = state.progress(fractions, share)
        while self._uncommitted:
            self.queue.commit(self._uncommitted[0], report)
            self._uncommitted.popleft()

    def _enforce_deadlines(self) -> None:
        now = time.monotonic()
        for key, attempt in self._attempts.items():
            deadline = attempt.starter.execution.deadline
            if not attempt.stopped and now - attempt.heard > deadline:
                attempt.stopped = Failure("hung", f"It made no progress for {deadline:g} s (`execution.deadline`).")
                self.pool.stop(key, force=True)
        for state in self.campaigns.values():
            if (
                state.idle_seconds > _STARVED_SECONDS
                and _STARVED not in state.logged
                and self.pool.describe().get("waiting_for")
            ):
                state.logged.add(_STARVED)
                self._log(state, _STARVED)
            # The only node that could run it may have died since it was accepted. It gets a while to return.
            refusal = self.pool.refusal(state.execution)
            if refusal and not state.unplaceable_since:
                self._log(state, f"{refusal} Waiting for one to join.", "warning")
            state.unplaceable_since = (state.unplaceable_since or now) if refusal else None
            while refusal and state.open and now - (state.unplaceable_since or now) > _UNPLACEABLE_SECONDS:
                self._fail(state, next(iter(state.open)), refusal)

    def _waiting_for(self, key: str) -> list[CampaignState]:
        return [state for state in self.campaigns.values() if key in state.open]

    def _log(self, state: CampaignState, message: str, level: str = "info") -> None:
        self._changes.logs.append((state.id, level, message))


def _applies(outcome: StepResult | Failure, key: str, starter: CampaignState, state: CampaignState) -> bool:
    """Whether the end of a step that one campaign started counts for a campaign that waits for the same key."""
    if isinstance(outcome, Failure):  # A mistake may lie in the starter's environment.
        return outcome.kind != "stopped" and (state is starter or outcome.kind not in ("mistake", "damaged"))
    if state is starter:
        return True
    apart = state.submission.fresh and state.submission.id != starter.submission.id
    return not (apart or outcome.uncacheable or starter.is_particular(key) or state.is_particular(key))
