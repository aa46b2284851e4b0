"""The supervisor: the only writer of results and the only owner of retries.

Its memory is a copy of the queue in SQL, so a new one carries on where a killed one stopped.
"""

import dataclasses
import itertools
import time
from dataclasses import dataclass

from quintain.core import versions
from quintain.core.work import Failure, Pool, StepResult
from quintain.db.leases import Lease
from quintain.db.queue import Changes, Queue, cached
from quintain.jobs.runtime.campaign_state import CampaignState

_POLL_SECONDS = 0.2
_EAGER_SECONDS = 3.0
_REPORT_SECONDS = 1.0
_UNPLACEABLE_SECONDS = 600.0


@dataclass
class _Attempt:
    starter: CampaignState
    heard: float
    fraction: float = 0.0
    stopped: Failure | None = None
    """Why the supervisor ended it. This outranks whatever the pool then reports."""


class Supervisor:
    def __init__(self, lease: Lease, pool: Pool, attempts: int) -> None:
        self.queue, self.pool = Queue(lease), pool
        self.agendas: dict[str, CampaignState] = {}
        self._limits = {"mistake": 1, "crash": min(2, attempts), "hung": min(2, attempts), "lost": attempts}
        self._attempts: dict[str, _Attempt] = {}
        self._changes = Changes()
        self._turns = itertools.count(1)
        self._synced = self._reported = 0.0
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
                self._land(key, news)
            elif attempt := self._attempts.get(key):
                attempt.heard, attempt.fraction = time.monotonic(), min(1.0, max(attempt.fraction, news))
        self._commit()
        if time.monotonic() - self._synced >= pause:
            self._sync()
            self._commit()
        self._dispatch()

    def _sync(self) -> None:
        self._synced = time.monotonic()
        active = self.queue.active()
        dropped = [campaign for campaign in self.agendas if active.get(campaign) != "running"]
        for campaign in dropped:
            del self.agendas[campaign]
        for campaign in active:
            if campaign not in self.agendas:
                self._admit(campaign)
        if dropped:
            for key, attempt in self._attempts.items():
                if not attempt.stopped and not self._wanting(key):
                    attempt.stopped = Failure("stopped", "No campaign wants it.")
                    self.pool.stop(key)

    def _admit(self, campaign: str) -> None:
        if admitted := self.queue.admit(campaign):
            self.expect()
            agenda = self.agendas[campaign] = CampaignState(*admitted)
            found = cached(self.queue.database, agenda.open)
            for key, receipt in found.items():
                self._finish(agenda, key, receipt, attempts=0)
            agenda.start_clock()
            self._log(agenda, f"running {len(agenda.open)} steps; {len(found)} came from the cache")
            if agenda.mismatch:
                self._log(
                    agenda, f"There is {agenda.mismatch} where it was planned. Nothing will be cached.", "warning"
                )

    def _dispatch(self) -> None:
        """Higher priority first; among equals, the campaign with the fewest steps running."""
        line = list(self.agendas.values())
        while line:
            agenda = min(line, key=lambda each: (-each.priority, each.running, each.turn))
            room = agenda.running < (agenda.execution["workers"] or 2**31)
            assignment = agenda.next_ready(self._attempts) if room else None
            if assignment and self.pool.start(assignment):
                self._attempts[assignment.key] = _Attempt(agenda, time.monotonic())
                agenda.running += 1
                agenda.turn = next(self._turns)
            else:
                line.remove(agenda)

    def _land(self, key: str, result: StepResult | Failure) -> None:
        attempt = self._attempts.pop(key, None)
        if attempt is None:
            return
        attempt.starter.running -= 1
        if isinstance(result, StepResult):
            for agenda in self._wanting(key):
                step = agenda.open[key]
                flawed = result.flawed or bool(agenda.mismatch) or not agenda.flawed.isdisjoint(step["job"]["reads"])
                self._finish(agenda, key, dataclasses.replace(result, flawed=flawed), step["attempts"] + 1)
                if result.seconds >= 1:
                    self._log(agenda, f"{step['title']}: done in {result.seconds:.1f} s")
            return
        failure = attempt.stopped or result
        for agenda in self._wanting(key):
            step = agenda.open[key]
            if failure.kind == "stopped":  # Its campaign was cancelled, but another wants it now.
                agenda.offer(key)
                continue
            step["attempts"] += 1
            step[failure.kind] = step.get(failure.kind, 0) + 1
            if step[failure.kind] < self._limits[failure.kind] and step["attempts"] < self._limits["lost"]:
                self._changes.steps.append((agenda.id, key, step["attempts"], None))
                self._log(agenda, f"{step['title']}: trying again. {failure.message}", "warning")
                agenda.offer(key)
            else:
                self._fail(agenda, key, failure.message)

    def _finish(self, agenda: CampaignState, key: str, receipt: StepResult, attempts: int) -> None:
        agenda.finish(key, receipt)
        self._changes.steps.append((agenda.id, key, attempts, receipt))
        for cell in agenda.cells.get(key, ()):
            self._changes.cells.append((agenda.id, cell, receipt.summary or "Its last step returned no summary."))
            agenda.failed |= receipt.summary is None

    def _fail(self, agenda: CampaignState, key: str, why: str) -> None:
        error = f"{agenda.open[key]['title']}: {why}"
        self._log(agenda, error, "error")
        for step in agenda.fail(key):
            self._changes.steps.append((agenda.id, step["key"], step["attempts"], error))
            self._changes.cells += [(agenda.id, cell, error) for cell in agenda.cells.get(step["key"], ())]

    def _commit(self) -> None:
        due = time.monotonic() - self._reported >= _REPORT_SECONDS
        if due:
            self._reported = time.monotonic()
            self._enforce_deadlines()
        elif not self._changes and all(agenda.open for agenda in self.agendas.values()):
            return
        fractions = {key: attempt.fraction for key, attempt in self._attempts.items()} if due else {}
        for agenda in list(self.agendas.values()):
            if due or not agenda.open:
                self._changes.campaigns[agenda.id] = agenda.progress(fractions)
            if not agenda.open:
                self._log(agenda, "failed" if agenda.failed else "done")
                del self.agendas[agenda.id]
        report = {**self.pool.describe(), "versions": versions.installed()} if due else None
        self.queue.commit(self._changes, report)
        self._changes = Changes()

    def _enforce_deadlines(self) -> None:
        now = time.monotonic()
        for key, attempt in self._attempts.items():
            deadline = attempt.starter.execution["deadline"]
            if not attempt.stopped and now - attempt.heard > deadline:
                attempt.stopped = Failure("hung", f"It made no progress for {deadline:g} s (`execution.deadline`).")
                self.pool.stop(key, force=True)
        for agenda in self.agendas.values():
            # The only node that could run it may have died since it was accepted. It gets a while to return.
            refusal = self.pool.refusal(agenda.execution)
            if refusal and not agenda.unplaceable_since:
                self._log(agenda, f"{refusal} Waiting for one to join.", "warning")
            agenda.unplaceable_since = (agenda.unplaceable_since or now) if refusal else None
            while refusal and agenda.open and now - (agenda.unplaceable_since or now) > _UNPLACEABLE_SECONDS:
                self._fail(agenda, next(iter(agenda.open)), refusal)

    def _wanting(self, key: str) -> list[CampaignState]:
        return [agenda for agenda in self.agendas.values() if key in agenda.open]

    def _log(self, agenda: CampaignState, message: str, level: str = "info") -> None:
        self._changes.logs.append((agenda.id, level, message))
