"""`auto` and `autoattack` beside the package pyautoattack, behind masks, and against attacks set by hand.

    python benchmarks/auto.py DATA models --attacks auto autoattack --only mnist_a_adv-linf
    python benchmarks/auto.py DATA masks
    python benchmarks/auto.py DATA defenses --only sat rnd

DATA holds the folders robust-models, cifar10 and imagenet-sample. Under `models`, Quintain is timed as a whole
command on a warm cluster with nothing cached, and the package on its call alone, on all cores. With `--inline`, both
run on one thread and are timed in CPU seconds. `--keep FILE` stores the package's results and reuses them.
"""

import argparse
import contextlib
import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision import transforms

from quintain.jobs import Client
from quintain.tasks.images.data.parquet import ParquetReader

RESNET = """import timm, torch, torchvision
def resnet18():
    network = timm.create_model("resnet18.a1_in1k", pretrained=True)
    scale = torchvision.transforms.Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
    return torch.nn.Sequential(scale, network).eval()
"""


@dataclass(frozen=True)
class Case:
    call: str
    data: str
    norm: str
    eps: float
    proven: float | None = None


CASES = {
    "mnist_a_adv-linf": Case("models.py:mnist_a_adv", "mnist-200", "linf", 0.3, 0.76),
    "cifar_a_adv-linf": Case("models.py:cifar_a_adv", "cifar-200", "linf", 2 / 255, 0.485),
    "cifar_a_mix-linf": Case("models.py:cifar_a_mix", "cifar-200", "linf", 2 / 255, 0.48),
    "resnet2b-linf": Case("models.py:resnet2b", "cifar-200", "linf", 2 / 255),
    "mnist_a_adv-l2": Case("models.py:mnist_a_adv", "mnist-200", "l2", 2),
    "cifar_a_adv-l2": Case("models.py:cifar_a_adv", "cifar-200", "l2", 0.5),
    "cifar_a_mix-l2": Case("models.py:cifar_a_mix", "cifar-200", "l2", 0.5),
    "resnet2b-l2": Case("models.py:resnet2b", "cifar-200", "l2", 0.5),
}
LARGE_CASES = {
    "cifar_a_mix-1000": Case("models.py:cifar_a_mix", "cifar-1000", "linf", 2 / 255),
    "resnet18-224": Case("resnet18.py:resnet18", "imagenet-8", "linf", 0.25 / 255),
}
"""Run only when `--only` names them."""
MASKS = {
    "bare": "models.py:cifar_a_mix",
    **{name: f"masked.py:{name}" for name in ("saturated", "rounded", "frozen", "shattered")},
    **{
        name: f"masks.py:{name}"
        for name in [
            "scripted",
            "percentages",
            "decoy",
            "folded",
            "noisy",
            "quantised",
            "numpy_round_trip",
            "out_of_sight",
            "reversed_margin",
            "anti_adversary",
            "median",
            "jpeg",
            "thermometer",
            "winners",
            "resized",
        ]
    },
}
BY_HAND: dict[str, list[dict[str, Any]]] = {
    "gradients": [
        {"name": "pgd", "adaptive": True},
        {"name": "pgd", "adaptive": True, "objective": "margin", "steps": 100, "step": 0.1},
    ],
    "scores": [
        {"name": "square", "confirm": 10},
        {"name": "square", "adaptive": True},
        {"name": "nes", "adaptive": True},
        {"name": "nes", "sigma": 0.05, "confirm": 10},
        {"name": "rays", "adaptive": True},
    ],
    "top-k": [
        {"name": "square", "adaptive": True},
        {"name": "nes", "partial": True, "adaptive": True},
        {"name": "rays", "adaptive": True},
    ],
    "label": [{"name": "rays"}, {"name": "rays", "adaptive": True}, {"name": "hopskipjump", "adaptive": True}],
}


