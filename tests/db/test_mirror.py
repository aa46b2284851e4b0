import socket
import threading
from collections import Counter
from types import SimpleNamespace

import pytest
from engine_kit import HandPool, plan

from quintain.db import campaigns, mirror, schema
from quintain.db.leases import Lease
from quintain.jobs.runtime import mirroring
from quintain.jobs.runtime.supervisor import Supervisor
from quintain.jobs.settings import Settings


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


@pytest.mark.slow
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


def test_cells_go_to_a_server_several_at_once_in_three_calls_each(database, tmp_path):
    campaigns.enqueue(database, "many", plan({f"step {number}": [] for number in range(16)}), "cluster")
    supervisor = Supervisor(Lease.take(database, "cluster", "test"), pool := HandPool(16), 5)
    supervisor.tick()
    for key in list(pool.running):
        pool.end(key)
    supervisor.tick()
    sender, eight = mirror.Mirror(database, "http://127.0.0.1", tmp_path), threading.Barrier(8, timeout=20)

    def create_run(experiment, started, tags, name):
        if "mlflow.parentRunId" in tags:
            eight.wait()
        return SimpleNamespace(info=SimpleNamespace(run_id=name))

    calls = []

    class Server:
        def __getattr__(self, name):
            answers = {"create_run": create_run, "search_runs": lambda *_, **__: []}
            experiment = SimpleNamespace(lifecycle_stage="active", experiment_id="1")
            calls.append(name)
            return answers.get(name, lambda *_: experiment)

    sender.client = Server()
    assert (sender.drain(), mirror.backlog(database)) == (None, (0, None))
    once = {"get_experiment_by_name": 1, "search_runs": 1}
    assert Counter(calls) == {**dict.fromkeys(("create_run", "log_batch", "set_terminated"), 17), **once}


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


def again(database, campaign, cell=None):
    with database.write() as connection:
        connection.execute(schema.outbox.insert().values(campaign_id=campaign, cell=cell))


def test_a_deleted_run_stays_deleted_and_jams_nothing(database, finished, store, tmp_path):
    sender = mirror.Mirror(database, store, tmp_path)
    sender.drain()
    parent, first, second = (run.info.run_id for run in runs(sender, finished))
    for deleted, left in ((first, [parent, second]), (parent, [second])):
        sender.client.delete_run(deleted)
        again(database, finished, 0)
        again(database, finished)
        assert (sender.drain(), mirror.backlog(database)) == (None, (0, None))
        assert [run.info.run_id for run in runs(sender, finished)] == left


def test_a_run_that_the_store_has_lost_is_made_again(database, finished, store, tmp_path):
    with database.write() as connection:
        for table in (schema.campaigns, schema.cells):
            connection.execute(table.update().values(mlflow_run="0" * 32))
    sender = mirror.Mirror(database, store, tmp_path)
    assert sender.drain() is None
    assert len(runs(sender, finished)) == 3


def test_a_run_whose_creation_was_never_confirmed_is_found_again(database, finished, store, tmp_path):
    flaky = mirror.Mirror(database, store, tmp_path)
    create_run = flaky.client.create_run

    def answer_is_lost(*arguments):
        create_run(*arguments)
        raise ConnectionError

    flaky.client.create_run = answer_is_lost
    assert [bool(flaky.drain()) for _ in range(4)] == [True, True, True, False]
    assert len(runs(flaky, finished)) == 3


def test_an_error_is_shown_on_its_own_campaign_alone(database, finished):
    campaigns.enqueue(database, "other", plan({"a": []}), "cluster")
    again(database, "other")
    with database.write() as connection:
        connection.execute(schema.outbox.update().filter_by(campaign_id=finished).values(error="refused"))
    assert (mirror.backlog(database, finished), mirror.backlog(database, "other")) == ((4, "refused"), (1, None))


@pytest.mark.slow
def test_on_databricks_an_experiment_has_an_absolute_path(database, finished, store, tmp_path):
    sender = mirror.Mirror(database, store, tmp_path)
    assert sender.client
    sender.uri = "databricks"
    assert sender.drain() is None
    assert sender.client.get_experiment_by_name("/Shared/quintain-probe")


def test_a_campaign_is_sent_once_another_sender_lets_go(database, finished, store, tmp_path, monkeypatch):
    other, take, refused = Lease.take(database, "mirror", "another process"), Lease.take, threading.Event()

    def take_or_release(*arguments):
        if not (lease := take(*arguments)):
            refused.set()
            other.release()
        return lease

    monkeypatch.setattr(Lease, "take", take_or_release)
    mirroring.send(database, Settings.load(home=tmp_path, mlflow_uri=store), finished)
    assert refused.is_set() and mirror.backlog(database, finished) == (0, None)
