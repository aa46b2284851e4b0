"""A database that is down for a while, and a writer that is frozen in mid-commit."""

import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import sqlalchemy as sa
from engine_kit import QUINTAIN, HandPool, bowl_search, plan, probe, step_result, until, write
from proxy import Proxy

from quintain.core.work import Failure
from quintain.db import campaigns, cleanup, leases, outages, postgresql, results, schema, sqlite
from quintain.db.database import Database
from quintain.db.leases import Lease
from quintain.db.outages import Unavailable, Unusable, retrying
from quintain.jobs import Client
from quintain.jobs.runtime.supervisor import Supervisor

on_postgresql = pytest.mark.parametrize("db_url", ["postgresql"], indirect=True)


@pytest.fixture
def proxy(database, db_url):
    opened = Proxy(db_url)
    yield opened
    opened.close()


@pytest.fixture
def supervisor(database, proxy):
    """It reaches the database through the proxy, and has started two steps of the campaign `c1`."""
    campaigns.enqueue(database, "c1", plan({"a": [], "long": [], "b": ["a"]}, deadline=0.9), "cluster")
    made = Supervisor(Lease.take(Database.open(proxy.url), "cluster", "test"), HandPool(2), attempts=3)
    made.tick()
    yield made
    made.queue.database.engine.dispose()


def tick_until(supervisor, condition):
    def turn():
        supervisor.pool.news += [(key, 0.5) for key in supervisor.pool.running]
        supervisor.tick()
        return condition()

    until(turn, 20)


def values(database):
    return {row["attack"]: row["value"] for row in results.metric_rows(database, "c1")}


def state(database):
    return campaigns.statuses(database, "c1")[0]["state"]


@on_postgresql
@pytest.mark.parametrize("ends_meanwhile", [False, True])
def test_steps_go_on_through_an_outage_and_are_committed_afterwards(database, proxy, supervisor, ends_meanwhile):
    pool = supervisor.pool
    proxy.cut()
    with database.write() as connection:
        connection.execute(schema.leases.update().values(expires=0))
    pool.end("a")
    tick_until(supervisor, lambda: "b" in pool.running)
    pool.end("b", step_result(0.7))
    if ends_meanwhile:
        pool.end("long")
    supervisor.tick()
    assert supervisor.outage and values(database) == {}

    proxy.up = True
    tick_until(supervisor, lambda: not supervisor.outage)
    assert values(database)["b"] == 0.7 and leases.holder(database, "cluster")
    assert state(database) == ("done" if ends_meanwhile else "running")
    assert (pool.started, pool.stopped) == (["a", "long", "b"], [])


@on_postgresql
def test_a_commit_whose_answer_is_lost_counts_once(database, proxy, supervisor):
    proxy.drop_answer_to = b"COMMIT"
    supervisor.pool.end("long")
    supervisor.tick()
    assert supervisor.outage and until(lambda: values(database), 20) == {"long": 0.5}
    tick_until(supervisor, lambda: not supervisor.outage)
    assert len(results.metric_rows(database, "c1")) == supervisor.pool.started.count("long") == 1


@on_postgresql
def test_a_result_that_is_replaced_within_an_outage_ends_as_the_later_one(database, proxy, supervisor):
    pool = supervisor.pool
    proxy.cut()
    for key, result in (("a", step_result(0.1)), ("b", Failure("damaged", "", "artifact-0.1")), ("a", step_result())):
        pool.end(key, result)
        supervisor.tick()
    proxy.up = True
    tick_until(supervisor, lambda: not supervisor.outage)
    for table in (schema.steps, schema.cache):
        assert campaigns.rows(database, sa.select(table.c.outputs).filter_by(key="a")) == [
            {"outputs": {"summary": "artifact-0.5"}}
        ]


@on_postgresql
def test_a_campaign_that_is_deleted_while_the_supervisor_is_cut_off_harms_no_other(
    database, proxy, supervisor, monkeypatch
):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    proxy.cut()
    supervisor.pool.end("a", Failure("mistake", "It has a line for the log."))
    supervisor.tick()
    campaigns.cancel(database, "c1")
    cleanup.delete(database, ["c1"])
    campaigns.enqueue(database, "other", plan({"other": []}), "cluster")
    proxy.up = True
    tick_until(supervisor, lambda: "other" in supervisor.pool.running)
    assert supervisor.pool.stopped == ["long"]


