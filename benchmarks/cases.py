"""The suite's campaigns, each with its baseline and the ways in which its model can run bare.

A case learns its model and that model's inputs by watching an inline run of its campaign.
"""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import bare
import numpy as np
import peers
import pyarrow as pa
import torch
from torch.nn import functional

from quintain.tasks.blackbox.threat import Threat
from quintain.tasks.images.data.split import Split
from quintain.tasks.images.victims.classifier import Classifier
from quintain.tasks.stego.networks import LoadedNetwork
from quintain.tasks.text.edits import apply
from quintain.tasks.text.system import System

MNIST = {"train": "mnist/train.parquet", "test": "mnist/test.parquet"}
CIFAR = {"train": "cifar10/train-00000-of-00002.parquet", "test": "cifar10/test.parquet"}
PHOTOS = "imagenet-sample/images.parquet"


def watching(owner: type, name: str, note: Callable[..., None]) -> Any:
    """Call `note` with the result and the arguments of each call of a method."""
    method = getattr(owner, name)

    def watched(*arguments: Any, **options: Any) -> Any:
        note(result := method(*arguments, **options), *arguments)
        return result

    return mock.patch.object(owner, name, watched)


@dataclass
class Case:
    campaign: dict[str, Any]
    small: int
    seen: dict[Any, Any] = field(default_factory=dict)
    model: Any = None

    key = "data.limit"

    def watch(self) -> contextlib.AbstractContextManager[Any]:
        raise NotImplementedError

    def watched(self, size: int) -> dict[str, Any]:
        """The overrides of the shortest run that shows all that the baseline needs."""
        return {self.key: size}

    def rows(self, samples: pa.Table) -> int:
        """The model's rows that the campaign was for. Judging adds more."""
        return sum(samples["queries"].to_pylist())

    def ways(self) -> list[bare.Way]:
        raise NotImplementedError

    def baseline(self, size: int) -> None:
        """Do the same job without Quintain."""
        raise NotImplementedError


@dataclass
class Images(Case):
    """The baseline is a peer's attack on the images that the model classifies correctly."""

    peer: Any = None

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        with (
            watching(
                Split, "load", lambda x, _, __, rows: self.seen.update(zip(rows, zip(*x, strict=True), strict=True))
            ),
            watching(Classifier, "logits", lambda _, loaded, *__: setattr(self, "model", loaded.module)),
        ):
            yield

    def watched(self, size: int) -> dict[str, Any]:
        return {self.key: size, "threat.budget": 2}

    def first(self, size: int) -> tuple[torch.Tensor, torch.Tensor]:
        x, y = zip(*(self.seen[row] for row in range(size)), strict=True)
        return torch.tensor(np.stack(x)), torch.tensor(y)

    def ways(self) -> list[bare.Way]:
        return bare.classifier_ways(self.model, self.first(self.small)[0])

    def baseline(self, size: int) -> None:
        x, y = self.first(size)
        correct = torch.cat([self.model(part).argmax(1) for part in x.split(8)]) == y
        self.peer(self.model, x[correct], y[correct], Threat.model_validate(self.campaign["threat"]))


class Hashing(Images):
    """The baseline is a plain torch loop of as many gradient steps, in batches of 64. It ranks nothing."""

    def watched(self, size: int) -> dict[str, Any]:
        return {self.key: size, "attacks": [self.campaign["attacks"][0] | {"steps": 1}]}

    def ways(self) -> list[bare.Way]:
        return bare.classifier_ways(self.model, self.first(self.small)[0], gradients=True)

    def baseline(self, size: int) -> None:
        for clean in self.first(size)[0].split(peers.BATCH):
            x, anchors = clean, self.model(clean).sign().roll(1, 0)
            for _ in range(self.campaign["attacks"][0]["steps"]):
                x = x.detach().requires_grad_()
                [gradient] = torch.autograd.grad((anchors * self.model(x).tanh()).sum(), x)
                x = x + 0.07 * functional.normalize(gradient.flatten(1)).view_as(x)
                x = x.clamp(clean - 8 / 255, clean + 8 / 255).clamp(0, 1)


class Trials(Case):
    """The baseline puts as many bags through the network, a trial's users at a time. It deals and ranks nothing."""

    key = "trials.count"

    def watch(self) -> Any:
        def note(_: Any, loaded: LoadedNetwork, bags: Any, *__: Any) -> None:
            if bags.shape[1] > 1 and len(self.seen) < self.campaign["trials"]["users"]:
                self.model = loaded.network
                self.seen.update(enumerate(torch.tensor(bags), len(self.seen)))

        return watching(LoadedNetwork, "__call__", note)

    def watched(self, size: int) -> dict[str, Any]:
        return {self.key: self.small}

    def rows(self, samples: pa.Table) -> int:
        return len(samples) * self.campaign["trials"]["users"]

    def ways(self) -> list[bare.Way]:
        return [(self.model, [torch.stack(list(self.seen.values())[:size])]) for size in (1, 2, 4, 8, 16, 32)]

    @torch.no_grad()
    def baseline(self, size: int) -> None:
        bags = torch.stack(list(self.seen.values())[: self.campaign["trials"]["users"]])
        for _ in range(size):
            self.model(bags)


