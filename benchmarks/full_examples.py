"""Runs every campaign under examples/*/full/ to its end, at its real image size but with tiny counts.

    python benchmarks/full_examples.py DATA                     # all of them
    python benchmarks/full_examples.py DATA sat retpur/bits     # those whose paper/name begins so

DATA holds `cifar10/`, `coco-mini/`, `covers-256/`, `chnsenticorp/`, `ccks2021-causality/` and `ecpe/`. A few rows of
each stand in for a paper's data, and random weights for its pretrained models of images. Networks keep
their sizes, and every cell runs. The figures mean nothing: this only shows that a full run will not break halfway.
"""

import argparse
import contextlib
import io
import json
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import pyarrow.parquet as pq
import safetensors.torch
import torch
from PIL import Image

from quintain.core import registry
from quintain.core.errors import QuintainError
from quintain.jobs import Client
from quintain.jobs.planning.document import JobFile, overridden, write_yaml

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
METHODS = {"victims", "attacks", "defenses", "detectors", "features", "teachers", "base", "architecture", "backbone"}
"""The keys that hold methods."""

COUNTS = {
    "blackbox": {"epochs": 1, "steps": 2, "images": 2, "rounds": 1, "passes": 2},
    "retrieval": {"epochs": 1, "steps": 1, "images": 2, "draws": 1, "depth": 2, "prototype_updates": 2},
    "stego": {"epochs": 1, "batches": 2, "bags": 2},
    "text": {"epochs": 60, "steps": 2, "draws": 2, "pairs": 48},
}
"""For each method that has such a setting. Extractors learn their few texts by heart, or all would be skipped."""
OVERRIDES = {
    "blackbox": {"data.limit": 3, "threat.budget": 24, "threat.draws": 3},
    "retrieval": {"data.limit": 1, "threat.draws": 1},
    "stego": {"data.split": [0.8, 0, 0.2], "trials.count": 2, "trials.users": 5},
    "text": {"threat.budget": 200},
}


def write_sat(source: Path, folder: Path) -> str:
    """One test image of each class, so that even a victim with one answer gets one right, and is attacked."""
    table = pq.read_table(source / "cifar10/test.parquet").replace_schema_metadata()
    rows = [[row for row, label in enumerate(table["label"].to_pylist()) if label == each] for each in range(3)]
    (folder / "cifar10").mkdir()
    pq.write_table(table.take([each[0] for each in rows]), folder / "cifar10/test.parquet")
    pq.write_table(table.take([row for each in rows for row in each[1:3]]), folder / "cifar10/train.parquet")
    return "9 CIFAR-10 images of 3 classes"


def write_retpur(source: Path, folder: Path) -> str:
    from diffusers import DDPMScheduler, UNet2DModel
    from torchvision import models

    table, coco = pq.read_table(source / "coco-mini/pairs.parquet").drop_columns("captions"), folder / "coco"
    coco.mkdir()
    for part, rows in {"train": table[:2], "database": table[2:5], "test": table[5:6]}.items():
        pq.write_table(rows, coco / f"{part}.parquet")
        lines = []
        for index, row in enumerate(rows.to_pylist()):
            Image.open(io.BytesIO(row["image"]["bytes"])).resize((640, 480)).save(coco / f"{part}{index}.jpg")
            lines.append(" ".join([f"{part}{index}.jpg", *(str(int(each in row["labels"])) for each in range(80))]))
        (coco / f"{part}.txt").write_text("\n".join(lines))

    torch.manual_seed(0)
    for name in ("vgg11", "alexnet"):
        safetensors.torch.save_file(models.get_model(name).state_dict(), folder / f"{name}.safetensors")
    features = models.vgg.make_layers(models.vgg.cfgs["D"]).state_dict(prefix="features.")
    safetensors.torch.save_file(features, folder / "vgg16.safetensors")
    blocks = {"down_block_types": ("DownBlock2D",) * 5, "up_block_types": ("UpBlock2D",) * 5, "layers_per_block": 1}
    narrow = {"block_out_channels": (8,) * 5, "norm_num_groups": 2, "resnet_time_scale_shift": "scale_shift"}
    UNet2DModel(256, 3, 6, **blocks, **narrow).save_pretrained(folder / "imagenet-prior/unet")
    DDPMScheduler(variance_type="learned_range").save_pretrained(folder / "imagenet-prior/scheduler")
    return (
        "6 COCO photos; random weights for VGG-11, VGG-16 and AlexNet; and for the ImageNet prior, a narrow random "
        "U-Net of 256 pixels with learned variance"
    )


def write_milgcn(source: Path, folder: Path) -> str:
    rows = pq.read_table(source / "covers-256/covers.parquet").to_pylist()
    tiles = {row["photo"]: row["image"]["bytes"] for row in rows if row["source"] == "kodak"}
    (folder / "bossbase").mkdir()
    for index, tile in enumerate(list(tiles.values())[:12]):
        Image.open(io.BytesIO(tile)).save(folder / f"bossbase/{index}.pgm")
    return "12 tiles of Kodak's photos, 256×256"


