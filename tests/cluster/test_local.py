"""The local cluster, through the command line as a user meets it."""

import asyncio
import ipaddress
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import sqlalchemy as sa
from engine_kit import QUINTAIN, probe, quintain, until, write

from quintain.core import versions
from quintain.core.errors import QuintainError
from quintain.db import campaigns, mirror, schema
from quintain.jobs import Client

pytestmark = pytest.mark.cluster


def family_of(client):
    daemon = psutil.Process(client.cluster.status()["pid"])
    return [daemon, *daemon.children(recursive=True)]


def survivors(processes):
    return [process for process in processes if process.is_running() and process.status() != "zombie"]


def samples(handle):
    return handle.results(samples=True).drop_columns("campaign").to_pylist()


@pytest.fixture
def fresh(tmp_path):
    client = Client(home=tmp_path / "home", workers=2)
    yield client
    client.cluster.down()


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    client = Client(home=tmp_path_factory.mktemp("up"), attempts=3)
    quintain("cluster", "up", "--workers", 2, home=client.settings.home, QUINTAIN_ATTEMPTS="3")
    yield client
    processes = family_of(client)
    quintain("cluster", "down", home=client.settings.home)
    assert survivors(processes) == []


@pytest.mark.skipif(not shutil.which("strace") and not os.environ.get("CI"), reason="needs strace")
def test_a_default_run_stays_on_loopback_and_leaves_nothing_running(tmp_path, campaign):
    trace, file = tmp_path / "trace", write(tmp_path / "c.yaml", campaign())
    calls = "trace=connect,bind,sendto,sendmsg,sendmmsg,execve"
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-s", "200", "-e", calls, "-e", "signal=none", "-o", trace]
    environment = {**os.environ, "QUINTAIN_HOME": str(tmp_path / "home"), "QUINTAIN_WORKERS": "2"}
    environment.pop("CI", None)  # MLflow turns its telemetry off by itself when it sees CI or pytest.
    environment.pop("PYTEST_CURRENT_TEST", None)
    # strace returns only when every process that it follows has ended.
    subprocess.run([*strace, QUINTAIN, "run", file], env=environment, check=True, timeout=300, capture_output=True)

    text = trace.read_text(errors="replace")
    found = re.findall(r'htons\((\d+)\)[^}]*?(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', text)
    addresses = {ipaddress.ip_address(address.removeprefix("::ffff:")) for _, address in found}
    assert "gcs_server" in text and len(found) > 10, "the trace saw the cluster"
    assert [address for address in addresses if not address.is_loopback] == []
    assert "53" not in {port for port, _ in found}, "no name was looked up"
    assert "dashboard/dashboard.py" not in text
    assert mirror.backlog(Client(home=tmp_path / "home").database) == (0, None)


def test_ctrl_c_cancels_and_ends_the_cluster(fresh, tmp_path):
    file = write(tmp_path / "c.yaml", probe({"number": 1, "gate": str(tmp_path / "never"), "trace": str(tmp_path)}))
    # A shell's background job ignores SIGINT, and so would its children.
    command = ["env", "--default-signal=INT", QUINTAIN, "run", file]
    run = subprocess.Popen(command, env=fresh.settings.environment())
    until(lambda: list(tmp_path.glob("step-*")))
    processes = family_of(fresh)
    run.send_signal(signal.SIGINT)
    assert run.wait(60) == 130
    assert survivors(processes) == []
    assert fresh.list()["state"].to_pylist() == ["cancelled"]


def test_training_continues_from_its_checkpoint_after_everything_dies(fresh, campaign, evaluate):
    keys = {"victims": [{"name": "small-cnn", "width": 4, "epochs": 60, "threads": 1}]}
    handle = fresh.submit(campaign(**keys))
    until(lambda: [path for path in fresh.settings.home.glob("artifacts/checkpoints/*") if not path.suffix])
    for process in family_of(fresh):
        process.kill()
    [checkpoint] = [path for path in fresh.settings.home.glob("artifacts/checkpoints/*") if not path.suffix]
    until(lambda: not fresh.cluster.daemon.alive())

    assert handle.resume().wait(240)["state"] == "done"
    assert "resumed from a checkpoint" in str(campaigns.rows(fresh.database, sa.select(schema.steps.c.provenance)))
    assert not checkpoint.exists()
    assert samples(handle) == evaluate(**keys)[0]
    until(lambda: not fresh.cluster.daemon.alive())  # It was never pinned, so it leaves with the queue empty.
    assert mirror.backlog(fresh.database) == (0, None)