class Texts(Case):
    """The baseline sends the model the same queries, one document's at a time. It proposes and checks no edits."""

    def watch(self) -> Any:
        self.seen.clear()

        def note(_: Any, system: System, documents: Any, candidates: Any) -> None:
            self.model = system.context.load(system.network).reader
            for document, own in itertools.groupby(zip(documents, candidates, strict=True), lambda pair: pair[0]):
                self.seen[len(self.seen)] = [apply(document.text, edits) for _, edits in own]

        return watching(System, "grade", note)

    def ways(self) -> list[bare.Way]:
        texts = sorted(
            random.Random(0).choices([text for block in self.seen.values() for text in block], k=2048), key=len
        )
        return [
            (self.model, [texts[at : at + size] for at in range(0, len(texts), size)]) for size in (32, 64, 128, 256)
        ]

    @torch.no_grad()
    def baseline(self, size: int) -> None:
        for block in self.seen.values():
            self.model(block)


def _blackbox(attack: str, victim: Any, data: dict[str, str], eps: float, budget: int, small: int) -> Images:
    campaign = {"data": data, "victims": [victim], "threat": {"eps": eps, "budget": budget}, "attacks": [attack]}
    peer = {"square": peers.torchattacks_square, "nes": peers.foolbox_nes}[attack]
    return Images({"family": "blackbox", **campaign}, small, peer=peer)


_NARROW = {"name": "resnet18", "width": 8, "epochs": 1}

TUNED = {
    "square": _blackbox("square", _NARROW, MNIST, 0.1, 300, 64),
    "nes": _blackbox("nes", _NARROW, MNIST, 0.1, 300, 64),
    "square-224": _blackbox("square", "timm/resnet50.a1_in1k", {"test": PHOTOS}, 4 / 255, 30, 6),
    "retrieval": Hashing(
        {
            "family": "retrieval",
            "data": MNIST,
            "victims": [{"name": "hashnet", "bits": 64, "epochs": 1, "backbone": {"name": "small-cnn", "epochs": 1}}],
            "attacks": [{"name": "p2p", "steps": 500}],
        },
        32,
    ),
    "stego": Trials(
        {
            "family": "stego",
            "data": {"covers": "covers-256/covers.parquet"},
            "train": {"embedder": "hill", "payloads": [0.4]},
            "detectors": [{"name": "milgcn", "epochs": 1}],
            "trials": {"users": 50, "images": 200},
        },
        100,
    ),
    "text": Texts(
        {
            "family": "text",
            "task": "emotion-cause",
            "data": {"path": "ecpe/data_pair.txt"},
            "victims": [{"name": "char-cnn", "epochs": 4}],
            "threat": {"budget": 200},
            "attacks": ["whd"],
        },
        32,
    ),
}
"""The cases that were profiled to make Quintain faster."""

HELD_OUT = {
    "square-vgg": _blackbox("square", {"name": "vgg19", "width": 16, "epochs": 2}, CIFAR, 2 / 255, 300, 48),
    "nes-224": _blackbox("nes", "timm/mobilenetv3_small_100.lamb_in1k", {"test": PHOTOS}, 4 / 255, 120, 8),
    "retrieval-news": Hashing(
        {
            "family": "retrieval",
            "data": {"train": "web-news/train.parquet", "test": "web-news/test.parquet", "size": 48},
            "victims": [{"name": "dph", "bits": 32, "epochs": 1, "backbone": {**_NARROW, "name": "resnet50"}}],
            "attacks": [{"name": "dhta", "steps": 100}],
        },
        24,
    ),
    "stego-gcn": Trials(
        {
            "family": "stego",
            "data": {"covers": "bossbase-128"},
            "train": {"embedder": "hill", "payloads": [0.4]},
            "detectors": [{"name": "gcn", "epochs": 1}],
            "trials": {"users": 100, "images": 100},
        },
        150,
    ),
    "text-bilstm": Texts(
        {
            "family": "text",
            "data": {"path": "chnsenticorp/ChnSentiCorp_htl_all.csv", "text": "review"},
            "victims": [{"name": "bilstm", "epochs": 1}],
            "threat": {"budget": 200},
            "attacks": ["whd"],
        },
        32,
    ),
}
"""Other models and data. Once a case has guided a change, replace it."""

CASES = TUNED | HELD_OUT
