import pytest
from engine_kit import HandPool, plan, step_result, until

from quintain.core.work import Failure
from quintain.db import campaigns, queue, results
from quintain.db.leases import Lease, LeaseLost
from quintain.jobs.runtime.supervisor import Supervisor


class Rig:
    def __init__(self, database, slots=2):
        self.database, self.pool = database, HandPool(slots)
        self.supervisor = Supervisor(Lease.take(database, "cluster", "test"), self.pool, attempts=3)

    def submit(self, steps, **keys):
        campaign = campaigns.new_id()
        campaigns.enqueue(self.database, campaign, plan(steps, **keys), "cluster")
        self.supervisor.tick()
        return campaign

    def end(self, key, result=None):
        self.pool.end(key, result)
        self.supervisor.tick()

    def drain(self):
        while self.pool.running:
            self.end(self.pool.running[0])

    def state(self, campaign):
        return campaigns.statuses(self.database, campaign)[0]["state"]

    def cells(self, campaign):
        return {cell["coordinates"]["attack"]: cell for cell in results.cells_of(self.database, campaign)}


@pytest.fixture
def rig(database):
    return Rig(database)


def flat(prefix, count):
    return {f"{prefix}{index}": [] for index in range(count)}


def test_steps_wait_for_what_they_read_and_cells_appear_as_they_finish(rig):
    campaign = rig.submit({"train": [], "a": ["train"], "b": ["train"]})
    assert rig.pool.started == ["train"]
    rig.end("train")
    rig.end("b", step_result(0.7))
    assert [(row["attack"], row["value"]) for row in results.metric_rows(rig.database, campaign)] == [("b", 0.7)]
    assert rig.state(campaign) == "running"
    rig.end("a")
    assert rig.state(campaign) == "done"


def test_a_step_goes_on_without_an_optional_result_and_is_redone_on_resuming(rig):
    steps = {"a": [], "b": [], "worst": ["a", "b"], "of b": ["b"]}
    campaign = rig.submit({key: steps[key] for key in ("a", "b", "worst")}, optional=["b"])
    rig.end("b", Failure("mistake", "it broke"))
    assert rig.pool.running == ["a"]
    rig.end("a")
    other = rig.submit(steps, optional=["b"])
    rig.end("worst", step_result(0.9))
    assert (rig.state(campaign), rig.cells(campaign)["worst"]["metrics"][0]["value"]) == ("failed", 0.9)
    assert rig.cells(other)["worst"]["state"] == "pending" and not queue.cached(rig.database, ["worst"])
    rig.drain()
    campaigns.resume(rig.database, campaign, "cluster")
    until(lambda: rig.supervisor.tick() or rig.state(campaign) == "done")
    assert [row["value"] for row in results.metric_rows(rig.database, campaign)] == [0.5]


def test_common_steps_run_once_whether_running_or_cached(rig):
    first, second = rig.submit({"train": [], "a": ["train"]}), rig.submit({"train": [], "b": ["train"]})
    rig.drain()
    third = rig.submit({"train": [], "a": ["train"], "b": ["train"]})
    assert sorted(rig.pool.started) == ["a", "b", "train"]
    assert [rig.state(campaign) for campaign in (first, second, third)] == ["done"] * 3
    assert len(results.metric_rows(rig.database, third)) == 2


def test_a_small_campaign_is_not_stuck_behind_a_large_one(rig):
    large, small = rig.submit(flat("large", 50)), rig.submit(flat("small", 2))
    for _ in range(6):
        rig.end(rig.pool.running[0])
    assert (rig.state(small), rig.state(large)) == ("done", "running")


def test_a_higher_priority_takes_every_free_slot(rig):
    rig.submit(flat("low", 9))
    rig.submit(flat("high", 4), priority=1)
    rig.drain()
    assert rig.pool.started[2:6] == ["high0", "high1", "high2", "high3"]