@on_postgresql
def test_a_database_that_hangs_makes_no_step_miss_its_deadline(database, supervisor):
    with ThreadPoolExecutor(1) as thread:
        with database.write() as connection:
            connection.execute(schema.leases.update().values(report=None))
            supervisor.pool.end("a")
            blocked = thread.submit(supervisor.tick)
            time.sleep(1.1)
            assert not blocked.done()
        blocked.result()
    tick_until(supervisor, lambda: True)
    assert supervisor.pool.stopped == []


@on_postgresql
def test_after_an_outage_a_standby_lets_the_holder_renew_first(database, proxy, monkeypatch):
    monkeypatch.setattr(leases, "SECONDS", 1.0)
    holder, far, stop = Lease.take(database, "cluster", "holder"), Database.open(proxy.url), threading.Event()
    proxy.cut()
    with ThreadPoolExecutor(1) as thread:
        standby = thread.submit(Lease.wait_for, far, "cluster", "standby", stop)
        time.sleep(1.1)
        proxy.up = True
        time.sleep(0.7)
        with holder.write():
            pass
        assert standby.result(20).epoch == 2


FROZEN = """
import os, signal, sys
from quintain.db.database import Database
from quintain.db import leases, postgresql
url, within_batch = sys.argv[1:]
leases.SECONDS, postgresql._STALL_SECONDS = 0.0, 0.5
def rows():
    yield ()
    os.kill(os.getpid(), signal.SIGSTOP)
lease = leases.Lease.take(Database.open(url), "cluster", "frozen")
with lease.write() as connection:
    if within_batch:
        connection.connection.cursor().executemany("UPDATE leases SET report = NULL", rows())
    else:
        list(rows())
input()
with lease.write():
    print("written")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("db_url", "within_batch"), [("sqlite", ""), ("postgresql", ""), ("postgresql", "yes")], indirect=["db_url"]
)
def test_a_supervisor_frozen_in_mid_commit_does_not_block_its_successor(database, db_url, within_batch, monkeypatch):
    monkeypatch.setattr(leases, "SECONDS", 0.1)
    monkeypatch.setattr(sqlite, "_FIRST_WAIT_SECONDS", 0.1)
    monkeypatch.setattr(postgresql, "_LOCK_SECONDS", 1)
    if within_batch:  # Otherwise the server's own limit has to do it.
        monkeypatch.setattr(postgresql, "_STALL_SECONDS", 0.5)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    frozen, stop = psutil.Popen([sys.executable, "-c", FROZEN, db_url, within_batch], **pipes), threading.Event()
    (limit := threading.Timer(10, stop.set)).start()
    try:
        until(lambda: frozen.status() == psutil.STATUS_STOPPED)
        successor = Lease.wait_for(database, "cluster", "successor", stop)
        assert successor and successor.epoch == 2
        until(lambda: frozen.status() == psutil.STATUS_STOPPED, 5)
        frozen.resume()
        assert frozen.communicate(b"\n")[0] == b"" and frozen.returncode == 1, "it can write no more"
    finally:
        limit.cancel()
        if frozen.poll() is None:
            frozen.kill()


def test_a_lock_that_is_never_given_up_is_traced_to_its_process(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "_FIRST_WAIT_SECONDS", 0)
    monkeypatch.setattr(sqlite, "_LOCK_SECONDS", 0)
    database = Database.open(f"sqlite:///{tmp_path}/a.db")
    code = "import sqlite3; (c := sqlite3.connect('a.db')).execute('BEGIN IMMEDIATE'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(Unavailable, match=f"locked\n.* processes: {holder.pid}"):
            campaigns.cancel(database, "c1")
        holder.communicate(b"\n")


@on_postgresql
def test_wait_rides_out_an_outage_or_says_that_the_campaign_goes_on(database, proxy, tmp_path, monkeypatch, caplog):
    campaigns.enqueue(database, "c1", plan({"a": []}), "cluster")
    client = Client(home=tmp_path, db_url=proxy.url)

    def fail_once(_):
        if not caplog.messages:
            proxy.cut()
        elif not proxy.up:
            campaigns.cancel(database, "c1")
            proxy.up = True

    assert client.wait("c1", watch=fail_once)["state"] == "cancelled"
    assert "Waiting up to 600 s" in caplog.text and "answers again" in caplog.text

    campaigns.resume(database, "c1", "cluster")
    monkeypatch.setattr(outages, "SECONDS", 0.1)
    for _ in ("begins during the wait", "began before it"):
        with pytest.raises(Unavailable, match=r"campaign c1 goes on .* `quintain wait c1`"):
            client.wait("c1", watch=lambda _: proxy.cut())


def test_what_will_not_pass_is_not_waited_for(postgres, tmp_path):
    (tmp_path / "a.db").write_text("Not a database, but long enough to hold the header of one." * 9)
    for url in (postgres.set(database="misspelt").render_as_string(False), f"sqlite:///{tmp_path}/a.db"):
        with pytest.raises(Unusable):
            retrying(lambda url=url: Database.open(url), 1)


@on_postgresql
def test_a_submission_whose_answer_is_lost_is_queued_once(database, proxy, tmp_path, monkeypatch):
    client, enqueue = Client(home=tmp_path, db_url=proxy.url, executor="inline"), campaigns.enqueue

    def cut_off(*arguments):
        proxy.drop_answer_to = b"COMMIT"
        enqueue(*arguments)

    monkeypatch.setattr(campaigns, "enqueue", cut_off)
    client.run(probe({"number": 1}), wait_for_mlflow=False)
    assert [each["state"] for each in campaigns.statuses(database)] == ["done"]


@pytest.mark.slow
@on_postgresql
def test_a_search_loses_no_trial_to_outages(proxy, client, tmp_path):
    far, looks = Client(home=tmp_path, db_url=proxy.url, executor="inline"), iter(range(10**6))

    def flap(_):
        if next(looks) in (1, 5, 12):
            proxy.cut()
            threading.Timer(0.3, setattr, (proxy, "up", True)).start()

    found, undisturbed = (
        far.search(bowl_search(trials=4), watch=flap).findings(),
        client.search(bowl_search(trials=4)).findings(),
    )
    assert next(looks) > 12
    assert [(t["params"], t["value"]) for t in found["trials"]] == [
        (t["params"], t["value"]) for t in undisturbed["trials"]
    ]


@on_postgresql
def test_an_inline_run_rides_out_an_outage(proxy, tmp_path):
    gate, common = tmp_path / "gate", {"trace": str(tmp_path)}
    client = Client(home=tmp_path / "home", db_url=proxy.url, executor="inline")

    def fail_between_the_steps(_):
        if list(tmp_path.glob("step-2-*")):
            proxy.up = True
        elif list(tmp_path.glob("step-1-*")):
            proxy.cut()
            gate.touch()

    campaign = probe({"number": 1, "gate": str(gate), **common}, {"number": 2, **common})
    handle = client.run(campaign, watch=fail_between_the_steps, wait_for_mlflow=False)
    assert handle.results()["step"].to_pylist() == [1, 2] and len(list(tmp_path.glob("step-*"))) == 2


@on_postgresql
def test_an_interrupt_in_an_outage_says_that_it_cancelled_nothing(proxy, tmp_path):
    def interrupt(_):
        proxy.cut()
        raise KeyboardInterrupt

    with pytest.raises(Unavailable, match=r"could not be cancelled.*`quintain resume c"):
        Client(home=tmp_path, db_url=proxy.url, executor="inline").run(probe({"number": 1}), watch=interrupt)


@pytest.mark.cluster
@on_postgresql
def test_on_ray_run_rides_out_an_outage_and_no_step_or_model_starts_again(proxy, tmp_path):
    gate, common = tmp_path / "gate", {"model": 2, "trace": str(tmp_path)}
    steps = [{"number": 1, "gate": str(gate), **common}, {"number": 2, **common}]
    file = write(tmp_path / "c.yaml", probe(*steps))
    client = Client(home=tmp_path / "home", db_url=proxy.url, workers=1)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    run = subprocess.Popen([QUINTAIN, "run", file, "--json"], env=client.settings.environment(), **pipes)
    try:
        until(lambda: list(tmp_path.glob("load-*")), 300)
        proxy.cut()
        assert any("Waiting up to" in line for line in run.stderr)
        gate.touch()
        until(lambda: list(tmp_path.glob("step-2-*")))
        proxy.up = True
        printed, said = run.communicate(timeout=120)
    finally:
        run.kill()
        client.cluster.down()
    assert (run.returncode, [row["step"] for row in json.loads(printed)]) == (0, [1, 2]), said
    assert [len(list(tmp_path.glob(each))) for each in ("step-1-*", "step-2-*", "load-*")] == [1, 1, 1]
