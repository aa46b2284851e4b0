"""Time the query loop: on a model that costs nothing, on the three-block CNN, and as it would feed GPUs.

    python benchmarks/query_loop.py DATA/cifar10 --before OLD/bin/python

`--before` is the interpreter of another installed release, such as 0.2.0. With a free model every tool has one
thread, and Quintain is timed on a whole inline campaign. On the CNN it is timed as a whole command with its cluster
up, and torchattacks has every core. The CNN is trained the first time, which takes about a minute more.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import bare
import cifar_cnn
import free_model
import torch
from square import P_INIT, time_peer, time_quintain, with_torchattacks

from quintain.core.metrics import rate

ATTACKS = ["square", "rays", "simba", "nes", "hopskipjump", "pgd"]
H100_ROWS = 5000
"""An assumed rate for ResNet-50 in float32 on one H100: 8.2 GFLOP a row at 60% of 67 TFLOP/s."""
TAIL_IMAGES, TAIL_BUDGET = 8, 2000


def campaigns(python: str, side: int, attacks: list[str], *size: int) -> dict[str, dict[str, float]]:
    """Rows and seconds by attack, in a process of its own."""
    command = [python, str(Path(free_model.__file__).resolve()), str(side), ",".join(attacks), *map(str, size)]
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("QUINTAIN", "MLFLOW"))}
    output = subprocess.check_output(command, env={**clean, "OMP_NUM_THREADS": "1"}, cwd=tempfile.gettempdir())
    return json.loads(output.splitlines()[-1])


def peer_rate(side: int, clock: str) -> float:
    """torchattacks' rows a second on one batch: of all the images or of a quarter, whichever is faster."""
    with tempfile.TemporaryDirectory() as folder:
        model, x, y = free_model.prepare(Path(folder), side)
    threat, rates = {"eps": free_model.EPS, "budget": free_model.SIZES[side][1]}, []
    for batch in (len(x) // 4, len(x)):
        start = time.process_time()
        run = time_peer(with_torchattacks, model, x[:batch], y[:batch], batch=batch, **threat)
        rates.append(run["rows"] / (run["seconds"] if clock == "wall" else time.process_time() - start))
    return max(rates)


def free(before: str | None, clock: str) -> None:
    print("| Pixels | Attack | Rows a second | × torchattacks | Before | × before |\n" + "|---" * 6 + "|")
    for side in free_model.SIZES:
        peer = peer_rate(side, clock)
        ours, old = (campaigns(python, side, ATTACKS) if python else {} for python in (sys.executable, before))
        rates, earlier = ({name: run["rows"] / run[clock] for name, run in each.items()} for each in (ours, old))
        for name, speed in rates.items():
            versus = f"{speed / peer:.1f}" if name == "square" else ""
            gain = f"{earlier[name]:,.0f} | {speed / earlier[name]:.1f}" if earlier else " | "
            print(f"| {side} | `{name}` | {speed:,.0f} | {versus} | {gain} |")
        print(f"| {side} | torchattacks' Square | {peer:,.0f} | | | |", flush=True)


def cnn(data: Path, work: Path, images: int) -> None:
    test, model, eps, budget = data / "test.parquet", cifar_cnn.prepare(data, work), 4 / 255, 1000
    campaign = {
        "family": "blackbox",
        "data": {"test": str(test.resolve()), "limit": images},
        "victims": [{"name": "factory", "call": f"{work.resolve()}/model.py:build"}],
        "threat": {"eps": eps, "budget": budget},
        "attacks": [{"name": "square", "p_init": P_INIT}],
    }
    runs: dict[str, Any] = {f"Quintain, `{place}`": time_quintain(campaign, place) for place in ("auto", "remote")}
    x, y = cifar_cnn.read([test], images)
    runs["torchattacks"] = time_peer(with_torchattacks, model, x, y, eps=eps, budget=budget, batch=128)
    print(f"\n| Square on the CNN, {images} images | Seconds | × torchattacks | Success | Rows |\n" + "|---" * 5 + "|")
    for name, run in runs.items():
        success, ratio = rate("", run["hits"], run["n"]), runs["torchattacks"]["seconds"] / run["seconds"]
        interval = f"{success.value:.1%} [{success.low:.1%}, {success.high:.1%}]"
        print(f"| {name} | {run['seconds']:.1f} | {ratio:.2f} | {interval} | {run['rows']:,} |", flush=True)


def derive(clock: str) -> None:
    """A step waits for the card, and the card for the host, so their times add. Work on pixels is the card's."""
    steps = campaigns(sys.executable, 32, ["square"], TAIL_IMAGES, TAIL_BUDGET)["square"]
    step = steps[clock] / TAIL_BUDGET
    ends = campaigns(sys.executable, 224, ["square"], 48, 1)["square"]
    image = ends[clock] / 48
    print(f"\nThe host takes {1000 * step:.2f} ms a step, and {1000 * image:.1f} ms to load, judge and store an image.")
    print(f"Derived, not run, for Square on a card that answers {H100_ROWS:,} rows a second:\n")
    print("| Images standing | Queries an image | One H100, rows a second | Eight |\n" + "|---" * 4 + "|")
    for standing, queries in ((512, 1000), (512, 100), (64, 1000), (8, 1000)):
        speed = 1 / (1 / H100_ROWS + step / standing + image / queries)
        print(f"| {standing} | {queries:,} | {speed:,.0f} | {8 * speed:,.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--before", help="the Python of an earlier release")
    parser.add_argument("--parts", nargs="+", choices=["free", "cnn", "derived"], default=["free", "cnn", "derived"])
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall", help="for the free model; `cpu` if busy")
    parser.add_argument("--images", type=int, default=512, help="for the CNN")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), help="where the trained CNN is kept")
    given = parser.parse_args()
    if "free" in given.parts:
        torch.set_num_threads(1)
        free(given.before, given.clock)
    if "cnn" in given.parts:
        torch.set_num_threads(bare.CORES)
        cnn(given.data, given.work, given.images)
    if "derived" in given.parts:
        derive(given.clock)


if __name__ == "__main__":
    main()
