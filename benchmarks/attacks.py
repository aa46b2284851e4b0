"""Each attack beside its namesakes in ART, Foolbox and torchattacks, on the CIFAR-10 CNN.

    python benchmarks/attacks.py DATA/cifar10 [--only square pgd]    # train*.parquet and test.parquet

Times are CPU seconds on one thread. A peer is timed on its attack call alone, and is given only the images
that the model classifies correctly. Quintain is timed on a whole uncached campaign: planning, decoding, judging
and storing too. A peer's rows are counted at the model, and its result is judged by Quintain's rule.
"""

import argparse
import functools
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cifar_cnn
import numpy as np
import peers
import torch
from square import Counted
from torch import Tensor, nn

from quintain.core.metrics import rate
from quintain.jobs import Client
from quintain.tasks.blackbox.threat import Threat

Peer = Callable[[nn.Module, Tensor, Tensor, Threat], Tensor]


@dataclass
class Match:
    title: str
    attack: dict[str, Any]
    threat: Threat
    rivals: dict[str, Peer]
    scale: int = 1
    """A cheap attack gets this many times the images."""


def matches(budget: int) -> list[Match]:
    linf, l2 = Threat(eps=4 / 255, budget=budget), Threat(norm="l2", eps=0.5, budget=budget)
    square = {"torchattacks": peers.torchattacks_square, "ART": peers.art_square}
    jump = {"Foolbox": peers.foolbox_hopskipjump, "ART": peers.art_hopskipjump}
    pixel = {"torchattacks": peers.torchattacks_one_pixel, "ART": peers.art_one_pixel}
    pgd = {"torchattacks": peers.torchattacks_pgd, "Foolbox": peers.foolbox_pgd, "ART": peers.art_pgd}
    simba = {basis: {"ART": functools.partial(peers.art_simba, basis)} for basis in ("dct", "px")}
    return [
        Match("square", {"name": "square", "p_init": peers.P_INIT}, linf, square),
        Match("square", {"name": "square", "p_init": peers.P_INIT}, l2, square),
        Match("hopskipjump", {"name": "hopskipjump"}, linf.replace(eps=8 / 255), jump),
        Match("hopskipjump", {"name": "hopskipjump"}, l2.replace(eps=1), jump),
        Match("nes", {"name": "nes"}, linf, {"Foolbox": peers.foolbox_nes}),
        Match("zoo", {"name": "zoo"}, l2, {"ART": peers.art_zoo}),
        Match("simba, DCT", {"name": "simba"}, l2, simba["dct"]),
        Match("simba, pixel", {"name": "simba", "basis": "pixel"}, l2, simba["px"]),
        Match("one-pixel", {"name": "one-pixel"}, Threat(norm="l0", eps=3, budget=budget), pixel),
        Match("pgd", {"name": "pgd"}, Threat(eps=2 / 255, budget=20), pgd, scale=12),
        Match("pgd", {"name": "pgd"}, Threat(norm="l2", eps=0.25, budget=20), pgd, scale=12),
    ]


def time_peer(peer: Peer, model: nn.Module, x: Tensor, y: Tensor, threat: Threat) -> dict[str, Any]:
    correct = model(x).argmax(1) == y
    x, y = x[correct], y[correct]
    counted = Counted(model).eval()
    torch.manual_seed(0), np.random.seed(0)
    start, began = time.process_time(), time.perf_counter()
    found = peer(counted, x, y, threat)
    seconds, wall = time.process_time() - start, time.perf_counter() - began
    wrong = (found.clamp(0, 1) == found).flatten(1).all(1) & (model(found).argmax(1) != y)
    broken = wrong.numpy() & (threat.distance(found.numpy(), x.numpy()) <= threat.radius)
    return {"seconds": seconds, "wall": wall, "rows": counted.rows, "hits": int(broken.sum()), "n": len(x)}


def time_quintain(match: Match, test: Path, work: Path, images: int, shard: int | None) -> dict[str, Any]:
    campaign = {
        "family": "blackbox",
        "data": {"test": str(test.resolve()), "limit": images},
        "victims": [{"name": "factory", "call": f"{work.resolve()}/model.py:build"}],
        "threat": match.threat.dump(),
        "attacks": [match.attack],
        "shard": shard,
    }
    with tempfile.TemporaryDirectory() as home:
        client = Client(home=home, executor="inline")
        client.run({**campaign, "data": {**campaign["data"], "limit": 1}})  # Imports and a new database.
        start = time.process_time()
        handle = client.run(campaign)
        seconds = time.process_time() - start
        samples = handle.results(samples=True).to_pydict()
    hits, misses = samples["outcome"].count("success"), samples["outcome"].count("failure")
    return {"seconds": seconds, "rows": sum(samples["queries"]), "hits": hits, "n": hits + misses}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), help="where the trained CNN is kept")
    parser.add_argument("--images", type=int, default=64)
    parser.add_argument("--budget", type=int, default=500)
    parser.add_argument("--only", nargs="+", help="attacks to run, by name")
    parser.add_argument("--peers", nargs="+", default=["ART", "Foolbox", "torchattacks"])
    parser.add_argument("--shard", type=int, help=f"Quintain's images per step; the peers' batch is {peers.BATCH}")
    given = parser.parse_args()
    torch.set_num_threads(1)
    test, model = given.data / "test.parquet", cifar_cnn.prepare(given.data, given.work).requires_grad_(False)
    chosen = [match for match in matches(given.budget) if not given.only or match.attack["name"] in given.only]
    for match in chosen:
        match.rivals = {name: peer for name, peer in match.rivals.items() if name in given.peers}
    chosen = [match for match in chosen if match.rivals]

    # Every peer runs first, as installed: Quintain's worker retunes the allocator of its process.
    results = []
    for match in chosen:
        x, y = cifar_cnn.read([test], given.images * match.scale)
        results.append({name: time_peer(peer, model, x, y, match.threat) for name, peer in match.rivals.items()})

    print(
        "| attack | threat | tool | success [95%] | n | rows per image | CPU s | × fastest peer |\n" + "|---" * 8 + "|"
    )
    for match, rivals in zip(chosen, results, strict=True):
        ours = time_quintain(match, test, given.work, given.images * match.scale, given.shard)
        fastest, threat = min(run["seconds"] for run in rivals.values()), match.threat
        eps = f"{threat.eps * 255:g}/255" if threat.norm == "linf" else f"{threat.eps:g}"
        for name, run in {"Quintain": ours, **rivals}.items():
            success, first = rate("", run["hits"], run["n"]), run is ours
            cells = [
                f"`{match.title}`" if first else "",
                f"{threat.norm} {eps}, {threat.budget:,} queries" if first else "",
                name,
                f"{success.value:.0%} [{success.low:.0%}, {success.high:.0%}]",
                run["n"],
                f"{run['rows'] / run['n']:,.0f}",
                f"{run['seconds']:.1f}",
                f"**{fastest / run['seconds']:.1f}**" if first else "",
            ]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
