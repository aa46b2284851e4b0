"""Rehearse a team's cluster on one Linux machine: a campaign must give a local run's rows through three faults.

    sudo python benchmarks/rehearsal.py [--weed PATH] [--postgres FOLDER] [--placement remote] [--keep]

A head, two nodes and a laptop share nothing but PostgreSQL, an S3 server (SeaweedFS) and an MLflow server. The laptop
runs a campaign on a folder and a model that only it has. Meanwhile the database is down for 60 s, then a node and the
laptop are cut off, and then the other node loses power. Every address is that of a namespace which this script makes.
"""

import argparse
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import sqlalchemy as sa
from machines import Machine, Network, isolate, until
from PIL import Image
from pyarrow import fs

from quintain.db import mirror, schema
from quintain.db.campaigns import rows
from quintain.jobs import Client

OUTAGE, PARTITION, SLOTS = 60, 45, 2
BIN = Path(sys.executable).parent
QUIET = {
    **mirror.QUIET,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_DEFAULT_REGION": "us-east-1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",  # The head reports even that statistics are off.
    "HF_HUB_OFFLINE": "1",
    "RAY_worker_niceness": "0",  # Or the workers of a busy machine starve.
}

MODEL = """
import socket
import time
from pathlib import Path

import numpy as np
import torch
from layers import linear

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = linear(np.load(Path(__file__).with_name("weights.npy")))

    def forward(self, images):
        if socket.gethostname().startswith("node"):  # As slow as a large model, so that the faults find it at work.
            time.sleep(0.5)
        return self.linear(images.flatten(1) - 0.5)

def build():
    return Net().eval()
"""
LAYERS = """
import torch

def linear(weights):
    layer = torch.nn.Linear(weights.shape[1], len(weights), bias=False)
    layer.weight.data = torch.tensor(weights, dtype=torch.float32)
    return layer
"""