def lay_out(data: Path, work: Path) -> None:
    """Every model's file and every set of images, in one folder."""
    shutil.copytree(data / "robust-models", work, dirs_exist_ok=True, copy_function=shutil.copyfile)
    work.chmod(0o700)
    shutil.copy(Path(__file__).with_name("masks.py"), work)
    (work / "resnet18.py").write_text(RESNET)
    sets = {"cifar-1000": ("cifar10/test.parquet", 1000, 32), "imagenet-8": ("imagenet-sample/images.parquet", 8, 224)}
    for name, (file, count, side) in sets.items():
        reader, crop = ParquetReader([data / file], "image", "label"), transforms.CenterCrop(side)
        x = np.stack([crop(image.convert("RGB")) for image in reader.images(range(count))])
        np.savez(work / name, x=x, y=reader.labels[:count])


def campaign_of(work: Path, case: Case, attack: Any) -> dict[str, Any]:
    return {
        "family": "blackbox",
        "data": {"test": str(work / f"{case.data}.npz")},
        "victims": [{"name": "factory", "call": f"{work}/{case.call}"}],
        "threat": {"norm": case.norm, "eps": case.eps},
        "attacks": [attack],
    }


def with_the_package(work: Path, case: Case, inline: bool) -> dict[str, Any]:
    from pyautoattack import AutoAttack

    file, function = case.call.split(":")
    model = runpy.run_path(str(work / file))[function]().requires_grad_(False)
    images = np.load(work / f"{case.data}.npz")
    x = (torch.tensor(images["x"]).permute(0, 3, 1, 2) / 255).contiguous()
    y = torch.tensor(images["y"]).long()
    attack = AutoAttack(model, norm=case.norm.capitalize(), eps=case.eps, seed=0)
    clock = time.process_time if inline else time.perf_counter
    start = clock()
    found, _ = attack.run_standard_evaluation(x, y)
    return {"seconds": clock() - start, "robust": (model(found).argmax(1) == y).tolist()}


class Runner:
    """Runs campaigns in one workspace, as commands on its cluster or in this process."""

    def __init__(self, home: Path, inline: bool) -> None:
        self.home, self.inline = home, inline
        self.client = Client(home=home, executor="inline")

    def command(self, *words: str) -> str:
        clean = {name: value for name, value in os.environ.items() if not name.startswith(("QUINTAIN", "MLFLOW_TRACK"))}
        program = Path(sys.executable).with_name("quintain")
        return subprocess.check_output([program, *words], env={**clean, "QUINTAIN_HOME": str(self.home)}, text=True)

    @contextlib.contextmanager
    def warm(self, campaign: dict[str, Any]) -> Iterator[None]:
        if not self.inline:
            self.command("cluster", "up")
        try:
            self.run({**campaign, "seed": 1, "attacks": ["pgd"]})
            yield
        finally:
            if not self.inline:
                self.command("cluster", "down")

    def run(self, campaign: dict[str, Any]) -> tuple[str, float]:
        """The campaign's id, and the seconds that it took."""
        if self.inline:
            start = time.process_time()
            return self.client.run(campaign).id, time.process_time() - start
        file = self.home / "campaign.yaml"
        file.write_text(json.dumps(campaign))
        start = time.perf_counter()
        rows = json.loads(self.command("run", str(file), "--json"))
        return rows[0]["campaign"], time.perf_counter() - start

    def samples(self, campaign: str) -> list[dict[str, Any]]:
        return sorted(self.client.results(campaign, samples=True).to_pylist(), key=lambda row: row["sample"])


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def models(runner: Runner, work: Path, given: argparse.Namespace) -> None:
    kept = json.loads(given.keep.read_text()) if given.keep and given.keep.exists() else {}
    totals = {attack: np.zeros(4) for attack in given.attacks}
    row(
        "case",
        "attack",
        "proven",
        "package",
        "ours",
        "only it broke",
        "only we broke",
        "queries",
        "its s",
        "our s",
        "×",
    )
    for name in given.only or CASES:
        case = (CASES | LARGE_CASES)[name]
        if name not in kept:
            kept[name] = with_the_package(work, case, given.inline)
            if given.keep:
                given.keep.write_text(json.dumps(kept))
        theirs, their_seconds = np.array(kept[name]["robust"]), kept[name]["seconds"]
        for attack in given.attacks:
            campaign, seconds = runner.run(campaign_of(work, case, attack))
            samples = runner.samples(campaign)
            ours = np.array([sample["outcome"] == "failure" for sample in samples])
            totals[attack] += theirs.sum(), ours.sum(), their_seconds, seconds
            figures = [f"{each:.1%}" if each is not None else "" for each in (case.proven, theirs.mean(), ours.mean())]
            counts = (ours & ~theirs).sum(), (theirs & ~ours).sum(), sum(sample["queries"] for sample in samples)
            row(
                name,
                attack,
                *figures,
                *counts,
                f"{their_seconds:.1f}",
                f"{seconds:.1f}",
                f"{their_seconds / seconds:.1f}",
            )
    for attack, (theirs, ours, their_seconds, seconds) in totals.items():
        times = f"{their_seconds:.1f}", f"{seconds:.1f}", f"{their_seconds / seconds:.1f}"
        row("in sum", attack, "", int(theirs), int(ours), "", "", "", *times)


