"""The supervisor's part in searches: keeping an actor alive for each that is in the queue."""

import contextlib
import functools
import threading
from collections import Counter

from quintain.cluster.detached_calls import DetachedCalls
from quintain.db import searches
from quintain.db.database import Database
from quintain.db.leases import CLUSTER
from quintain.db.outages import Unavailable
from quintain.jobs.search.trial_runner import TrialRunner
from quintain.jobs.settings import Settings


def _run(settings: Settings, search: str) -> None:
    from quintain.jobs.search.controller import run_search  # It imports SciPy, which the supervisor can do without.

    run_search(TrialRunner(settings, search, CLUSTER))


def supervise_searches(settings: Settings, database: Database, over: threading.Event) -> None:
    calls = DetachedCalls()
    deaths: Counter[str] = Counter()
    try:
        while not over.wait(0.2):
            with contextlib.suppress(Unavailable):
                for search, error in calls.ended():
                    deaths[search] += bool(error)
                    if deaths[search] >= settings.attempts:
                        del deaths[search]
                        searches.end(database, search, "failed", f"The search kept dying. {error}")
                    elif error:
                        searches.note(database, search, f"Restarting the search. {error}")
                for search in searches.live(database, CLUSTER):
                    calls.ensure(search, functools.partial(_run, settings, search))
    finally:
        calls.close()