def test_workers_placements_and_the_inline_executor_give_the_same_rows(up, campaign, evaluate):
    keys = {
        "victims": [{"name": "small-cnn", "width": 4, "epochs": 3}],
        "attacks": ["square", {"name": "nes", "loss": "scale-free"}],
        "defenses": ["none", "sat"],
        "shard": 16,
        "threat": {"eps": 0.04, "budget": 60},
    }
    inline = evaluate(**keys)[0]
    assert {"success", "failure", "skipped"} == {row["outcome"] for row in inline}
    for execution in ({"workers": 1}, {"placement": "beside"}, {"placement": "remote"}):
        with up.database.write() as connection:
            connection.execute(schema.cache.delete())
        handle = up.run(campaign(**keys, execution=execution))
        assert samples(handle) == inline
        ran = sa.select(schema.steps).where(
            schema.steps.c.campaign_id == handle.id, schema.steps.c.title.contains("images")
        )
        shards = campaigns.rows(up.database, ran)
        assert {(step["attempts"], step["provenance"]["placement"]) for step in shards} == {
            (1, execution.get("placement", "beside"))
        }


def test_broken_steps_fail_their_own_cells_alone(up, tmp_path):
    faults = [{"number": n, "model": 2, "fault": fault} for n, fault in enumerate([None, "raise", "exit"])]
    done = quintain("run", write(tmp_path / "c.yaml", probe(*faults)), "--json", home=up.settings.home, check=False)
    [row] = json.loads(done.stdout)
    cells = up.cells(row["campaign"])
    assert (done.returncode, [cell["state"] for cell in cells]) == (1, ["done", "failed", "failed"])
    assert "ZeroDivisionError" in cells[1]["error"] and "Traceback" in cells[1]["error"]
    assert "process died" in cells[2]["error"]
    assert "hunter2" not in done.stderr + quintain("logs", row["campaign"], home=up.settings.home).stdout


def test_a_hung_step_is_killed_at_its_deadline(up):
    handle = up.run(probe({"number": 1, "model": 2, "fault": "hang"}, execution={"deadline": 1}))
    assert "no progress for 1 s" in up.cells(handle.id)[0]["error"]
    until(lambda: up.cluster.status()["running"] == 0)


@pytest.mark.parametrize("placement", ["beside", "remote"])
def test_submit_follow_cancel_and_resume(up, tmp_path, placement):
    home, gate = up.settings.home, tmp_path / "gate"
    steps = [{"number": 7}, {"number": 8, "model": 2, "gate": str(gate), "trace": str(tmp_path)}]
    file = write(tmp_path / "c.yaml", probe(*steps, execution={"placement": placement}))
    campaign = quintain("submit", file, home=home).stdout.strip()
    until(lambda: len(up.results(campaign)) and list(tmp_path.glob("step-8-*")))
    assert up.results(campaign, samples=True)["step"].to_pylist() == [7] * 4
    assert [row["id"] for row in json.loads(quintain("status", "--json", home=home).stdout)] == [campaign]

    quintain("cancel", campaign, home=home)
    until(lambda: up.cluster.status()["running"] == 0)
    assert quintain("wait", campaign, home=home, check=False).returncode == 1
    gate.touch()
    quintain("resume", campaign, home=home)
    assert [row["step"] for row in json.loads(quintain("wait", campaign, "--json", home=home).stdout)] == [7, 8]


def test_handles_can_be_awaited_together(up):
    async def both():
        handles = [up.submit(probe({"number": 20})), up.submit(probe({"number": 21, "fault": "raise"}))]
        return await asyncio.gather(*handles, return_exceptions=True)

    table, error = asyncio.run(both())
    assert table["metric"].to_pylist() == ["distance"]
    assert isinstance(error, QuintainError)


def test_a_client_imports_neither_torch_nor_ray(up, tmp_path, campaign):
    code = "import sys; from quintain.jobs import Client; Client().run(sys.argv[1])"
    code += "; print({'torch', 'ray'} & {*sys.modules})"
    command = [sys.executable, "-c", code, write(tmp_path / "c.yaml", campaign())]
    assert subprocess.check_output(command, env=up.settings.environment(), text=True) == "set()\n"


def test_a_version_mismatch_is_named(up, monkeypatch):
    monkeypatch.setattr(versions, "quintain", lambda: "0.0.1+old")
    with pytest.raises(QuintainError, match=r"quintain 0\.0\.1\+old here but \S+ on the cluster"):
        up.submit(probe({"number": 1}))


def test_a_submission_outlives_two_deaths_of_the_planner(up, tmp_path):
    (tmp_path / "fatal.py").write_text(
        f"import os, pathlib\nlives = pathlib.Path('{tmp_path}', 'li' + 'ves')\n"
        "with lives.open('a') as file: file.write('.')\nif len(lives.read_text()) < 3: os._exit(1)\n"
    )
    campaign = probe({"number": 30})
    campaign["plugins"].append(str(tmp_path / "fatal.py"))
    assert up.plan(campaign)["steps"] == 2
