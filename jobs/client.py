"""The Python client. The command line is a thin layer over it."""

import contextlib
import functools
import secrets
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from quintain.core.errors import QuintainError
from quintain.core.submission import Submission
from quintain.core.work import Json
from quintain.db import campaigns, leases, request_counts, results, searches
from quintain.db.campaigns import Status
from quintain.db.database import Database
from quintain.db.outages import Unavailable, retrying
from quintain.db.schema import ACTIVE, SEARCH
from quintain.jobs import export
from quintain.jobs.history import History
from quintain.jobs.planning.document import JobFile, Source, write_yaml
from quintain.jobs.runtime.deployment import Deployment
from quintain.jobs.runtime.following import follow, reaching, what_becomes_of
from quintain.jobs.settings import Settings

if TYPE_CHECKING:  # A client that only follows or reads campaigns does without them.
    from quintain.core.campaign import Execution
    from quintain.core.plan import Plan, Shipped
    from quintain.jobs.planning.reuse import Reuse
    from quintain.jobs.runtime.executors import Executor, InlineExecutor

Rows = list[Json]
Overrides = Mapping[str, Any] | None
Watcher = Callable[[Status], None] | None
"""Called with a campaign's status, at least once a second."""


class Client(History):
    """A workspace and its cluster. Keywords override the environment: `Client(home=..., executor="inline")`."""

    def __init__(self, **settings: Any) -> None:
        self.settings = Settings.load(**settings)
        self.database = Database.open(self.settings.db_url)
        self.cluster = Deployment(self.settings, self.database)
        self._inline = self.settings.executor == "inline"

    @functools.cached_property
    def _here(self) -> "InlineExecutor":
        from quintain.jobs.runtime.executors import InlineExecutor

        return InlineExecutor(self.settings, self.database)

    @functools.cached_property
    def _executor(self) -> "Executor":
        from quintain.jobs.runtime.executors import RayExecutor

        return self._here if self._inline else RayExecutor(self.cluster)

    def plan(self, source: Source, overrides: Overrides = None) -> Json:
        """Check a campaign and say what it would take, without running anything."""
        from quintain.jobs.planning.request_bounds import request_bounds

        plan = self._plan(_campaign(source, overrides), {}, _submission(), start=False)
        reuse = self._reuse(plan)
        found = reuse.cached
        return {
            "name": plan.name,
            "family": plan.family,
            "cells": [
                {**cell["coordinates"], "knowledge": cell["knowledge"], "cached": cell["summary_key"] in found}
                for cell in plan.cells
            ],
            "steps": len(plan.steps),
            "cached_steps": len(found),
            "estimated_seconds": plan.seconds(found),
            "requests": request_bounds(plan, request_counts.sent(self.artifacts, plan.submission.id)),
            "notes": list(plan.notes),
            "reasons": reuse.reasons(plan, self.database, self.artifacts),
        }

    def submit(self, source: Source, overrides: Overrides = None, fresh: bool = False) -> "Handle":
        """Queue a campaign or a search, and return at once. A local cluster runs until the queue is empty."""
        if self._inline:
            raise QuintainError("The inline executor runs only while you wait. Use `run`, or the Ray executor.")
        with self._session():
            if JobFile.load(source).is_search:
                return self._enqueue_search(source, overrides, fresh)
            plan = self._plan(_campaign(source, overrides), {}, _submission(fresh))
            return self._enqueue(plan, self._reuse(plan), self._executor)

    def run(
        self,
        source: Source,
        overrides: Overrides = None,
        watch: Watcher = None,
        wait_for_mlflow: bool = True,
        fresh: bool = False,
    ) -> "Handle":
        """Run a campaign to its end. An interrupt cancels it; what had finished is kept.

        With `fresh`, here and in `submit` and `search`, every step runs and its result replaces the cache's.
        """
        with self._session():
            plan = self._plan(_campaign(source, overrides), {}, _submission(fresh))
            reuse = self._reuse(plan)
            needless = retrying(self.cluster.absent) and len(reuse.cached) == len(plan.steps)
            executor = self._here if needless else self._executor  # Reading the cache needs no cluster.
            handle = self._enqueue(plan, reuse, executor)
            self._run_to_end(handle.id, executor, watch, wait_for_mlflow)
        return handle

    def search(
        self, source: Source, overrides: Overrides = None, watch: Watcher = None, fresh: bool = False
    ) -> "Handle":
        """Run a search to its end. An interrupt cancels it; `resume` continues from its finished trials."""
        with self._session():
            handle = self._enqueue_search(source, overrides, fresh)
            self._run_to_end(handle.id, self._executor, watch)
        return handle

    def findings(self, search: str) -> Json:
        """A search's `trials` so far, and at its end the `best`, the `front`, the `test` and the `verdict`."""
        status = self.status(search)
        if status["family"] != SEARCH:
            raise QuintainError(f"{status['id']} is a campaign, not a search.")
        return searches.report(self.database, status["id"])

    def write_winner(self, search: str, path: str | Path | None = None) -> Path:
        """Write a search's winner as a campaign file, by default under `winners` in the workspace."""
        found = self.findings(search)
        if not found["best"]:
            raise QuintainError(f"{found['id']} has no winner.")
        path = Path(path or self.settings.home / "winners" / f"{found['id']}.yaml")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_yaml(found["campaign"], path)
        return path

    def resume(self, campaign: str, watch: Watcher = None) -> "Handle":
        """Continue a cancelled, failed or stranded campaign. Only the inline executor waits for its end."""
        status = self.status(campaign)
        campaign = status["id"]
        if status["state"] != "done":
            with self._session():
                self._executor.confirm()
                self._executor.apply_environment(campaigns.submission_of(self.database, campaign))
                if self._inline or status["state"] not in ACTIVE or status["queue"] != leases.CLUSTER:
                    campaigns.resume(self.database, campaign, self._executor.queue(campaign))
                if self._inline:
                    self._run_to_end(campaign, self._executor, watch)
        return Handle(self, campaign)

    def wait(self, campaign: str, timeout: float | None = None, watch: Watcher = None) -> Status:
        """The campaign's status once it is done, failed or cancelled. It waits out an outage of the database."""
        for status in self._following(campaign, lambda _: time.sleep(0.1), timeout):
            if watch:
                watch(status)
        return status

    def cancel(self, campaign: str) -> Status:
        campaigns.cancel(self.database, self._id(campaign))
        return self.status(campaign)

    def status(self, campaign: str) -> Status:
        [status] = campaigns.statuses(self.database, campaign) or campaigns.statuses(self.database, self._id(campaign))
        return status

    def list(self, active: bool = False, limit: int | None = None) -> pa.Table:
        """Campaigns, newest first."""
        return pa.Table.from_pylist(campaigns.statuses(self.database, active=active, limit=limit))

    def logs(self, campaign: str, after: int = 0) -> pa.Table:
        return pa.Table.from_pylist(campaigns.messages(self.database, self._id(campaign), after))

    def results(self, campaign: str, samples: bool = False) -> pa.Table:
        """The metrics of the finished cells, the per-sample rows of the finished shards, or a search's trials."""
        status = self.status(campaign)
        if status["family"] == SEARCH:
            return export.table_of(searches.trial_rows(self.database, status["id"]), searches.COLUMNS)
        if samples:
            tables = [*results.shard_tables(self.database, self.artifacts, status["id"], "samples")]
            return pa.concat_tables(tables, promote_options="permissive") if tables else pa.table({})
        return export.table_of(results.metric_rows(self.database, status["id"]))

    def requests(self, campaign: str) -> dict[str, int]:
        """The requests that a campaign, or a search with all its trials, has sent so far, by URL."""
        return request_counts.sent(self.artifacts, campaigns.submission_of(self.database, self._id(campaign)))

    def examples(self, campaign: str) -> Iterator[pa.Table]:
        """The adversarial examples that the judge saw, a shard at a time, since they may not fit in memory."""
        return results.shard_tables(self.database, self.artifacts, self._id(campaign), "examples")

    def write_examples(self, campaign: str, folder: str | Path) -> pa.Table:
        """Write the successful examples as image files in a new folder, and return their index."""
        from quintain.jobs.output import examples

        return examples.write(self.database, self.artifacts, self._id(campaign), Path(folder))

    def cells(self, campaign: str) -> Rows:
        """Each cell's coordinates, state, settings, metrics, curves, warnings and error."""
        return results.cells_of(self.database, self._id(campaign))

    @staticmethod
    def methods(name: str | None = None) -> Rows:
        """Everything registered, with its settings and citation."""
        from quintain.jobs.planning.catalogue import catalogue

        return catalogue(name)

    @contextlib.contextmanager
    def _session(self) -> Iterator[None]:
        """For whatever gives the cluster work. A full disk is refused before anything starts."""
        with self.cluster.session():
            self.database.fill_reserve()
            yield

    def _reuse(self, plan: "Plan") -> "Reuse":
        from quintain.jobs.planning.reuse import Reuse

        return retrying(lambda: Reuse.of(plan, self.database, self.artifacts))

    def _enqueue(self, plan: "Plan", reuse: "Reuse", executor: "Executor") -> "Handle":
        campaign = self._new_job(plan.execution, plan.submission, executor)
        queue = executor.queue(campaign)
        return self._once(
            campaign, lambda: campaigns.enqueue(self.database, campaign, reuse.repair(plan, self.database), queue)
        )

    def _enqueue_search(self, source: Source, overrides: Overrides, fresh: bool) -> "Handle":
        from quintain.jobs.search.submission import prepare

        plan = functools.partial(self._plan, submission=_submission(fresh))
        job, config, inherited = retrying(lambda: prepare(source, overrides or {}, plan, self.database))
        search = self._new_job(config.execution, config.submission, self._executor)
        queue = self._executor.queue(search)
        return self._once(search, lambda: searches.enqueue(self.database, search, job, config.dump(), inherited, queue))

    def _once(self, job: str, enqueue: Callable[[], object]) -> "Handle":
        """Queue a job through an outage, which may have swallowed no more than the answer to the commit."""
        retrying(lambda: campaigns.statuses(self.database, job) or enqueue())
        return Handle(self, job)

    def _new_job(self, execution: "Execution", submission: Submission, executor: "Executor") -> str:
        """An id for a campaign or a search, once it is known that some node can run it."""
        if refusal := retrying(lambda: executor.refusal(execution)):
            raise QuintainError(f"execution: {refusal}")
        executor.apply_environment(submission.id)
        self._enrol()
        return campaigns.new_id()

    def _plan(self, document: JobFile, files: "Shipped", submission: Submission, start: bool = True) -> "Plan":
        """The supervisor's planner has torch loaded already. Without one this process plans, so that a mistake
        is reported before anything starts.
        """
        from quintain.jobs.planning.input_cache import InputCache
        from quintain.jobs.planning.negotiation import negotiate

        inputs = InputCache(self.artifacts, self.settings.home)

        def ask() -> "Plan":
            here = self._inline or self.cluster.absent() or not (start or self.cluster.supervisor())
            return negotiate(document, files, submission, inputs, self._here if here else self._executor, self._here)

        return retrying(ask)

    def _following(
        self, campaign: str, tick: Callable[[Status], None], timeout: float | None = None
    ) -> Iterator[Status]:
        status = reaching(campaign, lambda: self.status(campaign), timeout)
        yield from follow(self.database, status, tick, timeout)

    def _run_to_end(self, campaign: str, executor: "Executor", watch: Watcher, wait_for_mlflow: bool = True) -> None:
        try:
            with executor.running(campaign) as tick:
                if executor is self._here and retrying(lambda: self.status(campaign))["family"] == SEARCH:
                    self._search_here(campaign, tick, watch)
                for status in self._following(campaign, tick):
                    if watch:
                        watch(status)
        except KeyboardInterrupt:
            try:
                campaigns.cancel(self.database, campaign)
            except Unavailable as error:
                fate = what_becomes_of(campaign, executor.queue(campaign))
                raise type(error)(f"{error}\nIt could not be cancelled. {fate}") from None
            raise
        with contextlib.suppress(Unavailable):  # The outbox keeps.
            executor.mirror(campaign, wait_for_mlflow)

    def _search_here(self, search: str, tick: Callable[[Status], None], watch: Watcher) -> None:
        from quintain.jobs.search.controller import run_search
        from quintain.jobs.search.trial_runner import TrialRunner

        def watched(status: Status) -> None:
            tick(status)
            if watch:
                watch(self.status(search))

        run_search(TrialRunner(self.settings, search, self._here.queue(search), self._here.plan, watched))


