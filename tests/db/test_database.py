import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import sqlalchemy as sa
from alembic import command, config
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from engine_kit import plan

from quintain.core.errors import QuintainError
from quintain.db import campaigns, leases, schema
from quintain.db.database import Database, now
from quintain.db.history.records import records
from quintain.db.leases import Lease, LeaseLost
from quintain.db.outages import Unavailable


@pytest.mark.parametrize("build", [Database.open, lambda url: Database(url).upgrade()])
def test_migrations_and_a_first_opening_build_the_declared_schema(db_url, build):
    build(db_url)
    database = Database(db_url)
    with database.read() as connection:
        context = MigrationContext.configure(connection)
        assert context.get_current_revision() == schema.REVISION
        assert compare_metadata(context, schema.metadata) == []


@pytest.mark.slow
def test_first_migration_by_many_at_once(db_url):
    # Each process is ready before any starts.
    code = "import sys, alembic.command; from quintain.db.database import Database; print(flush=True); input()"
    words = [sys.executable, "-c", code + "; Database.open(sys.argv[1])", db_url]
    processes = [subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(5)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.write(b"\n")
        process.stdin.flush()
    assert [process.wait() for process in processes] == [0] * 5


def test_a_newer_schema_is_left_alone(database, db_url):
    with database.write() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    for action in (lambda: Database.open(db_url), database.upgrade):
        with pytest.raises(QuintainError, match="9999, newer than"):
            action()
    with database.read() as connection:
        assert connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar() == "9999"


def test_concurrent_read_then_update_loses_nothing(tmp_path):
    database = Database.open(f"sqlite:///{tmp_path}/a.db")
    Lease.take(database, "counter", "me")

    def add(_):
        with database.write() as connection:
            epoch = connection.scalar(sa.select(schema.leases.c.epoch))
            connection.execute(schema.leases.update().values(epoch=epoch + 1))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(add, range(200)))
    assert campaigns.rows(database, sa.select(schema.leases.c.epoch)) == [{"epoch": 201}]


def test_a_lease_has_one_holder_and_shuts_out_the_last(database):
    first = Lease.take(database, "cluster", "a")
    assert Lease.take(database, "cluster", "b") is None
    restarted = Lease.take(database, "cluster", "a")
    with pytest.raises(LeaseLost), first.write():
        pass
    first.release()
    assert leases.holder(database, "cluster")["owner"] == "a"
    restarted.release()
    assert leases.holder(database, "cluster") is None
    assert Lease.take(database, "cluster", "b").epoch == 3


def test_campaigns_are_found_by_id_prefix_or_name_as_plain_text(database):
    hostile = "x'; DROP TABLE campaigns; --%"
    campaigns.enqueue(database, "cabc", plan({"a": []}).replace(name=hostile), "cluster")
    campaigns.enqueue(database, "cabd", plan({"a": []}), "cluster")
    assert campaigns.find(database, hostile) == campaigns.find(database, "cabc") == "cabc"
    for unclear, message in (("cab", "2 campaigns"), ("%", "No campaigns")):
        with pytest.raises(QuintainError, match=message):
            campaigns.find(database, unclear)


def test_a_full_database_says_so_and_keeps_nothing_of_the_write(tmp_path):
    database = Database.open(f"sqlite:///{tmp_path}/a.db")
    sa.event.listen(
        database.engine, "checkout", lambda c, *_: sqlite3.Connection.execute(c, "PRAGMA max_page_count=40")
    )
    with pytest.raises(Unavailable, match=r"a\.db is full"):
        campaigns.enqueue(database, "c1", plan({f"step{i}": [] for i in range(2000)}), "cluster")
    assert campaigns.statuses(database) == []


def test_sqlite_on_a_network_mount_keeps_no_write_ahead_log(tmp_path, monkeypatch):
    def mode(name):
        with (database := Database.open(f"sqlite:///{tmp_path}/{name}/a.db")).read() as connection:
            found = connection.exec_driver_sql("PRAGMA journal_mode").scalar()
        database.engine.dispose()
        return found

    assert mode("home") == "wal"
    mounts = {"/": "ext4", f"{tmp_path}/home": "nfs4", f"{tmp_path}/home/scratch": "xfs"}
    table = [SimpleNamespace(mountpoint=path, fstype=kind) for path, kind in mounts.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: table)
    (tmp_path / "link").symlink_to("home")
    assert list(map(mode, ("home", "link", "home/scratch", "home2"))) == ["delete", "delete", "wal", "wal"]


@pytest.mark.parametrize("db_url", ["postgresql"], indirect=True)
def test_no_statement_is_prepared_since_a_pooler_would_lose_it(database):
    with database.read() as connection:
        for number in range(20):
            connection.execute(sa.select(schema.leases).filter_by(epoch=number))
        assert connection.exec_driver_sql("SELECT count(*) FROM pg_prepared_statements").scalar() == 0


def test_the_first_schema_is_upgraded_and_a_nul_in_a_tag_no_longer_breaks_the_history(db_url):
    database = Database(db_url)
    first = sa.MetaData()
    with database.write() as connection:
        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", str(Path(schema.__file__).with_name("migrations")))
        command.upgrade(settings, "0001")
        first.reflect(connection)
        row = dict.fromkeys(("id", "name", "family", "state", "queue", "headline"), "misses")
        row |= dict.fromkeys(("priority", "steps", "steps_done", "progress"), 0) | {"document": {}, "provenance": {}}
        tags = ["a\0b", "\\u0000"]
        connection.execute(
            first.tables["campaigns"].insert(), {**row, "submitted_at": now(), "resolved": [{"tags": tags}]}
        )
        place = {"campaign_id": "misses", "cell": 0}
        cell = {"coordinates": {"detector": "a", "attack": "b"}, "params": {}, "sample_keys": [], "state": "done"}
        connection.execute(first.tables["cells"].insert(), {**place, **cell, "knowledge": "", "summary_key": ""})
        connection.execute(
            first.tables["metrics"].insert(), {**place, "metric": "misses", "position": 0, "value": 2, "n": 1}
        )
    assert database.upgrade() == "0001"
    [record] = records(database)
    assert record.head["tags"] == (tags if database.sqlite else ["a\ufffdb", "\\u0000"])
    assert (record.attacker, record.merit, record.score["unit"]) == ("b", 2, "number")
    database.engine.dispose()


def test_a_password_stays_out_of_connection_errors(tmp_path):
    with pytest.raises(Unavailable) as caught:
        Database.open(f"postgresql://me:hunter2@/name?host={tmp_path}")
    assert "hunter2" not in str(caught.value)