def masks(runner: Runner, work: Path, given: argparse.Namespace) -> None:
    row("mask", "robust accuracy", "images in doubt", "queries", "s", "what it found")
    for name in given.only or MASKS:
        campaign, seconds = runner.run(campaign_of(work, Case(MASKS[name], "cifar-200", "linf", 2 / 255), "auto"))
        samples = runner.samples(campaign)
        standing = [sample for sample in samples if sample["outcome"] == "failure"]
        said = sorted({sample[key] for sample in standing for key in ("note", "doubt") if sample[key]})
        counts = sum(bool(sample["doubt"]) for sample in standing), sum(sample["queries"] for sample in samples)
        row(name, f"{len(standing) / len(samples):.1%}", *counts, f"{seconds:.1f}", " / ".join(said))


def defenses(runner: Runner, work: Path, given: argparse.Namespace) -> None:
    """On the digits, where the campaign can train whatever a defense needs. Every attack has the same budget."""
    trained = {"epochs": 4, "width": 8, "threads": 1}
    settings: dict[str, dict[str, Any]] = {
        **{name: {} for name in ("none", "sat", "rnd", "adv-train", "transform")},
        "aaa": {"iterations": 30},
        "rse": {"passes": 3},
        "ensemble": {"members": [{"name": "small-cnn", **trained}]},
        "patchgan": {"width": 8, "epochs": 4},
    }
    row("defense", "access", "success of auto", "of the best by hand", "which is")
    for name in given.only or settings:
        for access in given.access:
            attacks = [{**attack, "label": json.dumps(attack)} for attack in BY_HAND[access]]
            campaign = {
                "family": "blackbox",
                "data": {"train": {"name": "digits"}, "test": {"name": "digits"}, "limit": given.images},
                "victims": [{"name": "small-cnn", **trained, "epochs": 8}],
                "threat": {"eps": 0.1, "budget": 500, "access": access, "top_k": 5},
                "attacks": ["auto", *attacks],
                "defenses": [{"name": name, **settings[name]}],
                "shard": 128,
            }
            rows = runner.client.results(runner.run(campaign)[0]).to_pylist()
            success = {each["attack"]: each["value"] for each in rows if each["metric"] == "success_rate"}
            best = max((attack["label"] for attack in attacks), key=success.__getitem__)
            row(name, access, f"{success['auto']:.1%}", f"{success[best]:.1%}", best)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("part", choices=["models", "masks", "defenses"])
    parser.add_argument("--only", nargs="+", help=f"cases, masks or defenses; also {', '.join(LARGE_CASES)}")
    parser.add_argument("--attacks", nargs="*", default=["auto"])
    parser.add_argument("--access", nargs="+", default=list(BY_HAND))
    parser.add_argument("--images", type=int, default=128, help="under `defenses`")
    parser.add_argument("--inline", action="store_true")
    parser.add_argument("--keep", type=Path)
    given = parser.parse_args()
    if given.inline:
        torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as work, tempfile.TemporaryDirectory() as home:
        lay_out(given.data, Path(work))
        runner = Runner(Path(home), given.inline)
        with runner.warm(campaign_of(Path(work), CASES["cifar_a_mix-linf"], "pgd")):
            {"models": models, "masks": masks, "defenses": defenses}[given.part](runner, Path(work), given)


if __name__ == "__main__":
    main()
