"""A toy victim and its data in memory, on which an attack runs in milliseconds with no engine."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch import nn

from quintain.core import seeds
from quintain.core.files import Fetcher, Files
from quintain.core.folders import Folder
from quintain.core.steps import Array, Context, Model, Needs, Output, Ref, Step
from quintain.tasks.blackbox.attack import Attack
from quintain.tasks.blackbox.harness.meter import Meter
from quintain.tasks.blackbox.harness.system import Findings, System
from quintain.tasks.blackbox.sample import Sample
from quintain.tasks.blackbox.setting import Setting
from quintain.tasks.blackbox.steps.checks import Check
from quintain.tasks.blackbox.threat import Access, Threat
from quintain.tasks.images.data.section import ImageData
from quintain.tasks.images.data.source import Reader, Source
from quintain.tasks.images.data.split import Frame, Split
from quintain.tasks.images.defense import Defense, Undefended
from quintain.tasks.images.victims.victim import Deployed, Network

CLASSES, IMAGES = 4, 20
FRAME = Frame(channels=3, height=10, width=8)
"""Not square, so that an attack that confuses height with width shows it."""


@functools.cache
def weights() -> Array:
    """The linear victim's (classes, C, H, W) weights. They are partly smooth, as a real model's gradients are."""
    rng = np.random.default_rng(0)
    smooth = rng.normal(size=(CLASSES, 3, 5, 4)).repeat(2, axis=2).repeat(2, axis=3)
    return ((smooth + 0.5 * rng.normal(size=smooth.shape)) / 2).astype(np.float32)


@functools.cache
def dataset() -> tuple[Array, Array]:
    """(N, C, H, W) bytes and their labels. The first `IMAGES` lie ever further from the decision boundary."""
    rng = np.random.default_rng(1)
    x = rng.uniform(-0.3, 0.3, (200, weights()[0].size))
    x[:, ::40] = rng.choice([-0.6, 0.6], x[:, ::40].shape)  # Some pixels sit at the ends of the range.
    labels, flat = np.arange(len(x)) % CLASSES, weights().reshape(CLASSES, -1)
    logits = np.eye(CLASSES)[labels] * np.resize(np.linspace(0.5, 5, IMAGES), len(x))[:, None]
    for _ in range(5):
        x = np.clip(x + (logits - x @ flat.T) @ np.linalg.pinv(flat).T, -0.5, 0.5)
    return np.round((x + 0.5) * 255).astype(np.uint8).reshape(-1, *weights().shape[1:]), labels


class Linear(Network, name="blackbox.sandbox"):
    def build(self, context: Context) -> nn.Module:
        layer = nn.Linear(weights()[0].size, CLASSES)
        layer.weight.data = torch.tensor(weights()).flatten(1)
        layer.bias.data = -0.5 * layer.weight.data.sum(1)
        return nn.Sequential(nn.Flatten(), layer).eval()


class _Images(Source):
    def open(self, fetcher: Fetcher) -> Reader:
        return _Reader()


class _Reader(Reader):
    def __init__(self) -> None:
        self.pixels, self.labels = dataset()

    def images(self, rows: Sequence[int]) -> Iterator[Image.Image]:
        return (Image.fromarray(self.pixels[row].transpose(1, 2, 0)) for row in rows)


class Sandbox:
    """A planner that runs each step as it is added, and the context of those steps."""

    device, gpu, seed = "cpu", False, 0

    def __init__(self, defense: Defense | None = None) -> None:
        self.defense = defense or Undefended()
        self._outputs: dict[str, Output] = {}
        self._models: dict[Model, Any] = {}
        self.split = Split(source=_Images.model_construct(), frame=FRAME)
        self.check = self.add(Check(network=Linear(), output="logits", split=self.split, rows=(0,)), "check")
        self.system = System(self, Linear(), Findings.read(self, self.check), self.defense)

    def meter(self, threat: Threat, access: Access, count: int = IMAGES, seed: int = 0) -> Meter:
        """A fresh meter over the first `count` images. A targeted threat aims at the next class."""
        pixels, labels = dataset()
        images = pixels / np.float32(255)
        samples = []
        for row, label in enumerate(labels[:count].tolist()):
            target = None if threat.target is None else (label + 1) % CLASSES
            exemplars = images[labels == (label + 1) % CLASSES][-4:].copy
            rng = seeds.stream(seed, row, "attack")
            samples.append(Sample(row, images[row], label, target, threat, rng, exemplars))
            samples[-1].image.flags.writeable = False
        return Meter(self.system, samples, threat, access, seed)

    def prepare(self, attack: Attack, threat: Threat) -> Attack:
        data = ImageData(test=self.split.source, train=self.split.source)
        victim = Deployed(network=Linear(), frame=FRAME, classes=None, weights=weights().size)
        return attack.prepare(Setting(self, data, 0, victim, self.check, self.defense, threat, self.split, [0]))

    def add(self, step: Step, title: str, needs: Needs | None = None) -> Ref:
        key = repr(step)
        if key not in self._outputs:
            self._outputs[key] = step.run(self)
        return Ref(key=key)

    def has(self, ref: Ref) -> bool:
        return ref.key in self._outputs

    def table(self, ref: Ref, name: str, columns: list[str] | None = None) -> pa.Table:
        table: Any = self._outputs[ref.key][name]
        return table.select(columns) if columns else table

    def data(self, ref: Ref, name: str) -> bytes:
        return bytes(self._outputs[ref.key][name])

    def load(self, model: Model) -> Any:
        if model not in self._models:
            self._models[model] = model.load(self)
        return self._models[model]

    def forward(self, model: Model) -> Callable[..., Array]:
        return self.load(model)  # type: ignore[no-any-return]

    def fetch(self, files: Files) -> Path:
        raise NotImplementedError("The sandbox holds no files.")

    def folder(self, files: Files) -> Folder:
        raise NotImplementedError("The sandbox holds no files.")

    def note(self, text: str) -> None: ...

    def progress(self, fraction: float) -> None: ...

    def checkpoint(self, state: bytes) -> None: ...

    def restore(self) -> bytes | None:
        return None
