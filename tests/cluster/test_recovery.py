"""Placement and kill -9 on a two-node cluster with fake GPUs."""

import os
import signal
import socket

import pytest
import sqlalchemy as sa
from engine_kit import probe, until
from two_nodes import TwoNodes

from quintain.core.errors import QuintainError
from quintain.db import campaigns, schema
from quintain.jobs import Client

pytestmark = pytest.mark.cluster


class Site:
    def __init__(self, folder, patch):
        self.folder, self.patch = folder, patch
        self.start()

    def start(self):
        self.nodes = TwoNodes(self.folder)
        for name, value in self.nodes.environment.items():
            self.patch.setenv(name, value)
        self.client = Client(home=self.folder / "laptop", model_memory=1)
        self.client.cluster.up()
        until(lambda: len(self.client.cluster.status().get("nodes", ())) == 2)

    def provenance(self, handle, title):
        steps = schema.steps
        query = sa.select(steps.c.provenance).where(steps.c.campaign_id == handle.id, steps.c.title.startswith(title))
        return [row["provenance"] for row in campaigns.rows(self.client.database, query.order_by(steps.c.position))]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        site = Site(tmp_path_factory.mktemp("site"), patch)
        yield site
        site.nodes.kill()


def attempts(folder, number):
    """The process id, and its parent's, of each attempt at a step."""
    return [tuple(map(int, path.read_text().split())) for path in sorted(folder.glob(f"step-{number}-*"))]


def rows(handle):
    return [table.drop_columns("campaign").to_pylist() for table in (handle.results(), handle.results(samples=True))]


def test_models_live_on_gpus_and_tasks_query_them(site, tmp_path):
    common = {"seconds": 1, "trace": str(tmp_path)}
    handle = site.client.run(probe(*({"number": n, "model": 2, **common} for n in range(4))))
    found = site.provenance(handle, "act")
    assert {each["placement"] for each in found} == {"remote"}
    assert {each["gpu"] for each in found} <= {"0", "1"}
    assert len({each["host_pid"] for each in found}) == len(list(tmp_path.glob("load-*"))) == 1
    assert not {each["pid"] for each in found} & {each["host_pid"] for each in found}
    assert len({attempts(tmp_path, n)[0][1] for n in range(4)}) == 2, "tasks ran on both nodes"


def test_a_step_on_a_cpu_sees_no_gpu(site):
    handle = site.client.run(probe({"number": 77}, execution={"device": "cpu"}))
    assert [each["gpu"] for each in site.provenance(handle, "act")] == [""]


def test_more_models_than_gpus_with_training_among_them(site, tmp_path):
    large = {"nbytes": 2**30, "trace": str(tmp_path)}
    steps = [{"number": n, "model": 10 + n % 5, "resident": n % 5 < 2, **large} for n in range(10)]
    steps[0]["seconds"] = 3  # So that the next needs the other GPU.
    handle = site.client.run(probe(*steps))
    assert handle.status()["state"] == "done"
    assert {each["gpu"] for each in site.provenance(handle, "act")} == {"0", "1"}
    assert len(list(tmp_path.glob("load-*"))) > 5, "evicted models were loaded again"


def test_a_users_files_reach_workers_after_they_are_gone_from_disk(site, tmp_path, toy, campaign, evaluate):
    for name in ("model.py", "test.parquet"):
        (tmp_path / name).write_bytes((toy / name).read_bytes())
    (tmp_path / "mine.py").write_text("from model import build\n")
    gate = tmp_path / "gate"
    blocker = site.client.submit(probe(*({"number": n, "resident": True, "gate": str(gate)} for n in range(2))))
    until(lambda: site.client.cluster.status()["running"] == 2)
    victims = [{"name": "factory", "call": f"{tmp_path}/mine.py:build"}]
    handle = site.client.submit(campaign(data={"test": str(tmp_path / "test.parquet")}, victims=victims))
    for path in list(tmp_path.iterdir()):
        path.unlink() if path.is_file() else None
    gate.touch()
    assert [each.wait(120)["state"] for each in (blocker, handle)] == ["done", "done"]
    assert rows(handle)[1] == evaluate()[0]


def test_steps_and_another_ray_job_never_share_a_cpu(site, tmp_path):
    gate, common = tmp_path / "gate", {"model": 2, "trace": str(tmp_path)}
    site.nodes.ask("hold")
    handle = site.client.submit(probe(*({"number": n, "gate": str(gate), **common} for n in (50, 51))))
    until(lambda: attempts(tmp_path, 50) and site.client.cluster.status()["waiting_for"] == {"CPU": 1})
    assert not attempts(tmp_path, 51)
    site.nodes.ask("let go")
    until(lambda: attempts(tmp_path, 51))
    free = site.nodes.ask("free")
    assert (free["CPU"], free["GPU"] < 2) == (0, True), "a task keeps its CPU while it waits for its host"
    gate.touch()
    assert handle.wait(60)["state"] == "done"
    site.nodes.ask("use the GPUs")  # Idle hosts make way.


def test_a_request_that_no_node_can_meet_is_refused(site):
    with pytest.raises(QuintainError, match=r"No node .* 1 accelerator_type:A100"):
        site.client.submit(probe({"number": 1}, execution={"resources": {"accelerator_type:A100": 1}}))


def test_a_dead_address_is_refused(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        client = Client(home=tmp_path, ray_address=f"127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(QuintainError, match="Nothing answers at QUINTAIN_RAY_ADDRESS"):
            client.submit(probe({"number": 1}))


@pytest.mark.parametrize("killed", ["task", "host", "supervisor", "node", "everything"])
def test_rows_survive_kill_9(site, client, tmp_path, killed):
    gate, common = tmp_path / "gate", {"model": 3, "trace": str(tmp_path)}
    steps = [{"number": n, **common, "gate": str(gate) if n in (2, 3) else None} for n in range(6)]
    handle = site.client.submit(probe(*steps))
    until(lambda: attempts(tmp_path, 2) and attempts(tmp_path, 3) and list(tmp_path.glob("load-*")))

    if killed == "task":
        os.kill(attempts(tmp_path, 2)[0][0], signal.SIGKILL)
    elif killed == "host":
        os.kill(int(next(tmp_path.glob("load-*")).read_text()), signal.SIGKILL)
    elif killed == "supervisor":
        [supervisor] = site.nodes.processes("ray::SupervisorActor")
        supervisor.kill()
    elif killed == "node":
        site.nodes.replace_second_node()
    else:
        site.nodes.kill()
        site.start()
    until(lambda: len(attempts(tmp_path, 2) + attempts(tmp_path, 3)) > 2)
    gate.touch()

    assert handle.wait(180)["state"] == "done"
    assert [len(attempts(tmp_path, n)) for n in (0, 1)] == [1, 1], "finished steps did not run again"
    undisturbed = client.run(probe(*({"number": n, "model": 3} for n in range(6))))
    assert rows(handle) == rows(undisturbed)
    until(lambda: site.nodes.ask("free")["CPU"] == 2, 30)  # No reservation has outlived its owner.
