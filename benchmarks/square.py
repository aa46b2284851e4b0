"""Time `quintain run` beside torchattacks' and ART's Square, and beside the bare model, in one run.

    python benchmarks/square.py cnn DATA/cifar10            # train*.parquet and test.parquet
    python benchmarks/square.py resnet18 DATA/images.parquet  # ImageNet photos

Quintain is timed as a whole command, with its cluster up and nothing cached. A peer is timed on the attack
call alone, on all cores. Rows are counted at the model, and every result is judged by the same rule.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import bare
import cifar_cnn
import numpy as np
import torch
from torch import Tensor, nn

from quintain.core.metrics import rate
from quintain.tasks.images.data.parquet import ParquetReader
from quintain.tasks.images.victims.layers import Normalise

P_INIT = 0.3


class Counted(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.rows = model, 0

    def forward(self, x: Tensor) -> Tensor:
        self.rows += len(x)
        return self.model(x)


def with_torchattacks(model: nn.Module, x: Tensor, y: Tensor, eps: float, budget: int, batch: int) -> Tensor:
    import torchattacks

    attack = torchattacks.Square(model, eps=eps, n_queries=budget, p_init=P_INIT)
    return torch.cat([attack(*part) for part in zip(x.split(batch), y.split(batch), strict=True)])


def with_art(model: nn.Module, x: Tensor, y: Tensor, eps: float, budget: int, batch: int) -> Tensor:
    from art.attacks.evasion import SquareAttack
    from art.estimators.classification import PyTorchClassifier

    classes = model(x[:1]).shape[1]
    wrapped = PyTorchClassifier(model, nn.CrossEntropyLoss(), tuple(x.shape[1:]), classes, clip_values=(0, 1))
    attack = SquareAttack(wrapped, eps=eps, max_iter=budget, p_init=P_INIT, batch_size=batch, verbose=False)
    return torch.from_numpy(attack.generate(x.numpy(), np.eye(classes)[y]))


def time_peer(peer: Callable[..., Tensor], model: nn.Module, x: Tensor, y: Tensor, **settings: Any) -> dict[str, Any]:
    with torch.no_grad():
        peer(model, x[:2], y[:2], **{**settings, "budget": 2})  # Imports are not the peer's time.
        counted = Counted(model).eval()
        start = time.perf_counter()
        found = peer(counted, x, y, **settings)
        seconds = time.perf_counter() - start
        correct, still = (torch.cat([model(part).argmax(1) for part in each.split(32)]) == y for each in (x, found))
    broken = correct & ~still & ((found - x).abs().flatten(1).amax(1) <= settings["eps"] + 1e-6)
    return {"seconds": seconds, "rows": counted.rows, "hits": int(broken.sum()), "n": int(correct.sum())}


def time_quintain(campaign: dict[str, Any], placement: str = "auto") -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as home:

        def quintain(*words: str) -> str:
            command = [str(Path(sys.executable).with_name("quintain")), *words]
            clean = {name: value for name, value in os.environ.items() if not name.startswith(("QUINTAIN", "MLFLOW"))}
            return subprocess.check_output(command, env={**clean, "QUINTAIN_HOME": home}, text=True)

        file = Path(home, "campaign.yaml")
        file.write_text(json.dumps({**campaign, "execution": {"placement": placement}}))
        quintain("cluster", "up")
        try:
            start = time.perf_counter()
            rows = json.loads(quintain("run", str(file), "--json"))
            seconds = time.perf_counter() - start
        finally:
            quintain("cluster", "down")
        samples = json.loads(quintain("results", rows[0]["campaign"], "--samples", "--json"))
    outcomes = [sample["outcome"] for sample in samples]
    hits = outcomes.count("success")
    queries = sum(sample["queries"] for sample in samples)
    return {"seconds": seconds, "rows": queries, "hits": hits, "n": hits + outcomes.count("failure"), "metrics": rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("victim", choices=["cnn", "resnet18"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), help="where the trained CNN is kept")
    parser.add_argument("--images", type=int)
    parser.add_argument("--budget", type=int)
    parser.add_argument("--peers", nargs="*", default=["torchattacks", "art"])
    parser.add_argument("--placements", nargs="+", default=["beside", "remote"])
    given = parser.parse_args()

    if given.victim == "cnn":
        images, budget, eps, batch = given.images or 512, given.budget or 1000, 4 / 255, 128
        test, model = given.data / "test.parquet", cifar_cnn.prepare(given.data, given.work)
        victim: Any = {"name": "factory", "call": f"{given.work.resolve()}/model.py:build"}
        x, y = cifar_cnn.read([test], images)
    else:
        import timm

        images, budget, eps, batch = given.images or 32, given.budget or 100, 4 / 255, 8
        test, victim = given.data, "timm/resnet18.a1_in1k"
        network = timm.create_model("resnet18.a1_in1k", pretrained=True)
        config = network.pretrained_cfg
        model = nn.Sequential(Normalise(config["mean"], config["std"]), network).eval()
        reader = ParquetReader([test], "image", "label")
        transform = timm.data.create_transform(**timm.data.resolve_data_config(model=network), normalize=False)
        x = torch.stack([transform(image.convert("RGB")) for image in reader.images(range(images))]) / 255
        y = torch.from_numpy(reader.labels[:images])

    campaign = {
        "family": "blackbox",
        "data": {"test": str(test.resolve()), "limit": images},
        "victims": [victim],
        "threat": {"norm": "linf", "eps": eps, "budget": budget},
        "attacks": [{"name": "square", "p_init": P_INIT}],
    }
    found = {f"quintain ({placement})": time_quintain(campaign, placement) for placement in given.placements}
    best = bare.best_rate(bare.classifier_ways(model.requires_grad_(False), x[:256]))
    for name in given.peers:
        peer = {"torchattacks": with_torchattacks, "art": with_art}[name]
        found[name] = time_peer(peer, model, x, y, eps=eps, budget=budget, batch=batch)

    fastest = min((found[name]["seconds"] for name in given.peers), default=float("nan"))
    print(f"{images} images, {budget} queries, {bare.CORES} cores; the bare model answers {best:,.0f} rows/s\n")
    print(
        "| tool | seconds | × fastest peer | success [95%] | rows | rows/s | of bare |\n|---|---|---|---|---|---|---|"
    )
    for name, run in found.items():
        success, speed = rate("", run["hits"], run["n"]), run["rows"] / run["seconds"]
        print(
            f"| {name} | {run['seconds']:.1f} | {fastest / run['seconds']:.2f} "
            f"| {success.value:.1%} [{success.low:.1%}, {success.high:.1%}] "
            f"| {run['rows']:,} | {speed:,.0f} | {speed / best:.0%} |"
        )


if __name__ == "__main__":
    main()