def write_project(folder: Path, placement: str) -> None:
    """Images of four classes, faint enough that an attack breaks some, and a model in three files."""
    rng = np.random.default_rng(0)
    templates = rng.choice([-1.0, 1.0], (4, 16, 16, 3))
    for number in range(384):
        pixels = 0.5 + rng.uniform(0, 0.08) * templates[number % 4] + rng.normal(0, 0.1, (16, 16, 3))
        (path := folder / "images" / str(number % 4) / f"{number}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(pixels.clip(0, 1) * 255)).save(path)
    np.save(folder / "weights.npy", templates.transpose(0, 3, 1, 2).reshape(4, -1) / 8)
    (folder / "model.py").write_text(MODEL)
    (folder / "layers.py").write_text(LAYERS)
    campaign = {
        "family": "blackbox",
        "data": {"test": "images"},
        "victims": [{"name": "factory", "call": "model.py:build", "optimize": False}],
        "threat": {"norm": "linf", "eps": 0.03, "budget": 60},
        "attacks": ["square"],
        "shard": 8,
        "execution": {"placement": placement},
    }
    (folder / "campaign.yaml").write_text(json.dumps(campaign))


class Site:
    """The machines, set up as the manual says."""

    def __init__(self, network: Network, weed: Path, postgres: Path) -> None:
        machines = [Machine(network, name) for name in network.addresses]
        self.servers, self.head, *self.nodes, self.laptop = machines
        self._postgres, password = postgres, secrets.token_hex(8)
        keys = {"AWS_ACCESS_KEY_ID": secrets.token_hex(8), "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16)}
        shared = {
            "QUINTAIN_DB_URL": f"postgresql://quintain:{password}@servers/postgres",
            "QUINTAIN_ARTIFACTS": "s3://team/quintain?endpoint_override=servers:8333&scheme=http&region=us-east-1",
            "MLFLOW_TRACKING_URI": "http://servers:5000",
            "QUINTAIN_RAY_ADDRESS": "head:6379",
        }
        ray = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_kill_idle_workers_interval_ms": "0",
        }
        self.head.variables, self.laptop.variables = {**keys, **shared, **ray}, {**keys, **shared}
        for node in self.nodes:
            node.variables = {**keys, **ray}
        self._start_servers(weed, password, keys)

        # With this file the head takes itself for a launcher's, and asks no cloud's metadata address where it is.
        (self.head.disk / "home" / "ray_bootstrap_config.yaml").write_text("{}")
        self._start_ray(self.head, "--head", "--num-cpus=0", "--include-dashboard=false", "--disable-usage-stats")
        for node in self.nodes:
            self.join(node)
        self.head.run(BIN / "quintain", "cluster", "up")
        self.observer = Client(home=network.folder / "observer", db_url=shared["QUINTAIN_DB_URL"])

    def _start_servers(self, weed: Path, password: str, keys: dict[str, str]) -> None:
        servers, (access, secret) = self.servers, keys.values()
        identity = {"name": "team", "credentials": [{"accessKey": access, "secretKey": secret}], "actions": ["Admin"]}
        (servers.disk / "s3.json").write_text(json.dumps({"identities": [identity]}))
        (servers.disk / "s3").mkdir()
        s3 = "-s3 -s3.config=s3.json -dir=s3 -master.telemetry=false -master.volumeSizeLimitMB=256 -volume.max=64"
        servers.start(weed, "server", f"-ip={servers.address}", *s3.split(), log="s3")
        mlflow = "--workers=1 --allowed-hosts=servers:5000 --backend-store-uri=sqlite:///mlflow.db"
        no_jobs = "MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false"
        servers.start(
            "env",
            no_jobs,
            BIN / "python",
            "-m",
            "mlflow",
            "server",
            f"--host={servers.address}",
            *mlflow.split(),
            log="mlflow",
        )
        (servers.disk / "password").write_text(password)
        self._as_postgres("initdb", "--username=quintain", "--pwfile=password", "--auth=scram-sha-256", "-E", "UTF8")
        with (servers.disk / "postgres" / "pg_hba.conf").open("a") as rules:
            rules.write("host all all samenet scram-sha-256\n")
        self.start_database()
        for port in (8333, 5000):
            until(lambda port=port: _listens(servers.address, port), f"the server on port {port}")
        address = {"endpoint_override": "servers:8333", "scheme": "http", "region": "us-east-1"}
        self.s3 = fs.S3FileSystem(access_key=access, secret_key=secret, allow_bucket_creation=True, **address)
        self.s3.create_dir("team")

    def _as_postgres(self, program: str, *words: str) -> None:
        self.servers.run("runuser", "-u", "postgres", "--", self._postgres / program, "--pgdata=postgres", *words)

    def start_database(self) -> None:
        self._as_postgres("pg_ctl", "start", "--log=postgres/log", "-o", "-c listen_addresses=servers -k /tmp")

    def crash_database(self) -> None:
        self._as_postgres("pg_ctl", "stop", "--mode=immediate")

    def join(self, node: Machine) -> None:
        self._start_ray(node, "--address=head:6379", f"--num-cpus={SLOTS}")

    @staticmethod
    def _start_ray(machine: Machine, *words: str) -> None:
        own = (f"--node-ip-address={machine.address}", f"--object-store-memory={2**28}", "--include-log-monitor=false")
        command = (BIN / "python", "-m", "ray.scripts.scripts", "start", *words, *own)
        for _ in range(4):  # On a busy machine a raylet may give up waiting for its own agent.
            if not machine.start(*command, start_new_session=True).wait(300):
                return
            machine.end_processes()
        raise RuntimeError(f"Ray did not start on {machine.name}.")

    def read(self, table: sa.Table, *where: Any) -> list[dict[str, Any]]:
        return rows(self.observer.database, sa.select(table).where(*where))

    def shards(self) -> list[dict[str, Any]]:
        """The finished steps of the attack."""
        return [
            step for step in self.read(schema.steps, schema.steps.c.state == "done") if "samples" in step["outputs"]
        ]

    def await_shard_on(self, *nodes: Machine) -> None:
        def counts() -> list[int]:
            ran = [step["provenance"]["node"] for step in self.shards()]
            return [ran.count(node.name) for node in nodes]

        before = counts()
        until(lambda: all(map(int.__gt__, counts(), before)), f"a step to end on {[node.name for node in nodes]}")

    def supervisor_epoch(self) -> int:
        return int(self.read(schema.leases, schema.leases.c.name == "cluster")[0]["epoch"])

    def retried(self) -> int:
        return len(self.read(schema.logs, schema.logs.c.message.contains("trying again")))


def _listens(address: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((address, port)) == 0


def check(holds: object, claim: str) -> None:
    print(time.strftime("%H:%M:%S"), "ok    " if holds else "FAILED", claim, flush=True)
    if not holds:
        raise SystemExit(1)


def database_outage(site: Site) -> None:
    """For its first half the server is silent, and for the second it refuses connections."""
    hosts, epoch = [node.processes("ray::Host") for node in site.nodes], site.supervisor_epoch()
    site.servers.drop_packets(port=5432)
    began = time.time()
    site.crash_database()
    time.sleep(OUTAGE / 2)
    site.servers.reconnect()
    time.sleep(OUTAGE / 2)
    stored = site.s3.get_file_info(fs.FileSelector("team/quintain/objects", recursive=True))
    meanwhile = {
        file.base_name for file in stored if file.extension == "parquet" and file.mtime.timestamp() > began + 1
    }
    site.start_database()
    back = time.time()

    def unrecorded() -> set[str]:
        done = site.read(schema.steps, schema.steps.c.state == "done")
        return meanwhile - {name for step in done for name in step["outputs"].values()}

    until(lambda: not unrecorded(), "the steps that ended in the outage to be recorded", 60)
    ended = [step for step in site.shards() if step["outputs"]["samples"] in meanwhile]
    recorded = f"were recorded {time.time() - back:.1f} s after"
    check(ended, f"{len(ended)} steps ended in {back - began:.0f} s without SQL, and {recorded}")
    site.await_shard_on(*site.nodes)
    check({step["attempts"] for step in site.shards()} == {1} and not site.retried(), "no step ran twice")
    check(site.supervisor_epoch() == epoch, "the supervisor kept its lease")
    alive = all(before <= node.processes("ray::Host") for before, node in zip(hosts, site.nodes, strict=True))
    check(alive and any(hosts), f"all {sum(map(len, hosts))} hosts lived through it")


def partition(site: Site) -> None:
    node, before = site.nodes[0], site.retried()
    for machine in (node, site.laptop):
        machine.drop_packets()
    began = time.monotonic()
    until(lambda: site.retried() > before, "the steps of the node that is cut off to be tried again")
    check(True, f"{node.name} was cut off, and its steps were tried again after {time.monotonic() - began:.0f} s")
    time.sleep(max(0, began + PARTITION - time.monotonic()))
    for machine in (node, site.laptop):
        machine.reconnect()
    until(lambda: not node.processes("ray::Host"), "Ray to give the node up")
    site.join(node)  # Ray never takes a node back, so its service manager starts it again.
    site.await_shard_on(node)


def lost_node(site: Site) -> None:
    node, before, began = site.nodes[1], site.retried(), time.monotonic()
    node.drop_packets()  # Or its kernel would say goodbye on every connection.
    node.power_off()
    until(lambda: site.retried() > before, "the steps of the lost node to be tried again")
    check(True, f"{node.name} lost power, and its steps were tried again after {time.monotonic() - began:.0f} s")


def rehearse(site: Site, placement: str) -> None:
    laptop, command = site.laptop, (BIN / "quintain", "run", "project/campaign.yaml", "--json")
    write_project(laptop.disk / "project", placement)
    run = laptop.start(*command, stdout=subprocess.PIPE)
    until(lambda: run.poll() is not None or site.read(schema.campaigns), "the submission")
    check(run.poll() is None, "the laptop has submitted its campaign")
    site.await_shard_on(*site.nodes)
    for fault in (database_outage, partition, lost_node):
        fault(site)
    site.nodes[0].run("hostname", "quick")  # The model need not be slow any longer.
    printed = run.communicate(timeout=900)[0]
    check(run.returncode == 0, "`quintain run` went on to the end")
    metrics = json.loads(printed)
    samples = json.loads(laptop.run(BIN / "quintain", "results", metrics[0]["campaign"], "--samples", "--json"))

    until(lambda: not mirror.backlog(site.observer.database)[0], "MLflow to catch up")
    mlflow = mirror.import_mlflow().MlflowClient("http://servers:5000")
    runs = mlflow.search_runs([mlflow.get_experiment_by_name("quintain/blackbox").experiment_id])
    mirrored = {(each.data.params.get("attack"), *metric) for each in runs for metric in each.data.metrics.items()}
    recorded = {(row["attack"], row["metric"], row["value"]) for row in metrics if row["value"] is not None}
    check(len(runs) == len(site.read(schema.cells)) + 1 and recorded <= mirrored, "MLflow has each cell once")

    laptop.variables = {}
    local_metrics = json.loads(laptop.run(*command, "--inline"))
    local_samples = laptop.run(BIN / "quintain", "results", local_metrics[0]["campaign"], "--samples", "--json")
    outcomes = [row["outcome"] for row in samples]
    counts = {outcome: outcomes.count(outcome) for outcome in sorted(set(outcomes))}
    check(counts.keys() == {"failure", "skipped", "success"}, f"the outcomes are {counts}")
    for name, found, local in (("sample", samples, json.loads(local_samples)), ("metric", metrics, local_metrics)):
        found, local = ([{**row, "campaign": None} for row in each] for each in (found, local))
        check(found == local, f"all {len(found)} {name} rows are those of a local run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    debian = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
    parser.add_argument("--weed", type=Path, default=shutil.which("weed"), help="SeaweedFS's program.")
    parser.add_argument("--postgres", type=Path, default=debian, help="The folder that holds initdb and pg_ctl.")
    parser.add_argument("--placement", default="auto", help="The campaign's `execution.placement`.")
    parser.add_argument("--keep", action="store_true", help="Keep the machines' disks and logs.")
    given = parser.parse_args()
    if not (given.weed and given.postgres):
        parser.error("SeaweedFS or PostgreSQL was not found. Name it with --weed or --postgres.")
    weed, postgres = given.weed.resolve(), given.postgres.resolve()
    isolate({"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin", "LANG": "C.UTF-8", "OMP_NUM_THREADS": "1", **QUIET})

    folder = Path(tempfile.mkdtemp(prefix="rehearsal-", dir="/tmp"))
    os.environ["HOME"] = str(folder)
    programs = (
        Path(sys.prefix),
        Path(sys.base_prefix),
        Path(__file__).resolve().parents[1],
        weed.parents[1],
        postgres.parent,
    )
    network = Network(folder, ("servers", "head", "node1", "node2", "laptop"), programs)
    try:
        rehearse(Site(network, weed, postgres), given.placement)
    finally:
        network.close()
        if given.keep:
            print(f"The disks and logs are in {folder}.")
        else:
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