@pytest.mark.parametrize(("workers", "backlogs"), [(None, [5, 4, 3]), (4, [4, 3, 2])])
def test_the_pool_is_told_how_many_steps_could_start(rig, monkeypatch, workers, backlogs):
    told, start = [], rig.pool.start
    monkeypatch.setattr(rig.pool, "start", lambda step: told.append(step.backlog) or start(step))
    rig.submit({**flat("a", 5), "later": ["a0"]}, workers=workers)
    assert told == backlogs


def test_workers_caps_a_campaign(rig):
    rig.submit(flat("a", 5), workers=1)
    assert rig.pool.running == ["a0"]


@pytest.mark.parametrize(("kind", "attempts"), [("mistake", 1), ("crash", 2), ("lost", 3)])
def test_retries_are_bounded_and_other_cells_finish(rig, kind, attempts):
    campaign = rig.submit({"bad": [], "a": ["bad"], "b": []})
    while "bad" in rig.pool.running:
        rig.end("bad", Failure(kind, "Traceback \0 at s3://me:hunter2@bucket"))
    rig.drain()
    cells = rig.cells(campaign)
    assert rig.pool.started.count("bad") == attempts
    assert (rig.state(campaign), cells["a"]["state"], cells["b"]["state"]) == ("failed", "failed", "done")
    assert cells["a"]["error"] == "bad: Traceback  at s3://me:***@bucket"

    campaigns.resume(rig.database, campaign, "cluster")
    rig.supervisor.tick()
    rig.drain()
    assert (rig.state(campaign), rig.pool.started.count("b")) == ("done", 1)


def test_a_silent_step_meets_its_deadline_and_a_reporting_one_does_not(rig):
    rig.submit({"silent": [], "busy": []}, deadline=1)

    def turn():
        rig.pool.news.append(("busy", 0.5))
        rig.supervisor.tick()
        return rig.pool.stopped

    assert until(turn) == ["silent"]


def test_cancelling_stops_only_steps_that_nobody_else_wants(rig):
    first, second = rig.submit({"shared": [], "own": []}), rig.submit({"shared": []})
    campaigns.cancel(rig.database, first)
    rig.supervisor.tick()
    assert rig.pool.stopped == ["own"]
    rig.end("shared")
    assert (rig.state(first), rig.state(second)) == ("cancelled", "done")

    campaigns.resume(rig.database, first, "cluster")  # Before the stopped step has even ended.
    rig.supervisor.tick()
    rig.end("own", Failure("lost", "killed"))
    rig.drain()
    assert (rig.state(first), rig.pool.started) == ("done", ["shared", "own", "own"])


def test_a_successor_continues_and_the_old_supervisor_cannot_write(rig):
    campaign = rig.submit(flat("a", 3))
    rig.end("a0")
    successor = Rig(rig.database)
    with pytest.raises(LeaseLost):
        rig.end("a1", step_result(0.1))
    successor.supervisor.tick()
    successor.drain()
    assert successor.pool.started == ["a1", "a2"]
    assert [row["value"] for row in results.metric_rows(rig.database, campaign)] == [0.5] * 3


def test_the_first_commit_wins_the_cache(rig):
    pool = HandPool(1)
    campaigns.enqueue(rig.database, "inline", plan({"a": []}), "inline:1")
    other = Supervisor(Lease.take(rig.database, "inline:1", "inline"), pool, 3)
    other.tick()
    rig.submit({"a": []})
    rig.end("a", step_result(0.1))
    pool.end("a", step_result(0.9))
    other.tick()
    assert queue.cached(rig.database, ["a"])["a"].outputs == {"summary": "artifact-0.1"}


def test_results_with_errors_in_them_are_not_reused(rig):
    steps = {"shard": [], "summary": ["shard"]}
    first = rig.submit(steps)
    rig.end("shard", step_result(uncacheable=True))
    rig.end("summary", step_result(0.1))
    second = rig.submit(steps)
    rig.drain()
    assert [results.metric_rows(rig.database, each)[0]["value"] for each in (first, second)] == [0.1, 0.5]
