"""Time every family through the Python client, at one size and at ten times it.

    python benchmarks/suite.py DATA [--only text stego] [--sizes 1] [--profile] [--peers]

DATA holds the folders that cases.py names. The cluster is up and its hosts hold the models; no result is cached.
Each run stands beside its baseline, on all cores. `--profile` also times the command, beside its model's best bare
rate, and says where the cores' time went. `--peers` then runs the other comparisons with peers.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import bare
import breakdown
import psutil
import sqlalchemy as sa
import torch
from cases import CASES, PHOTOS

from quintain.db import schema
from quintain.db.campaigns import rows
from quintain.jobs import Client

PEERS = [
    ["square.py", "cnn", "cifar10"],
    ["square.py", "resnet18", PHOTOS, "--peers", "torchattacks"],
    ["attacks.py", "cifar10"],
    ["campaign.py", "cifar10"],
    ["shortcuts.py", "--compile"],
    ["retrieval_map.py"],
    ["retrieval_sampler.py", "cifar10"],
    ["stego.py", "bossbase-128"],
    ["text.py", "chnsenticorp/ChnSentiCorp_htl_all.csv", "--text", "review", "--limit", "300", "--rankings", "delete"],
]
SPEED = ("client, s", "baseline, s", "× baseline")
PROFILE = ("command, s", "of bare", "largest process, MiB", *breakdown.PARTS)


def timed(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


class Trial:
    """One case in a workspace whose cluster is up."""

    def __init__(self, client: Client, name: str) -> None:
        self.client, self.case, self.file = client, CASES[name], client.settings.home / f"{name}.yaml"
        data = self.case.campaign["data"]
        data = data | {part: str(Path(path).absolute()) for part, path in data.items() if Path(str(path)).exists()}
        self.file.write_text(json.dumps({**self.case.campaign, "data": data}))
        warm = client.run(self.file, {self.case.key: 2})
        assert warm.status()["state"] == "done", warm.logs()["message"].to_pylist()
        keys = sa.select(schema.steps.c.key).join(schema.campaigns)
        self._own = keys.where(schema.campaigns.c.name == name).except_(keys.where(schema.campaigns.c.id == warm.id))
        client.run(self.file, {self.case.key: 2 * self.case.small})  # Now every host has the model.
        self._holder = psutil.Process(client.cluster.status()["pid"])

    def _forget(self) -> None:
        with self.client.database.write() as connection:
            connection.execute(schema.cache.delete().where(schema.cache.c.key.in_(self._own)))

    def _command(self, size: int) -> None:
        words = [Path(sys.executable).with_name("quintain"), "run", self.file, "--set", f"{self.case.key}={size}"]
        subprocess.run(words, env=self.client.settings.environment(), check=True, capture_output=True)

    def _workers(self) -> set[int]:
        """The live processes that have run its steps or hosted its models."""
        ran = rows(self.client.database, sa.select(schema.cache.c.provenance).where(schema.cache.c.key.in_(self._own)))
        return {step["provenance"][key] for step in ran for key in ("pid", "host_pid")} & set(psutil.pids())

    def against_baseline(self, size: int) -> tuple[float, float, int]:
        """The seconds of the Python client and of the baseline, and the model's rows."""
        self._forget()
        start = time.perf_counter()
        handle = self.client.run(self.file, {self.case.key: size})
        python, samples = time.perf_counter() - start, handle.results(samples=True)
        self._forget()
        with self.case.watch():
            Client(home=self.client.settings.home, executor="inline").run(self.file, self.case.watched(size))
        torch.set_num_threads(bare.CORES)
        return python, timed(lambda: self.case.baseline(size)), self.case.rows(samples)

    def profile(self, size: int, model_rows: int) -> list[str]:
        """The command's time and memory, and where the cores' time went."""
        self._forget()
        before, own = breakdown.cpu_seconds(self._holder), breakdown.children_seconds()
        with breakdown.peak_memory(self._holder) as peak:
            command = timed(lambda: self._command(size))
        used, own = breakdown.cpu_seconds(self._holder) - before, breakdown.children_seconds() - own
        workers = self._workers()
        self._forget()
        seen = breakdown.stacks(workers, lambda: self._command(size))
        shares = breakdown.shares(command * bare.CORES, own, used, workers, seen)
        of_bare = model_rows / bare.best_rate(self.case.ways()) / command
        return [f"{command:.1f}", f"{of_bare:.0%}", f"{peak[0] / 2**20:,.0f}", *(f"{x:.0%}" for x in shares.values())]

    def measure(self, size: int, profile: bool) -> list[str]:
        """The cells of its row."""
        python, baseline, model_rows = self.against_baseline(size)
        cells = [f"{python:.1f}", f"{baseline:.1f}", f"{baseline / python:.2f}"]
        return cells + (self.profile(size, model_rows) if profile else [])


@contextlib.contextmanager
def cluster(home: Path | str) -> Iterator[Client]:
    client = Client(home=home)
    client.cluster.up()
    try:
        yield client
    finally:
        client.cluster.down()


def line(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def heading(*names: str) -> str:
    return f"\n{line('case', 'samples', *names)}\n{'|---' * (len(names) + 2)}|"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--sizes", nargs="*", type=int, default=[1, 10], help="in multiples of each small case")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--peers", action="store_true")
    parser.add_argument("--home", type=Path, help="a workspace that keeps the trained models; by default a new one")
    given = parser.parse_args()
    for name in [name for name in os.environ if name.startswith(("QUINTAIN", "MLFLOW_TRACKING"))]:
        del os.environ[name]

    print(heading(*SPEED, *PROFILE * given.profile))
    with tempfile.TemporaryDirectory() as scratch:
        for name in given.only:
            with cluster(given.home or scratch) as client, contextlib.chdir(given.data):
                trial = Trial(client, name)
                for size in (times * trial.case.small for times in given.sizes):
                    print(line(name, size, *trial.measure(size, given.profile)), flush=True)
    for script, *words in PEERS * given.peers:
        print(f"\n{script}", flush=True)
        arguments = [given.data / word if (given.data / word).exists() else word for word in words]
        subprocess.run([sys.executable, Path(__file__).with_name(script), *arguments], check=True)


if __name__ == "__main__":
    main()