def write_diffuadv(source: Path, folder: Path) -> str:
    header, *reviews = (source / "chnsenticorp/ChnSentiCorp_htl_all.csv").read_text().splitlines()
    reviews = [line for line in reviews if 30 < len(line) < 60]
    (folder / "ChnSentiCorp_htl_all.csv").write_text("\n".join([header, *reviews[:8], *reviews[-8:]]))

    records = (source / "ccks2021-causality/causality.jsonl").read_text().splitlines()
    short = [line for line in records if len(json.loads(line)["text"]) < 50]
    (folder / "causality.jsonl").write_text("\n".join(short[:20]))

    lines, documents = (source / "ecpe/data_pair.txt").read_text().splitlines(), []
    while lines:
        length = 2 + int(lines[0].split()[1])
        documents.append("\n".join(lines[:length]))
        del lines[:length]
    (folder / "data_pair.txt").write_text("\n".join(sorted(documents, key=len)[:48]) + "\n")
    return "16 to 48 short texts of each corpus, both to train on and to attack. BERT has its real weights"


STAND_INS = {"sat": write_sat, "retpur": write_retpur, "milgcn": write_milgcn, "diffuadv": write_diffuadv}


def shrunk(value, counts: dict[str, int], holds_methods: bool = False):
    """Part of a campaign, with these counts in every method. `steps: null` stays, since `depth` bounds it."""
    if isinstance(value, list):
        return [shrunk(item, counts, holds_methods) for item in value]
    if holds_methods and isinstance(value, str):
        value = {"name": value}
    if not isinstance(value, dict):
        return value
    value = {
        key: shrunk(item, counts, key in METHODS or (holds_methods and key == "grid")) for key, item in value.items()
    }
    if not holds_methods or "name" not in value:
        return value
    if value["name"].startswith("torchvision/"):
        return value | {"checkpoint": f"../data/{value['name'].partition('/')[2]}.safetensors"}
    if value["name"] in ("retpur", "gdmp", "impure", "patchgan"):
        value["features"] = "../data/vgg16.safetensors"
    if "training" in value:
        value["training"] |= {"updates": 4}
    fields = {
        key for method in registry.everything() if method.registered == value["name"] for key in method.model_fields
    }
    return value | {key: count for key, count in counts.items() if key in fields and value.get(key, 0) is not None}


def tiny(path: Path) -> dict:
    content = JobFile.load(path).content
    family = content["family"]
    counts = COUNTS[family] | ({"epochs": 3} if content.get("task") == "sentiment" else {})
    content = overridden(shrunk(content, counts), OVERRIDES[family])
    if family == "text":
        data = {key: value for key, value in content["data"].items() if key not in ("path", "sample")}
        content["data"] = data | dict.fromkeys(("train", "test"), content["data"]["path"]) | {"limit": 2}
    return content


def faults_of(client: Client, path: Path) -> tuple[list[str], str]:
    """What went wrong, and how many cells there were."""
    try:
        handle = client.run(path, wait_for_mlflow=False)
    except QuintainError as error:
        return [str(error)], "not planned"
    cells = client.cells(handle.id)
    faults = [cell["error"] for cell in cells if cell["error"]]
    if (state := handle.status()["state"]) != "done":
        return faults or [f"It ended as {state}."], f"{len(cells)} cells"
    outcomes = defaultdict(set)
    for row in handle.results(samples=True).to_pylist():
        if row["outcome"] == "error":
            faults.append(f"sample {row['sample']}: {row.get('error')}")
        if row.get("attack") != "none":
            outcomes[tuple(row.get(key) for key in cells[0]["coordinates"])].add(row["outcome"])
    skipped = sum(found == {"skipped"} for found in outcomes.values())
    return faults, f"{len(cells)} cells" + f", {skipped} with every sample skipped" * bool(skipped)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("only", nargs="*", default=[""])
    parser.add_argument("--keep", type=Path, help="a folder to work in, whose cache the next run reuses")
    given = parser.parse_args()
    named = {f"{path.parents[1].name}/{path.stem}": path for path in sorted(EXAMPLES.glob("*/full/*.yaml"))}
    chosen = {name: path for name, path in named.items() if name.startswith(tuple(given.only))}
    if not chosen:
        parser.error(f"no example begins so. Choose from {', '.join(named)}.")

    failed = []
    with contextlib.nullcontext(given.keep) if given.keep else tempfile.TemporaryDirectory() as work:
        client = Client(home=Path(work, "workspace"), executor="inline")
        for name, path in chosen.items():
            folder = Path(work, path.parents[1].name)
            if not (folder / "full").exists():
                (folder / "data").mkdir(parents=True)
                print(f"{folder.name} stands on {STAND_INS[folder.name](given.data, folder / 'data')}.")
                (folder / "full").mkdir()
            write_yaml(tiny(path), folder / "full" / path.name)
            start = time.process_time()
            faults, cells = faults_of(client, folder / "full" / path.name)
            print(f"{'FAILED' if faults else 'ok':6} {name:32} {time.process_time() - start:4.0f} CPU s, {cells}")
            print("".join(f"       {fault}\n" for fault in dict.fromkeys(faults)), end="", flush=True)
            failed += [name] * bool(faults)
    print(f"{len(chosen) - len(failed)} of {len(chosen)} ran to their end.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
