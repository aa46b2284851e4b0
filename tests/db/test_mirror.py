import socket

import pytest
from engine_kit import HandPool, plan

from quintain.db import campaigns, mirror
from quintain.db.leases import Lease
from quintain.jobs.runtime.supervisor import Supervisor


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture
def finished(database):
    campaign = campaigns.new_id()
    campaigns.enqueue(database, campaign, plan({"a@[1]": [], "b": []}), "cluster")
    pool = HandPool(2)
    supervisor = Supervisor(Lease.take(database, "cluster", "test"), pool, 5)
    supervisor.tick()
    pool.end("a@[1]")
    pool.end("b")
    supervisor.tick()
    return campaign


def runs(sender, campaign):
    experiment = sender.client.get_experiment_by_name("quintain/probe").experiment_id
    found = sender.client.search_runs([experiment], f"tags.`quintain.id` LIKE '{campaign}%'")
    return sorted(found, key=lambda run: run.data.tags["quintain.id"])


def test_a_run_per_cell_under_its_campaign(database, finished, store, tmp_path):
    sender = mirror.Mirror(database, store, tmp_path)
    assert sender.drain() is None
    parent, first, second = runs(sender, finished)
    assert {run.info.status for run in (parent, first, second)} == {"FINISHED"}
    assert first.data.tags["mlflow.parentRunId"] == second.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert first.data.params == {"attack": "a@[1]", "settings.threat.eps": "0.5"}
    assert (first.data.metrics["success_rate"], first.data.metrics["success_rate.low"]) == (0.5, 0.25)
    curve = sender.client.get_metric_history(first.info.run_id, "success_by_queries")
    assert [(point.step, point.value) for point in curve] == [(1, 0), (10, 0.5)]


def test_an_outage_and_a_crash_midway_are_caught_up_without_duplicates(database, finished, store, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = f"http://me:hunter2@127.0.0.1:{closed.getsockname()[1]}"
        assert mirror.Mirror(database, down, tmp_path).drain()
    assert campaigns.statuses(database, finished)[0]["state"] == "done"
    waiting, error = mirror.backlog(database)
    assert waiting == 4
    assert "hunter2" not in error + str(campaigns.messages(database, finished))

    flaky = mirror.Mirror(database, store, tmp_path)
    log_batch, calls = flaky.client.log_batch, iter(range(99))

    def answer_is_lost(*arguments):
        log_batch(*arguments)
        if next(calls) % 2 == 0:
            raise ConnectionError

    flaky.client.log_batch = answer_is_lost
    assert [bool(flaky.drain()) for _ in range(4)] == [True, True, True, False]
    assert mirror.backlog(database) == (0, None)
    _, first, _ = runs(flaky, finished)
    assert len(flaky.client.get_metric_history(first.info.run_id, "success_by_queries")) == 2