def _submission(fresh: bool = False) -> Submission:
    return Submission(secrets.token_hex(8), fresh)


def _campaign(source: Source, overrides: Overrides) -> JobFile:
    document = JobFile.load(source, overrides)
    if document.is_search:
        raise QuintainError(f"{document.origin} is a search. Use `quintain search` or `quintain submit`.")
    return document


class Handle:
    """A submitted campaign. `await handle` gives its metrics."""

    def __init__(self, client: Client, campaign: str) -> None:
        self.client, self.id = client, campaign

    def __repr__(self) -> str:
        return f"Handle({self.id!r})"

    def status(self) -> Status:
        return self.client.status(self.id)

    def wait(self, timeout: float | None = None) -> Status:
        return self.client.wait(self.id, timeout)

    def cancel(self) -> Status:
        return self.client.cancel(self.id)

    def resume(self) -> "Handle":
        return self.client.resume(self.id)

    def logs(self) -> pa.Table:
        return self.client.logs(self.id)

    def results(self, samples: bool = False) -> pa.Table:
        return self.client.results(self.id, samples)

    def findings(self) -> Json:
        return self.client.findings(self.id)

    def __await__(self) -> Generator[Any, None, pa.Table]:
        return self._finished().__await__()

    async def _finished(self) -> pa.Table:
        import asyncio

        following = self.client._following(self.id, lambda _: None)
        while (state := (await asyncio.to_thread(next, following))["state"]) in ACTIVE:
            await asyncio.sleep(0.1)
        if state != "done":
            raise QuintainError(f"{self.id} ended as {state}. Its logs say why, and `results` has what finished.")
        return await asyncio.to_thread(self.results)
