"""Square on an ImageNet ResNet-50, beside the published curve and, with `--peer`, torchattacks on the same photos.

    python benchmarks/imagenet.py DATA/imagenet-sample    # images.parquet

Both run on one thread under L∞ 0.05, with p_init 0.05 and the paper's schedule for 10,000 queries.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import timm
import torch
import torchattacks
from torch import nn

from quintain.core.metrics import rate
from quintain.jobs import Client
from quintain.tasks.images.data.parquet import ParquetReader
from quintain.tasks.images.victims.layers import Normalise

MODEL, EPS, P_INIT = "resnet50.tv_in1k", 0.05, 0.05
PUBLISHED = {10: 0.495, 100: 0.823, 1000: 0.988}
"""From the authors' repository, max-andr/square-attack, for these weights."""


def with_torchattacks(file: Path, images: int, budget: int) -> tuple[np.ndarray, int]:
    """The queries at which each correctly classified photo fell (inf if it never did), and all queries spent."""
    network = timm.create_model(MODEL, pretrained=True)
    config = network.pretrained_cfg
    model = nn.Sequential(Normalise(config["mean"], config["std"]), network).eval().requires_grad_(False)
    reader = ParquetReader([file], "image", "label")
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=network), normalize=False)
    x = torch.stack([transform(image.convert("RGB")) for image in reader.images(range(images))]) / 255
    y = torch.from_numpy(reader.labels[:images])
    correct = torch.cat([model(part).argmax(1) for part in x.split(4)]) == y
    # Its first query, the stripes, comes on top of n_queries.
    attack = torchattacks.Square(model, eps=EPS, n_queries=budget - 1, p_init=P_INIT, resc_schedule=False)
    attack.init_hyperparam(x)
    torch.manual_seed(0)
    fell, spent = [], 0
    for clean, labels in zip(x[correct].split(4), y[correct].split(4), strict=True):
        queries, found = attack.attack_single_run(clean, labels)
        broken = (model(found).argmax(1) != labels) & ((found - clean).abs().flatten(1).amax(1) <= EPS + 1e-6)
        fell.append(torch.where(broken, queries, torch.inf))
        spent += int(queries.sum())
    return torch.cat(fell).numpy(), spent


def with_quintain(file: Path, images: int, budget: int) -> tuple[np.ndarray, int]:
    campaign = {
        "family": "blackbox",
        "data": {"test": str(file.resolve()), "limit": images},
        "victims": [f"timm/{MODEL}"],
        "threat": {"norm": "linf", "eps": EPS, "budget": budget},
        "attacks": [{"name": "square", "p_init": P_INIT, "horizon": 10_000}],
    }
    with tempfile.TemporaryDirectory() as home:
        rows = Client(home=home, executor="inline").run(campaign).results(samples=True).to_pylist()
    fell = [row["queries"] if row["outcome"] == "success" else np.inf for row in rows if row["outcome"] != "skipped"]
    return np.array(fell), sum(row["queries"] for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--budget", type=int, default=100)
    parser.add_argument("--peer", action="store_true", help="also run torchattacks")
    given = parser.parse_args()
    torch.set_num_threads(1)

    points = [queries for queries in (1, 10, 30, 100, 300, 1000, 10_000) if queries <= given.budget]
    print("| | n |", *(f"{queries:,} queries |" for queries in points), "queries spent | CPU s |")
    print("|---" * (len(points) + 4) + "|")
    print("| published | |", *(f"{PUBLISHED[q]:.1%} |" if q in PUBLISHED else "|" for q in points), "| |")
    for name, tool in [("Quintain", with_quintain), ("torchattacks", with_torchattacks)][: 1 + given.peer]:
        start = time.process_time()
        fell, spent = tool(given.data / "images.parquet", given.images, given.budget)
        rates = [rate("", int((fell <= queries).sum()), len(fell)) for queries in points]
        cells = [f"{each.value:.1%} [{each.low:.0%}, {each.high:.0%}] |" for each in rates]
        print(f"| {name} | {len(fell)} |", *cells, f"{spent:,} | {time.process_time() - start:.0f} |", flush=True)


if __name__ == "__main__":
    main()
