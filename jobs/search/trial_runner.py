"""Running one set of settings as an ordinary campaign, so that trials share hosts and the step cache."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypedDict

from quintain.core.errors import QuintainError
from quintain.core.files import digest
from quintain.core.plan import Plan, PlanReply, PlanRequest, Shipped
from quintain.core.work import Json
from quintain.db import campaigns, requests, results, searches
from quintain.db.artifacts import Artifacts
from quintain.db.campaigns import Status
from quintain.db.database import Database
from quintain.db.outages import Unavailable, retrying
from quintain.db.schema import ACTIVE
from quintain.db.searches import Stage, Trial
from quintain.jobs.planning.document import overridden
from quintain.jobs.planning.input_cache import InputCache
from quintain.jobs.planning.reuse import Reuse
from quintain.jobs.planning.shipping import ship_images
from quintain.jobs.search import measuring
from quintain.jobs.search.spec import Search, SearchConfig
from quintain.jobs.settings import Settings


class Halted(Exception):
    """The search was cancelled, or another process has taken it over."""


class Refused(QuintainError):
    """The campaign does not accept these settings."""


class Run(TypedDict):
    """One stage of one trial, as it travels through Tune."""

    number: int
    size: int | None
    campaign: str


class Measurement(TypedDict, total=False):
    stage: Stage
    error: str
    fatal: bool
    """The error would be that of every trial."""
    halted: bool


def _pause(status: Status) -> None:
    time.sleep(min(0.5, max(0.03, (status["eta"] or 0) / 20)))


@dataclass
class TrialRunner:
    settings: Settings
    id: str
    queue: str
    planner: Callable[[PlanRequest], PlanReply] | None = None
    """A planner in this process. By default the supervisor's is asked."""
    tick: Callable[[Status], None] = _pause
    """What to do between looks at a running campaign."""

    @functools.cached_property
    def database(self) -> Database:
        return Database.open(self.settings.db_url)

    @functools.cached_property
    def config(self) -> SearchConfig:
        return SearchConfig(**searches.config_of(self.database, self.id))

    @property
    def search(self) -> Search:
        return self.config.search

    def check(self) -> None:
        if not searches.is_live(self.database, self.id, self.queue):
            raise Halted

    def plan(self, params: Json, part: str, size: int | None = None) -> Plan:
        changes = {**params, "data.part": part, **({self.config.size_key: size} if size else {})}
        document = overridden(self.config.campaign, changes)
        files = dict(self.config.files)
        while (reply := self._ask(document, files)).images:  # These settings read images that no others did.
            try:
                ship_images(reply.images, files, InputCache(Artifacts(self.settings.artifacts), self.settings.home))
            except QuintainError as error:
                raise Refused(str(error)) from error
        if reply.plan is None:
            raise Refused(reply.error or f"{reply.wanted[0]} was not shipped with the search.")
        return reply.plan

    def _ask(self, document: Json, files: Shipped) -> PlanReply:
        request = PlanRequest(document=document, files=files, submission=self.config.submission)
        if self.planner:
            return self.planner(request)
        return PlanReply(**requests.call(self.database, request.dump(), self.check))

    def start(self, plan: Plan, role: str, params: Json) -> str:
        """Queue a plan. Its id follows from its role and settings, so a search that restarts finds it again."""
        campaign = "c" + digest([self.id, role, params])[:10]
        self.check()
        if not (earlier := campaigns.statuses(self.database, campaign)):
            named = plan.replace(name=f"{self.search.name}: {role}", priority=self.config.priority)
            named = Reuse.of(named, self.database, Artifacts(self.settings.artifacts)).repair(named, self.database)
            campaigns.enqueue(self.database, campaign, named, self.queue, self.id)
        elif earlier[0]["state"] == "failed":
            campaigns.resume(self.database, campaign, self.queue)
        return campaign

    def finish(self, campaign: str) -> list[Json]:
        """Wait for a campaign's end, and return its cells with their per-sample scores."""
        while (status := campaigns.statuses(self.database, campaign)[0])["state"] not in ("done", "failed"):
            try:
                self.check()
            except Halted:
                if status["queue"] == self.queue:  # It may have been queued just after the search was cancelled.
                    campaigns.cancel(self.database, campaign)
                raise
            if status["state"] not in ACTIVE or status["queue"] != self.queue:
                campaigns.resume(self.database, campaign, self.queue)
            self.tick(status)
        if status["state"] == "failed":
            self.check()  # A full disk ends the search too, and says nothing of these settings.
        cells = results.cells_of(self.database, campaign)
        scores = results.scores(self.database, Artifacts(self.settings.artifacts), campaign)
        return [{**cell, "scores": scores.get(cell["summary_key"], {})} for cell in cells]

    def start_stage(self, trial: Trial) -> Run:
        """Queue a trial's next stage on the validation data."""
        size = self.config.sizes[len(trial.stages)]
        plan = measuring.narrowed(self.plan(trial.params, "validation", size), self.search)
        role = f"trial {trial.number}" + (f", {size} samples" if size else "")
        return {"number": trial.number, "size": size, "campaign": self.start(plan, role, trial.params)}

    def measure(self, run: Run) -> Measurement:
        """Wait for a stage and read its values. It returns errors, since Tune would retry them."""
        try:
            cells = retrying(lambda: self.finish(run["campaign"]))
            values, doubts = measuring.values_of(self.search, cells), measuring.doubts_of(self.search, cells)
        except Halted:
            return {"halted": True}
        except Unavailable:
            raise
        except QuintainError as error:
            return {"error": str(error), "fatal": isinstance(error, measuring.NoSuchMetric)}
        feasible = not self.search.excess(values)
        return {
            "stage": Stage(size=run["size"], campaign=run["campaign"], values=values, feasible=feasible, doubts=doubts)
        }
