"""What it costs to submit a part of a large folder of JPEG files, and to send all of it through S3.

    python benchmarks/shipping.py [--weed PATH] [--files 50000] [--large]

It starts SeaweedFS on loopback, and reads the number of requests from that server's own counters. The images are
generated, and `plan` stands for a submission: it ships, plans and asks the cache, and only leaves out the queue.
"""

import argparse
import contextlib
import io
import json
import os
import re
import resource
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

import numpy as np
from PIL import Image
from pyarrow import fs

from quintain.core.files import ImageFiles
from quintain.core.submission import Submission
from quintain.db.artifacts import Artifacts
from quintain.jobs import Client
from quintain.jobs.planning.document import JobFile
from quintain.jobs.planning.input_cache import InputCache

CLASSES, LIMIT = 1000, 100
MODEL = f"""
from torch import nn

def build():
    return nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, {CLASSES})).eval()
"""


def write_folder(folder, files, side):
    """Fifty images, made distinct by bytes after their end. Returns the folder's size."""
    rng, images = np.random.default_rng(0), []
    for _ in range(50):
        small = Image.fromarray(rng.integers(256, size=(side // 2, side // 2, 3), dtype=np.uint8))
        small.resize((side, side), Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG")
        images.append(file.getvalue())
    for number in range(CLASSES):
        (folder / f"class{number:03}").mkdir(parents=True)
    paths = (folder / f"class{number % CLASSES:03}/image{number:08}.jpg" for number in range(files))
    return sum(path.write_bytes(images[number % 50] + rng.bytes(16)) for number, path in enumerate(paths))


def campaign(scratch, test, limit=None):
    return {
        "name": "shipping",
        "family": "blackbox",
        "data": {"test": str(test), "limit": limit},
        "victims": {"name": "factory", "call": f"{scratch}/model.py:build"},
        "threat": {"eps": "4/255", "budget": 10},
        "attacks": "square",
    }


class Server:
    def __init__(self, port, metrics):
        self.options = f"endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"
        self._metrics = f"http://127.0.0.1:{metrics}/metrics"

    def url(self, path):
        return f"s3://bench/{path}?{self.options}"

    def requests(self):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self._metrics) as page:
            return int(sum(map(float, re.findall(r"^SeaweedFS_s3_request_total\S* (\S+)", page.read().decode(), re.M))))

    @contextlib.contextmanager
    def row(self, name, size=None):
        """Prints the block's CPU seconds in this process, its wall time and its requests."""
        before = time.process_time(), time.perf_counter(), self.requests()
        yield
        cpu, wall, requests = np.subtract((time.process_time(), time.perf_counter(), self.requests()), before)
        print(f"| {name} | {cpu:.2f} | {wall:.1f} | {requests:,.0f} | {size() if size else ''} |", flush=True)


@contextlib.contextmanager
def seaweed(weed, folder):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(9)]
        *ports, metrics = (each.getsockname()[1] for each in sockets)
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    keys = {"accessKey": os.environ["AWS_ACCESS_KEY_ID"], "secretKey": os.environ["AWS_SECRET_ACCESS_KEY"]}
    folder.mkdir()
    (folder / "s3.json").write_text(
        json.dumps({"identities": [{"name": "bench", "credentials": [keys], "actions": ["Admin"]}]})
    )
    command = [weed, "server", "-ip=127.0.0.1", "-s3", "-s3.config=s3.json", "-dir=.", "-master.telemetry=false"]
    command += ["-s3.port.iceberg=0", "-volume.max=64", "-master.volumeSizeLimitMB=1024", f"-metricsPort={metrics}"]
    command += [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            server = Server(ports[0], metrics)
            while process.poll() is None:
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", ports[0])):
                    break
                time.sleep(0.2)
            fs.FileSystem.from_uri(server.url("") + "&allow_bucket_creation=true")[0].create_dir("bench")
            yield server
        finally:
            process.kill()


def client_in(home, **settings):
    """With what a cluster's planner has imported before any submission."""
    client = Client(home=home, executor="inline", **settings)
    client._here.runner.warm(True)
    return client


def stored(client, total):
    size = sum(file.size for file in client.artifacts.files("objects"))
    return f"{size / 2**20:.1f} MiB, {size / total:.2%}"


def in_part(server, scratch, folder, files, total):
    for name, settings in (("local store", {}), ("S3", {"artifacts": server.url("part")})):
        client = client_in(scratch / f"part on {name}", **settings)
        for turn in ("first", "again"):
            with server.row(f"{LIMIT} of {files:,}, {name}, {turn}", lambda client=client: stored(client, total)):
                client.plan(campaign(scratch, folder, LIMIT))


def whole(server, scratch, folder, files, total):
    name, store = f"{files:,} files, {total / 2**20:.0f} MiB", server.url(folder.name)
    client = client_in(scratch / f"client of {folder.name}", artifacts=store)
    for turn in ("first", "again"):
        with server.row(f"All of {name}, S3, {turn}", lambda: stored(client, total)):
            plan = client._plan(JobFile.load(campaign(scratch, folder)), {}, Submission(turn))
    for worker in ("first", "second"):
        with server.row(f"A node's {worker} worker reads them"):
            inputs = InputCache(Artifacts(store), scratch / f"node of {folder.name}")
            images = ImageFiles(**plan.resolved[0]["data"]["test"]["path"]).folder(inputs)
            assert sum(map(len, images.read(images.names))) == total


def large(server, scratch):
    with (path := scratch / "large").open("wb") as file:
        file.truncate(5 * 2**30 + 2**20)
    artifacts = Artifacts(server.url("large"))

    def memory():
        return f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10:.0f} MiB"

    with server.row("A file of 5 GiB and 1 MiB is stored", memory), path.open("rb") as file:
        name = artifacts.put_file(file)
    with server.row("A node fetches it and checks its hash", memory):
        artifacts.place(name, scratch / "fetched")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--weed", default=shutil.which("weed"), help="SeaweedFS's program.")
    parser.add_argument("--files", type=int, default=50_000)
    parser.add_argument("--large", action="store_true", help="Only store and fetch one file of more than 5 GiB.")
    given = parser.parse_args()
    if not given.weed:
        parser.error("SeaweedFS was not found. Name it with --weed.")
    for name in [name for name in os.environ if name.startswith(("QUINTAIN", "MLFLOW_TRACKING", "AWS"))]:
        del os.environ[name]
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_ACCESS_KEY_ID="bench", AWS_SECRET_ACCESS_KEY="bench")

    print("| What | CPU, s | Wall, s | Requests | Stored, and its share of the folder |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name, seaweed(given.weed, (scratch := Path(name)) / "s3") as server:
        if given.large:
            return large(server, scratch)
        (scratch / "model.py").write_text(MODEL)
        # The second has the first's bytes in a tenth of the files, and the third has a tenth of both.
        shapes = {"many": (given.files, 128), "large": (given.files // 10, 420), "few": (given.files // 10, 128)}
        folders = [
            (scratch / key, files, write_folder(scratch / key, files, side)) for key, (files, side) in shapes.items()
        ]
        time.sleep(2)  # A file that was written a moment ago is hashed at every submission.
        in_part(server, scratch, *folders[0])
        for folder in folders:
            whole(server, scratch, *folder)
    return None


if __name__ == "__main__":
    main()
