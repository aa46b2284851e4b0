"""Time embedding and features beside a plain conseal + sealwatch loop, and trials from cached features, in one run.

    python benchmarks/stego.py DATA/bossbase [--embedder hill] [--inline]

Quintain runs whole campaigns from an empty workspace, so its time includes planning, decoding and storing. The loop
is timed on its calls alone, in one process, on a sample of the same covers. `--inline` keeps Quintain to one core
and compares CPU time; otherwise it runs on a local cluster that is already up, and wall time is compared.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import conseal
import sealwatch

from quintain.jobs import Client
from quintain.tasks.images.data.unlabelled import open_source
from quintain.tasks.stego.planes import read_plane

PAYLOADS = [0.1, 0.2, 0.4]
LOOPED = 16


def loop(covers: Path, embedder: str, backend: str, clock: Callable[[], float]) -> float:
    """Seconds for one cover's features and those of its three stego versions."""
    simulate = getattr(conseal, embedder.replace("-", "")).simulate_single_channel
    images = [read_plane(*file, "spatial").values for file in open_source(covers).read(range(LOOPED))]
    simulate(images[0], 0.4, seed=0)
    start = clock()
    with getattr(sealwatch, backend), getattr(conseal, backend if embedder == "hill" else "BACKEND_PYTHON"):
        for seed, image in enumerate(images):
            for version in (image, *(simulate(image, payload, seed=seed) for payload in PAYLOADS)):
                sealwatch.tools.flatten(sealwatch.spam.extract(version))
    return (clock() - start) / LOOPED


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("covers", type=Path, help="a folder of images or of Parquet files")
    parser.add_argument("--embedder", default="s-uniward", choices=["s-uniward", "wow", "hill", "hugo", "mipod"])
    parser.add_argument("--limit", type=int, default=2000)
    parser.add_argument("--detectors", nargs="*", default=["milgcn", "mean-score", "mmd-cluster"])
    parser.add_argument("--inline", action="store_true")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.inline else time.perf_counter
    count = min(arguments.limit, len(open_source(arguments.covers).photos))

    with tempfile.TemporaryDirectory() as home:
        client = Client(home=home, executor="inline" if arguments.inline else "ray")

        def timed(**keys: Any) -> float:
            data = {"covers": str(arguments.covers), "limit": count, "split": [0.1, 0, 0.9]}
            train = {"embedder": arguments.embedder, "payloads": PAYLOADS}
            start = clock()
            handle = client.run({"family": "stego", "data": data, "train": train, **keys})
            assert handle.status()["state"] == "done", client.cells(handle.id)
            return clock() - start

        if not arguments.inline:
            client.cluster.up()
        try:
            # Every cover is embedded at three payloads. The smallest training and trial come with it.
            least = {"detectors": "mean-score", "screen": {"epochs": 1}, "trials": {"count": 1}}
            timed(**least, data={"covers": str(arguments.covers), "limit": 32})  # Imports, as for the loop.
            ours = timed(**least) / count
            print(f"Quintain: {1000 * ours:.2f} ms a cover")
            for backend in ("BACKEND_PYTHON", "BACKEND_RUST"):
                theirs = loop(arguments.covers, arguments.embedder, backend, clock)
                print(f"Loop with {backend}: {1000 * theirs:.1f} ms a cover, {theirs / ours:.1f} times as long")
            for payload in (0.4, 0.2) if arguments.detectors else ():
                timed(**least, payloads=payload)  # A campaign of one payload has features of its own.
            for detector in arguments.detectors:
                timed(detectors=detector, trials={"count": 1})  # Training.
                first, further = (timed(detectors=detector, payloads=payload) for payload in (0.4, 0.2))
                print(f"{detector}, 100 trials of 100 × 200: first cell {first:.2f} s, next cell {further:.2f} s")
        finally:
            if not arguments.inline:
                client.cluster.down()


if __name__ == "__main__":
    main()
