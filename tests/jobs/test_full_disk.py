"""A workspace on a small file system of its own, which is then filled."""

import errno
import subprocess
import sys
from pathlib import Path

import pytest
from engine_kit import QUINTAIN, plan, probe, quintain, until, write

from quintain.db import campaigns
from quintain.db.outages import DiskFull
from quintain.jobs import Client

pytestmark = pytest.mark.slow


@pytest.fixture
def disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    if sys.platform != "linux" or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "none", folder]).returncode:
        pytest.skip("needs the right to mount")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk):
    with Path(disk, "filler").open("ab", buffering=0) as file, pytest.raises(OSError) as caught:
        while True:
            file.write(bytes(2**12))
    assert caught.value.errno == errno.ENOSPC


def test_cancel_and_delete_work_and_new_work_is_refused(disk):
    client = Client(home=disk / "home", executor="inline")
    client.database.fill_reserve()
    for campaign in ("first", "second"):
        campaigns.enqueue(client.database, campaign, plan({"a": []}), "cluster")
    client.database.engine.dispose()  # The last connection takes the log's files with it.
    fill(disk)
    assert quintain("cancel", "first", home=disk / "home").stderr == "first cancelled\n"
    fill(disk)
    again = Client(home=disk / "home", executor="inline")
    with pytest.raises(DiskFull, match=r"quintain\.db is full.*\n.*campaign second goes on"):
        again.wait("second", timeout=20)
    with pytest.raises(DiskFull):
        again.run(probe({"number": 1}))
    assert again.cancel("second")["state"] == "cancelled"
    assert again.delete("first") == 1


def test_an_inline_run_ends_with_the_cause(disk, tmp_path):
    client = Client(home=disk / "home", executor="inline")
    with pytest.raises(DiskFull, match=r"quintain\.db is full.*\n.*`quintain resume c"):
        client.run(probe({"number": 1, "gate": str(tmp_path / "never")}), watch=lambda _: fill(disk))
    assert client.list()["state"].to_pylist() == ["failed"]


@pytest.mark.cluster
def test_on_ray_run_ends_with_the_cause_and_is_resumed_once_there_is_room(disk, tmp_path):
    gate, common = tmp_path / "gate", {"trace": str(tmp_path)}
    file = write(tmp_path / "c.yaml", probe({"number": 1, **common}, {"number": 2, "gate": str(gate), **common}))
    client = Client(home=disk / "home", mlflow_uri=f"sqlite:///{tmp_path}/mlflow.db", workers=1)
    run = subprocess.Popen([QUINTAIN, "run", file], env=client.settings.environment(), stderr=subprocess.PIPE)
    try:
        until(lambda: list(tmp_path.glob("step-2-*")), 300)
        [campaign] = client.list()["id"].to_pylist()
        until(lambda: len(client.results(campaign)))
        fill(disk)
        said = run.communicate(timeout=120)[1].decode()
        assert not client.cluster.daemon.alive()
    finally:
        run.kill()
        client.cluster.down()
    assert run.returncode and "quintain.db is full" in said and "Traceback" not in said
    assert client.status(campaign)["state"] == "failed"

    (disk / "filler").unlink()
    gate.touch()
    here = Client(home=disk / "home", mlflow_uri=client.settings.mlflow_uri, executor="inline")
    assert here.resume(campaign).results()["step"].to_pylist() == [1, 2]
    assert len(list(tmp_path.glob("step-1-*"))) == 1
