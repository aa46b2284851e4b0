"""Extractors that are convolutional networks: trained on cover and stego pairs, then frozen."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from quintain.core import seeds
from quintain.core.campaign import Planner
from quintain.core.errors import QuintainError
from quintain.core.spec import Number
from quintain.core.steps import Array, Context, Model, Needs, Output, Ref, Step
from quintain.tasks.nn import fitting
from quintain.tasks.nn.devices import sized_by, to_device
from quintain.tasks.nn.seeding import seeded
from quintain.tasks.stego.extractor import Extractor, Pairs
from quintain.tasks.stego.planes import SMALLEST_SIDE, Plane
from quintain.tasks.stego.shards import ImageShard

Update = Callable[[Tensor, Tensor], Tensor]
"""Takes (N, 1, H, W) levels from 0 to 255, and each image's payload number, which is 0 for a cover."""

_LONGEST_SIDE = 512
_SETTLING_BATCHES = 50
_KV = ((-1, 2, -2, 2, -1), (2, -6, 8, -6, 2), (-2, 8, -12, 8, -2), (2, -6, 8, -6, 2), (-1, 2, -2, 2, -1))


class HighPass(nn.Module):
    """The fixed KV filter."""

    kernel: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("kernel", torch.tensor([[_KV]]) / 12, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return functional.conv2d(x, self.kernel)


def convolution(channels: int, outputs: int, side: int, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    """Batch-normalised."""
    layer = nn.Conv2d(channels, outputs, side, stride, dilation * (side // 2), dilation, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class GlobalMean(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean((2, 3))


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        both: Tensor = self.body(x) + self.shortcut(x)
        return both


class Cnn(Extractor):
    width: ClassVar[int]
    """The number of features."""
    tells_payloads: ClassVar[bool] = False
    """It has a class for each payload, and not one for all."""

    epochs: int = Field(10, ge=1)
    """Each shows every training cover once, beside one of its stego versions."""
    batch: int = Field(16, ge=1, le=4096)
    """Pairs."""
    crop: int = Field(256, ge=SMALLEST_SIDE, le=4096)
    """Train on random squares of this side, or of the smallest cover's."""
    rate: Number = Field(3e-3, gt=0)
    """The peak of AdamW's one cycle."""
    network: Model | None = Field(None, repr=False)

    def build(self) -> nn.Module:
        """From (N, 1, H, W) levels to (N, width) features."""
        raise NotImplementedError

    def trainer(
        self, body: nn.Module, payloads: int, updates: int, device: str
    ) -> tuple[dict[str, fitting.Stateful], Update]:
        classes = 1 + (payloads if self.tells_payloads else 1)
        network = nn.Sequential(body, nn.Linear(self.width, classes).to(device))
        optimiser = torch.optim.AdamW(network.parameters(), self.rate)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, self.rate, total_steps=updates)
        balance = torch.tensor([1 / (classes - 1)] + [1.0] * (classes - 1), device=device)

        def update(images: Tensor, payload: Tensor) -> Tensor:
            loss = functional.cross_entropy(network(images), payload.clamp_max(classes - 1), balance)
            return fitting.descend(loss, optimiser, schedule)

        return {"network": network, "optimiser": optimiser, "schedule": schedule}, update

    def trained(self, planner: Planner, pairs: Pairs, seed: int) -> Extractor:
        step = TrainCnn(extractor=self, covers=pairs.covers, stegos=pairs.stegos, seed=seed)
        needs = Needs(seconds=6 * self.epochs * super().needs(pairs.pixels).seconds, resident=True)
        return self.replace(network=CnnNetwork(extractor=self, weights=planner.add(step, f"train {self.title}", needs)))

    def needs(self, pixels: float) -> Needs:
        return super().needs(pixels).replace(large=True)

    def extract(self, context: Context, planes: Sequence[Plane]) -> Iterator[Array]:
        assert self.network
        forward, found = context.forward(self.network), dict[int, Array]()
        by_size = sorted(range(len(planes)), key=lambda row: planes[row].size)
        for (height, width), group in itertools.groupby(by_size, lambda row: planes[row].size):
            while rows := list(itertools.islice(group, max(1, 2**20 // (height * width)))):
                context.progress(len(found) / len(planes))
                levels = np.array([planes[row].levels() for row in rows], np.float32)[:, None]
                # Features are means over the image, so a large one can go through in equal parts.
                strips = np.array_split(levels, -(-height // _LONGEST_SIDE), 2)
                parts = [part for strip in strips for part in np.array_split(strip, -(-width // _LONGEST_SIDE), 3)]
                found.update(zip(rows, np.mean([forward(part) for part in parts], axis=0), strict=True))
        return (found[row] for row in range(len(planes)))


class TrainCnn(Step, name="stego.train-extractor"):
    extractor: Cnn
    covers: tuple[ImageShard, ...]
    stegos: tuple[tuple[ImageShard, ...], ...]
    seed: int

    @sized_by("features.batch")
    def run(self, context: Context) -> Output:
        spec, device = self.extractor, context.device
        versions = [[p for shard in shards for p in shard.load(context)] for shards in (self.covers, *self.stegos)]
        covers = versions[0]
        if not covers:
            raise QuintainError("No training cover is usable. They are flat or under 32 pixels.")
        side = min(spec.crop, *(min(cover.size) for cover in covers))
        with seeded(seeds.derive(self.seed, "extractor")):
            body = _placed(spec.build(), device)
            updates = spec.epochs * fitting.batch_count(len(covers), spec.batch)
            parts, learn = spec.trainer(body, len(self.stegos), updates, device)

        def pair(row: int, payload: int) -> Array:
            """The same square of both, turned and flipped alike. Any resampling would destroy the changes."""
            y, x = (8 * np.random.randint((length - side) // 8 + 1) for length in covers[row].size)
            both = np.stack([versions[each][row].levels()[y : y + side, x : x + side] for each in (0, payload)])
            return np.rot90(both, np.random.randint(4), (1, 2))[:, :: np.random.choice([-1, 1])]

        def pairs(rows: Tensor) -> tuple[Tensor, Tensor]:
            payloads = torch.randint(1, len(versions), rows.shape)
            images = np.concatenate(list(map(pair, rows.tolist(), payloads.tolist())), dtype="f4")
            return to_device(images, device)[:, None], to_device(
                torch.stack([0 * payloads, payloads], 1).flatten(), device
            )

        def batches(_: int) -> Sequence[Tensor]:
            return fitting.shuffled(len(covers), spec.batch)

        fitting.fit(context, parts, spec.epochs, self.seed, batches, lambda rows: learn(*pairs(rows)))
        with seeded(seeds.derive(self.seed, "statistics")):  # Running statistics lag the weights.
            torch.optim.swa_utils.update_bn(map(pairs, batches(0)[:_SETTLING_BATCHES]), body)
        return {"weights": fitting.saved_weights(body)}


def _placed(network: nn.Module, device: str) -> nn.Module:
    placed: nn.Module = network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return placed


class CnnNetwork(Model, name="stego.extractor"):
    extractor: Cnn
    weights: Ref

    def load(self, context: Context) -> "LoadedCnn":
        body = self.extractor.build()
        fitting.load_weights(body, context, self.weights)
        return LoadedCnn(body, context.device)


class LoadedCnn:
    def __init__(self, body: nn.Module, device: str) -> None:
        self.body, self.device = _placed(body, device).eval(), device
        self.nbytes = sum(tensor.nbytes for tensor in body.parameters())
        self.notes: list[str] = []

    def batch_size(self, inputs: Array) -> int:
        return max(1, (2**17 if self.device == "cpu" else 2**22) // int(inputs[0].size))

    def __call__(self, inputs: Array, seeds: Array | None = None, **arguments: Any) -> Array:
        with torch.no_grad():
            features: Tensor = self.body(to_device(np.require(inputs, np.float32, ["C", "W"]), self.device))
        return features.cpu().numpy()
