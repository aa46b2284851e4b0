import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from engine_kit import plan

from quintain.core.errors import QuintainError
from quintain.db import campaigns, leases, schema
from quintain.db.database import Database, Unavailable
from quintain.db.leases import Lease, LeaseLost


def test_migrations_build_the_declared_schema(database):
    with database.read() as connection:
        context = MigrationContext.configure(connection)
        assert context.get_current_revision() == schema.REVISION
        assert compare_metadata(context, schema.metadata) == []


def test_first_migration_by_many_at_once(db_url):
    # Each process is ready before any starts.
    code = "import sys, alembic.command; from quintain.db.database import Database; print(flush=True); input()"
    command = [sys.executable, "-c", code + "; Database.open(sys.argv[1])", db_url]
    processes = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(5)]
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
    with pytest.raises(Unavailable, match="disk is full"):
        campaigns.enqueue(database, "c1", plan({f"step{i}": [] for i in range(2000)}), "cluster")
    assert campaigns.statuses(database) == []


def test_a_password_stays_out_of_connection_errors(tmp_path):
    with pytest.raises(Unavailable) as caught:
        Database.open(f"postgresql://me:hunter2@/name?host={tmp_path}")
    assert "hunter2" not in str(caught.value)
