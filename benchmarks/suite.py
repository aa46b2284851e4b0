"""Time every family through the command line and the Python client, at one size and at ten times it.

    python benchmarks/suite.py DATA [--only text stego] [--peers]

DATA holds the folders that CASES names. No default was tuned on these inputs. Models are trained first and the
cluster is up; nothing else is cached. `--peers` then runs each family's benchmark beside its peer or baseline.

A third run, inline on one core, measures the time inside torch modules and their backward passes. Divided among the
cores, that is the least that the command could take with these batches; "model" is its share of the command's time.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import psutil
import sqlalchemy as sa
import torch

from quintain.db import schema
from quintain.jobs import Client

CORES = len(os.sched_getaffinity(0))
MNIST = {"train": "mnist/train.parquet", "test": "mnist/test.parquet"}
PHOTOS = "imagenet-sample/images.parquet"

CASES = {
    "blackbox": (
        "data.limit",
        64,
        {
            "family": "blackbox",
            "data": MNIST,
            "victims": [{"name": "resnet18", "width": 8, "epochs": 1}],
            "threat": {"eps": 0.1, "budget": 100},
            "attacks": ["square", "nes"],
        },
    ),
    "blackbox-224": (
        "data.limit",
        8,
        {
            "family": "blackbox",
            "data": {"test": PHOTOS},
            "victims": ["timm/resnet18.a1_in1k"],
            "threat": {"eps": "4/255", "budget": 30},
            "attacks": ["rays"],
        },
    ),
    "retrieval": (
        "data.limit",
        32,
        {
            "family": "retrieval",
            "data": MNIST,
            "victims": [{"name": "hashnet", "bits": 64, "epochs": 1, "backbone": {"name": "small-cnn", "epochs": 1}}],
            "attacks": [{"name": "p2p", "steps": 100}],
        },
    ),
    "stego": (
        "trials.count",
        100,
        {
            "family": "stego",
            "data": {"covers": "covers-256/covers.parquet"},
            "train": {"embedder": "hill", "payloads": [0.4]},
            "detectors": [{"name": "milgcn", "epochs": 1}],
            "trials": {"users": 50, "images": 200},
        },
    ),
    "text": (
        "data.limit",
        32,
        {
            "family": "text",
            "task": "emotion-cause",
            "data": {"path": "ecpe/data_pair.txt"},
            "victims": [{"name": "char-cnn", "epochs": 4}],
            "threat": {"budget": 200},
            "attacks": ["whd"],
        },
    ),
}

PEERS = {
    "blackbox": [["square.py", "cnn", "cifar10"], ["attacks.py", "cifar10"]],
    "blackbox-224": [["square.py", "resnet18", PHOTOS]],
    "retrieval": [["retrieval_map.py"], ["retrieval_sampler.py", "cifar10"]],
    "stego": [["stego.py", "bossbase-128"]],
    "text": [["text.py", "chnsenticorp/ChnSentiCorp_htl_all.csv", "--text", "review"]],
}


@contextlib.contextmanager
def peak_memory(client):
    """Yields a list whose one entry becomes the most memory that any of the cluster's processes held."""
    holder, peak, over = psutil.Process(client.cluster.status()["pid"]), [0], threading.Event()

    def watch():
        while not over.wait(0.5):
            with contextlib.suppress(psutil.Error):
                peak[0] = max(peak[0], *(each.memory_info().rss for each in holder.children(recursive=True)))

    threading.Thread(target=watch, daemon=True).start()
    yield peak
    over.set()


def model_seconds(run):
    """The time that `run` spends in outermost calls of torch modules and in backward passes."""
    total, inside = 0.0, False

    def timed(function):
        def call(*arguments, **options):
            nonlocal total, inside
            if inside:
                return function(*arguments, **options)
            inside, start = True, time.thread_time()
            try:
                return function(*arguments, **options)
            finally:
                total, inside = total + time.thread_time() - start, False

        return call

    with (
        mock.patch.object(torch.nn.Module, "__call__", timed(torch.nn.Module.__call__)),
        mock.patch.object(torch.autograd, "grad", timed(torch.autograd.grad)),
    ):
        run()
    return total


def measure(client, name):
    key, small, campaign = CASES[name]
    file = client.settings.home / f"{name}.yaml"
    file.write_text(json.dumps({**campaign, "data": {k: str(Path(v).absolute()) for k, v in campaign["data"].items()}}))
    warm = client.run(file, {key: 2})
    assert warm.status()["state"] == "done", warm.logs()["message"].to_pylist()
    warmed = sa.select(schema.steps.c.key).join(schema.campaigns).where(schema.campaigns.c.id == warm.id)
    own = sa.select(schema.steps.c.key).join(schema.campaigns).where(schema.campaigns.c.name == name)

    def afresh(run):
        with client.database.write() as connection:
            connection.execute(schema.cache.delete().where(schema.cache.c.key.in_(own.except_(warmed))))
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    inline = Client(home=client.settings.home, executor="inline")
    for size in (small, 10 * small):
        words = [Path(sys.executable).with_name("quintain"), "run", file, "--set", f"{key}={size}"]
        options = {"env": client.settings.environment(), "check": True, "capture_output": True}
        with peak_memory(client) as peak:
            command = afresh(lambda: subprocess.run(words, **options))  # noqa: B023
        python = afresh(lambda: client.run(file, {key: size}))  # noqa: B023
        model = model_seconds(lambda: afresh(lambda: inline.run(file, {key: size})))  # noqa: B023
        share = model / CORES / command
        print(f"| {name} | {size} | {command:.1f} | {python:.1f} | {share:.0%} | {peak[0] / 2**20:,.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--peers", action="store_true")
    parser.add_argument("--home", type=Path, help="a workspace that keeps the trained models; by default a new one")
    given = parser.parse_args()
    for name in [name for name in os.environ if name.startswith(("QUINTAIN", "MLFLOW_TRACKING"))]:
        del os.environ[name]

    print("| case | samples | command, s | client, s | model | largest process, MiB |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        client = Client(home=given.home or scratch)
        client.cluster.up()
        try:
            with contextlib.chdir(given.data):
                for name in given.only:
                    measure(client, name)
        finally:
            client.cluster.down()
    for script, *words in (command for name in given.only * given.peers for command in PEERS[name]):
        print(f"\n{script}", flush=True)
        arguments = [given.data / word if (given.data / word).exists() else word for word in words]
        subprocess.run([sys.executable, Path(__file__).with_name(script), *arguments], check=True)


if __name__ == "__main__":
    main()
