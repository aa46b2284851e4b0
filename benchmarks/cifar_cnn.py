"""The benchmarks' victim: a three-block CIFAR-10 CNN in plain torch, written out as a `factory` file."""

import io
import runpy
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image
from torch import Tensor, nn

MODEL = """
from pathlib import Path

import torch
from torch import nn


def architecture():
    def block(inputs, outputs):
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*block(3, 32), *block(32, 64), *block(64, 128), nn.Flatten(), nn.Linear(2048, 10))


def build():
    model = architecture()
    model.load_state_dict(torch.load(Path(__file__).with_name("weights.pt")))
    return model.eval()
"""


def read(paths: list[Path], limit: int | None = None) -> tuple[Tensor, Tensor]:
    """Images in [0, 1] and labels from Parquet files."""
    table = pq.read_table(paths)[:limit]
    images = np.stack([np.asarray(Image.open(io.BytesIO(cell["bytes"]))) for cell in table["image"].to_pylist()])
    return torch.from_numpy(images).permute(0, 3, 1, 2).contiguous() / 255, torch.tensor(table["label"].to_pylist())


def prepare(data_folder: Path, work_folder: Path, epochs: int = 4) -> nn.Module:
    """Train the CNN on `train*.parquet`, unless `work_folder` has it, and leave `model.py:build` there."""
    work_folder.mkdir(parents=True, exist_ok=True)
    (work_folder / "model.py").write_text(MODEL)
    code = runpy.run_path(str(work_folder / "model.py"))
    if not (work_folder / "weights.pt").exists():
        torch.manual_seed(0)
        images, labels = read(sorted(data_folder.glob("train*.parquet")))
        model = code["architecture"]().to(memory_format=torch.channels_last)
        optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
        batches = len(images) // 64
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.004, epochs * batches)
        for _ in range(epochs):
            for rows in torch.randperm(len(images)).tensor_split(batches):
                optimiser.zero_grad()
                nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
                optimiser.step()
                schedule.step()
        torch.save({name: value.contiguous() for name, value in model.state_dict().items()}, work_folder / "weights.pt")
    return code["build"]()
