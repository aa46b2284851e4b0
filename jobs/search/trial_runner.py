"""Running one set of settings as an ordinary campaign, so that trials share hosts and the step cache."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

from quintain.core.errors import QuintainError
from quintain.core.files import digest
from quintain.core.work import Json
from quintain.db import campaigns, requests, results, searches
from quintain.db.artifacts import Artifacts
from quintain.db.database import Database, Unavailable
from quintain.db.schema import ACTIVE
from quintain.jobs.planning.document import overridden
from quintain.jobs.search import measuring
from quintain.jobs.search.spec import Search
from quintain.jobs.settings import Settings


class Halted(Exception):
    """The search was cancelled, or another process has taken it over."""


class Refused(QuintainError):
    """The campaign does not accept these settings."""


def _pause(status: Json) -> None:
    time.sleep(min(0.5, max(0.03, (status["eta"] or 0) / 20)))


@dataclass
class TrialRunner:
    settings: Settings
    id: str
    queue: str
    ask: Callable[[Json], Json] | None = None
    """A planner in this process. By default the supervisor's is asked."""
    turn: Callable[[Json], None] = _pause
    """What to do between looks at a running campaign."""

    @functools.cached_property
    def database(self) -> Database:
        return Database.open(self.settings.db_url)

    @functools.cached_property
    def brief(self) -> Json:
        """What `submission.prepare` stored."""
        return searches.brief(self.database, self.id)

    @functools.cached_property
    def search(self) -> Search:
        return Search(**self.brief["search"])

    def check(self) -> None:
        if not searches.is_live(self.database, self.id, self.queue):
            raise Halted

    def plan(self, params: Json, part: str, size: int | None = None) -> Json:
        changes = {**params, "data.part": part, **({self.brief["size_key"]: size} if size else {})}
        question = {"document": overridden(self.brief["campaign"], changes), "files": self.brief["files"]}
        reply = self.ask(question) if self.ask else requests.call(self.database, question, self.check)
        if "plan" not in reply:
            raise Refused(reply.get("error") or f"{reply['wanted'][0]} was not shipped with the search.")
        return dict(reply["plan"])

    def start(self, plan: Json, role: str, params: Json) -> str:
        """Queue a plan. Its id follows from its role and settings, so a search that restarts finds it again."""
        campaign = "c" + digest([self.id, role, params])[:10]
        self.check()
        if not (earlier := campaigns.statuses(self.database, campaign)):
            named = {**plan, "name": f"{self.search.name}: {role}", "priority": self.brief["priority"]}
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
            self.turn(status)
        cells = results.cells_of(self.database, campaign)
        scores = results.scores(self.database, Artifacts(self.settings.artifacts), campaign)
        return [{**cell, "scores": scores.get(cell["summary_key"], {})} for cell in cells]

    def start_stage(self, trial: Json) -> Json:
        """Queue a trial's next stage on the validation data."""
        size = self.brief["sizes"][len(trial["stages"])]
        plan = measuring.narrowed(self.plan(trial["params"], "validation", size), self.search)
        role = f"trial {trial['number']}" + (f", {size} samples" if size else "")
        return {"number": trial["number"], "size": size, "campaign": self.start(plan, role, trial["params"])}

    def measure(self, run: Json) -> Json:
        """Wait for a stage and read its values. It returns errors, since Tune would retry them."""
        try:
            values = measuring.values_of(self.search, self.finish(run["campaign"]))
        except Halted:
            return {"halted": True}
        except Unavailable:
            raise
        except QuintainError as error:
            return {"error": str(error), "fatal": isinstance(error, measuring.NoSuchMetric)}
        stage = {"size": run["size"], "campaign": run["campaign"], "values": values}
        return {"stage": {**stage, "feasible": not self.search.excess(stage)}}
