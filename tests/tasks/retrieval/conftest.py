import io
import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
from PIL import Image

TOPICS = ("harbour ship sail", "forest tree leaf", "城市 街道交通", "desert sand dune")


def write_pairs(path, count):
    """8×8 images of four classes, each a tint under noise, with texts on the class's topic."""
    rng, labels = np.random.default_rng(count), np.arange(count) % 4
    tints = 0.1 * np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
    cells = []
    for image in 0.5 + tints[labels, None, None] + rng.normal(0, 0.08, (count, 8, 8, 3)):
        buffer = io.BytesIO()
        Image.fromarray(np.uint8(image.clip(0, 1) * 255)).save(buffer, "PNG")
        cells.append(buffer.getvalue())
    texts = [f"{TOPICS[label]} item{rng.integers(30)}" for label in labels]
    pq.write_table(pa.table({"image": cells, "label": labels, "text": texts}), path)


def save_prior(folder, outputs=3, **scheduler):
    """A U-Net of 8 pixels with random weights."""
    from diffusers import DDPMScheduler, UNet2DModel

    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (8,)}
    unet = UNet2DModel(8, 3, outputs, layers_per_block=1, norm_num_groups=2, add_attention=False, **blocks)
    unet.save_pretrained(folder / "unet")
    DDPMScheduler(**scheduler).save_pretrained(folder / "scheduler")
    return folder


@pytest.fixture(scope="session")
def make_prior():
    return save_prior


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A folder with image-text data, a prior, and a narrow VGG-16 with random weights."""
    folder = tmp_path_factory.mktemp("files")
    for part, count in (("train", 192), ("test", 24)):
        write_pairs(folder / f"{part}.parquet", count)
    save_prior(folder / "prior")
    state = {}
    places = (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28)
    for place, (inputs, outputs) in zip(places, itertools.pairwise([3] + [8] * 13), strict=True):
        state[f"features.{place}.weight"] = torch.randn(outputs, inputs, 3, 3) / 5
        state[f"features.{place}.bias"] = torch.full((outputs,), 0.1)
    safetensors.torch.save_file(state, folder / "vgg.safetensors")
    return folder


@pytest.fixture(scope="session")
def backbone():
    return {"name": "small-cnn", "width": 8, "epochs": 6, "batch": 32, "augment": False, "threads": 1}


@pytest.fixture(scope="session")
def hasher(backbone):
    """Makes a hash model that trains in a moment."""

    def make(name="dpsh", **keys):
        return {"name": name, "bits": 16, "backbone": backbone, "backbone_rate": 0, "rate": 0.02, "threads": 1, **keys}

    return make


@pytest.fixture(scope="session")
def retpur(files):
    return {"name": "retpur", "prior": str(files / "prior"), "features": str(files / "vgg.safetensors"), "steps": 2}


@pytest.fixture(scope="session")
def retrieval(files, hasher):
    """Makes a small campaign; keywords replace its keys."""

    def make(limit=16, **keys):
        return {
            "family": "retrieval",
            "data": {"train": str(files / "train.parquet"), "test": str(files / "test.parquet"), "limit": limit},
            "victims": [hasher()],
            "threat": {"eps": 0.2},
            "attacks": ["none"],
            **keys,
        }

    return make


@pytest.fixture(scope="session")
def measure(client, retrieval):
    """Runs a campaign, and returns its handle and its values by (victim, attack, defense, metric)."""

    def run(**keys):
        handle = client.run(retrieval(**keys))
        assert handle.status()["state"] == "done", "\n".join(str(cell["error"]) for cell in client.cells(handle.id))
        rows = handle.results().to_pylist()
        return handle, {(row["victim"], row["attack"], row["defense"], row["metric"]): row["value"] for row in rows}

    return run
