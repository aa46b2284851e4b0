"""Several users of one database, one workspace or one cluster."""

import contextlib
import os
import shutil
import stat
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from engine_kit import plan, probe, until

from quintain.cluster import logs
from quintain.cluster.daemon import Daemon
from quintain.core.errors import QuintainError
from quintain.db import campaigns, leases, schema
from quintain.db.leases import CLUSTER, PINNED, Lease
from quintain.jobs import Client
from quintain.jobs.runtime import deployment, service


@pytest.fixture
def launches(monkeypatch):
    made = []
    monkeypatch.setattr(Daemon, "launch", lambda *arguments: made.append(arguments))
    return made


@pytest.fixture
def laptop(tmp_path, db_url, launches):
    return Client(home=tmp_path / "laptop", db_url=db_url)


def served_by(client, owner, pinned=False, queued=False):
    for name in (CLUSTER, *[PINNED] * pinned):
        Lease.take(client.database, name, owner).release()
    if queued:
        campaigns.enqueue(client.database, "theirs", plan({"a": []}), CLUSTER)


@pytest.mark.parametrize(
    ("owner", "how"), [("ray:head", {}), ("local:server:/w", {"pinned": True}), ("local:other:/w", {"queued": True})]
)
def test_a_laptop_does_not_start_running_another_clusters_queue(laptop, launches, owner, how):
    served_by(laptop, owner, **how)
    for act in (laptop.cluster.ensure, laptop.cluster.up):
        with pytest.raises(QuintainError, match=rf"belongs to another cluster \({owner}\).*--take-over"):
            act()
    assert not launches and not laptop.cluster.daemon.pin.exists()


def test_a_local_cluster_that_is_up_does_not_take_the_queue_back(laptop):
    served_by(laptop, "ray:head")
    stop = threading.Event()
    threading.Timer(0.2, stop.set).start()
    service.serve(laptop.settings, deployment.local_owner(laptop.settings), None, stop)
    assert leases.last_holder(laptop.database, CLUSTER)["owner"] == "ray:head"


def test_people_who_only_share_a_history_each_start_their_own_cluster(laptop, launches):
    served_by(laptop, "local:other:/w")
    assert laptop.cluster.ensure() is None and len(launches) == 1


def test_a_workspace_that_has_moved_still_runs_its_own_queue(tmp_path, launches):
    client = Client(home=tmp_path)
    served_by(client, "local:old-name:/old/place", pinned=True, queued=True)
    assert client.cluster.ensure() is None and len(launches) == 1


def test_a_queue_is_taken_over_on_request_once_its_cluster_has_stopped(laptop, launches):
    lease = Lease.take(laptop.database, CLUSTER, "ray:head")
    with pytest.raises(QuintainError, match="still running"):
        laptop.cluster.up(take_over=True)
    lease.release()
    laptop.cluster.daemon.log.touch()
    with pytest.raises(QuintainError, match="does not start"):
        laptop.cluster.up(take_over=True)
    assert launches


@pytest.mark.parametrize("address", [None, "127.0.0.1:1"])
def test_a_lease_that_ran_out_in_an_outage_is_given_time(laptop, launches, address):
    laptop.settings.ray_address = address
    Lease.take(laptop.database, CLUSTER, "ray:head")
    with laptop.database.write() as connection:
        connection.execute(schema.leases.update().values(expires=1))
    assert laptop.cluster.ensure() is None and not launches


def test_a_client_of_a_teams_cluster_does_not_submit_to_a_laptop(laptop):
    laptop.settings.ray_address = "127.0.0.1:1"
    with Lease.take(laptop.database, CLUSTER, "local:other:/w").write({"nodes": []}):
        pass
    with pytest.raises(QuintainError, match=r"run by a local cluster \(local:other:/w\)"):
        laptop.submit(probe({"number": 1}))


@contextlib.contextmanager
def shut_out_of(folder):
    """As another member of the group. Only root can be one; anybody else loses the owner's rights in its place."""
    root = os.geteuid() == 0
    os.seteuid(65534) if root else folder.chmod(0)
    try:
        yield
    finally:
        os.seteuid(0) if root else folder.chmod(0o700)


def test_a_second_unix_user_reads_a_workspace_and_is_told_where_to_run():
    home = Path(tempfile.mkdtemp())
    try:
        first = Client(home=home)
        campaigns.enqueue(first.database, "theirs", plan({"a": []}), CLUSTER)
        folder = first.cluster.daemon.folder
        for path in (home, folder.parent):
            path.chmod(0o775)
        with shut_out_of(folder):
            second = Client(home=home)
            assert second.status("theirs")["state"] == "queued"
            for act in (second.cluster.up, second.cluster.down, lambda: second.run(probe({"number": 2}))):
                with pytest.raises(QuintainError, match=r"belongs to the Unix user \w+.*Set QUINTAIN_HOME"):
                    act()
    finally:
        shutil.rmtree(home)


def test_a_model_that_is_slow_to_import_holds_up_no_other_submission(cluster, tmp_path):
    began, gate = tmp_path / "began", tmp_path / "gate"
    (tmp_path / "slow.py").write_text(
        f"import os, time\nos.makedirs('{tmp_path}/' + 'began', exist_ok=True)\n"
        f"while not os.path.exists('{tmp_path}/' + 'gate'): time.sleep(0.05)\n"
    )
    campaign = probe({"number": 40})
    campaign["plugins"].append(str(tmp_path / "slow.py"))
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(Client(home=cluster.settings.home).plan, campaign)
        try:
            until(began.exists)
            assert cluster.run(probe({"number": 41})).status()["state"] == "done"
            assert not slow.done()
        finally:
            gate.touch()
        assert slow.result()["steps"] == 2


def test_other_users_cannot_enter_rays_folders(cluster):
    scratch = Path(cluster.cluster.daemon.state()["scratch"])
    assert list(scratch.glob("ray/session_latest/sockets/raylet*"))
    assert stat.S_IMODE(scratch.stat().st_mode) == 0o700


def test_a_step_that_prints_leaves_small_logs(cluster):
    assert cluster.run(probe({"number": 42, "model": 2, "prints": 3 * logs.MOST_BYTES})).status()["state"] == "done"
    daemon = cluster.cluster.daemon
    files = [daemon.log, *Path(daemon.state()["scratch"]).glob("ray/session_latest/logs/worker-*")]
    until(lambda: max(file.stat().st_size for file in files) <= logs.MOST_BYTES, 20)
    assert sum("Earlier output was dropped" in file.read_text() for file in files) >= 2, "its stdout and its stderr"
