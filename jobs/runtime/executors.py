"""The two ways in which a client gets a campaign planned and run."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator

from quintain.cluster.inline import InlinePool
from quintain.core import versions
from quintain.core.campaign import Execution
from quintain.core.errors import QuintainError
from quintain.core.plan import PlanReply, PlanRequest
from quintain.core.work import Runner
from quintain.db import leases, requests
from quintain.db.campaigns import Status
from quintain.db.database import Database
from quintain.db.outages import retrying
from quintain.jobs.runtime import mirroring
from quintain.jobs.runtime.deployment import Deployment
from quintain.jobs.runtime.supervisor import Supervisor
from quintain.jobs.runtime.worker_config import WorkerConfig
from quintain.jobs.settings import Settings


class RayExecutor:
    """The cluster's supervisor does the work. This process imports neither Ray nor torch."""

    def __init__(self, cluster: Deployment) -> None:
        self._cluster, self._database = cluster, cluster.database

    def queue(self, campaign: str) -> str:
        return leases.CLUSTER

    def _await_supervisor(self) -> None:
        while not (supervisor := self._cluster.ensure()):
            time.sleep(0.05)
        if difference := versions.mismatch({"quintain": versions.quintain()}, supervisor["report"]["versions"]):
            raise QuintainError(
                f"There is {difference} on the cluster. Install one version everywhere, "
                "then restart with `quintain cluster down` and `quintain cluster up`."
            )

    def confirm(self) -> None:
        """Wait for a supervisor that answers. A lease alone may be that of a cluster that has just died."""
        self.refusal(Execution())

    def sees_files(self) -> bool:
        """Whether its planner is on this machine."""
        self._await_supervisor()
        return self._cluster.is_local()

    def apply_environment(self, submission: str) -> None:
        self._cluster.hand_over_environment(submission)

    def plan(self, request: PlanRequest) -> PlanReply:
        self._await_supervisor()
        self.apply_environment(request.submission.id)
        return PlanReply(**requests.call(self._database, request.dump(), self._cluster.ensure))

    def refusal(self, execution: Execution) -> str | None:
        """Why no node could run a campaign placed like this."""
        self._await_supervisor()
        return PlanReply(**requests.call(self._database, {"execution": execution.dump()}, self._cluster.ensure)).error

    @contextlib.contextmanager
    def running(self, campaign: str) -> Iterator[Callable[[Status], None]]:
        """Yields what to call with the running campaign's status, between looks at it."""
        began = time.monotonic()

        def tick(status: Status) -> None:
            if not self._cluster.settings.ray_address:  # A remote cluster restarts its own supervisor.
                self._cluster.ensure()
            # Looking costs CPU that a local cluster's steps could use, so look often only near the start and the end.
            time.sleep(min(1, max(0.005, min(status["eta"] or 1, time.monotonic() - began) / 20)))

        yield tick

    def mirror(self, campaign: str, wait: bool) -> None:
        """See that MLflow hears of a finished campaign."""
        if wait:
            mirroring.wait(self._database, self._cluster.settings, campaign)


class InlineExecutor:
    """This process does the work, under a lease of the campaign's own, so a cluster may be up beside it."""

    def __init__(self, settings: Settings, database: Database) -> None:
        self._settings, self._database = settings, database

    @functools.cached_property
    def runner(self) -> Runner:
        return WorkerConfig.of(self._settings)(1.0)

    def queue(self, campaign: str) -> str:
        return f"inline:{campaign}"

    def confirm(self) -> None:
        """This process is the supervisor."""

    def sees_files(self) -> bool:
        return True

    def apply_environment(self, submission: str) -> None:
        """It is this process's own."""

    def plan(self, request: PlanRequest) -> PlanReply:
        return self.runner.plan(request)

    def refusal(self, execution: Execution) -> str | None:
        return InlinePool(self.runner).refusal(execution)

    @contextlib.contextmanager
    def running(self, campaign: str) -> Iterator[Callable[[Status], None]]:
        pool = InlinePool(self.runner)
        # Every inline run of a campaign is one owner, so a newer run takes over and the older is shut out.
        lease = retrying(lambda: leases.Lease.take(self._database, self.queue(campaign), "inline"))
        assert lease
        supervisor = Supervisor(lease, pool, self._settings.attempts)

        def tick(_: Status) -> None:
            supervisor.tick()
            if supervisor.outage:  # The database may still be readable, so the client would not notice by itself.
                raise supervisor.outage

        try:
            yield tick
        except leases.LeaseLost:
            raise QuintainError(f"Another process has taken over {campaign}.") from None
        finally:
            pool.close()
            lease.release()

    def mirror(self, campaign: str, wait: bool) -> None:
        if wait:
            mirroring.send(self._database, self._settings, campaign)
        else:
            mirroring.send_later(self._database, self._settings)


Executor = RayExecutor | InlineExecutor
