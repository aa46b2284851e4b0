"""Classifiers from Hugging Face's transformers."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from pydantic import model_validator
from torch import Tensor, nn

from quintain.core.campaign import Planner
from quintain.core.errors import QuintainError, require
from quintain.core.files import Fetcher, Files
from quintain.core.steps import Context
from quintain.tasks.images.data.decoding import Picture, to_image
from quintain.tasks.images.data.section import ImageData
from quintain.tasks.images.data.split import Preprocessing
from quintain.tasks.images.victims.imagenet import imagenet_classes
from quintain.tasks.images.victims.layers import Normalise
from quintain.tasks.images.victims.victim import Deployed, Network, Victim, count_weights


class HuggingFace(Victim, name="huggingface"):
    """A transformers image classifier, with its normalisation inside. `huggingface/microsoft/resnet-50` is short.

    Code that comes with a model is never run.
    """

    model: str | None = None
    """Its name on the Hub."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""
    path: Files | None = None
    """In place of `model`, a folder to which `save_pretrained` wrote the model and its image processor."""

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        if (self.model is None) == (self.path is None):
            raise ValueError("give either `model`, a name on the Hub, or `path`, a folder.")
        if self.model and (self.model.startswith((".", "/", "~")) or self.model.count("/") > 1):
            raise ValueError("`model` is a name on the Hub. Give a folder as `path`.")
        return self

    @property
    def title(self) -> str:
        return self.label or "/".join(filter(None, ("huggingface", self.model)))

    def location(self, fetcher: Fetcher) -> str:
        return str(fetcher.fetch(self.path) if self.path else self.model)

    def read(self, loader: str, location: str, **options: Any) -> Any:
        with self._explained():
            load = getattr(require("transformers", "huggingface"), loader).from_pretrained
            return load(location, revision=self.revision, trust_remote_code=False, **options)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise QuintainError(f"Cannot load {self.title}: {str(error).strip().splitlines()[0]}") from error

    def _commit(self) -> str:
        """What the revision is now. It enters the key, so new weights under an old name are a new victim."""
        cached = require("transformers.utils", "huggingface").cached_file(
            self.model, "config.json", revision=self.revision
        )
        snapshot = Path(cached).parent
        if snapshot.parent.name != "snapshots":
            raise QuintainError(f"{self.model} is a folder here, which workers may not have. Give it as `path`.")
        return snapshot.name

    def deploy(self, planner: Planner, data: ImageData, seed: int) -> Deployed:
        config, processor = (
            self.read(loader, self.location(planner)) for loader in ("AutoConfig", "AutoImageProcessor")
        )
        with self._explained(), torch.device("meta"):
            auto = require("transformers", "huggingface").AutoModelForImageClassification
            weights = count_weights(auto.from_config(config, trust_remote_code=False))

        # Processors spell their scaling in many ways, so it is read off what they make of plain colours.
        colours = ["black", "white", "red"] if getattr(config, "num_channels", 3) == 3 else ["black", "white"]
        plain = [Image.new("RGB" if len(colours) == 3 else "L", (64, 64), colour) for colour in colours]
        made = np.asarray(processor(plain, return_tensors="pt")["pixel_values"], np.float64)
        black, white, *red = made[:, :, made.shape[2] // 2, made.shape[3] // 2]
        network = HuggingFaceNetwork(
            victim=self if self.path else self.replace(revision=self._commit()),
            mean=(-black / (white - black)).round(6).tolist(),
            std=(1 / (white - black)).round(6).tolist(),
            bgr=bool(red and (red[0] - black).argmax() == 2),
            optimize=self.optimize,
        )
        preprocessing = HuggingFacePreprocessing(
            victim=network.victim.replace(label=None, optimize=True),
            mean=network.mean,
            std=network.std,
            bgr=network.bgr,
        )
        shape = (made.shape[1], data.size or made.shape[2], data.size or made.shape[3])
        frame = data.frame_for(planner, shape, preprocessing)
        names = _classes([config.id2label[index] for index in range(config.num_labels)])
        classes = data.classes_of(planner, names, lambda: max(2, config.num_labels))
        return Deployed(network=network, frame=frame, classes=classes, weights=weights)


class HuggingFacePreprocessing(Preprocessing, name="huggingface"):
    """The model's image processor, with its scaling undone."""

    victim: HuggingFace
    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool

    def apply(self, image: Image.Image, fetcher: Fetcher) -> Picture:
        processor = _processor(self.victim, self.victim.location(fetcher))
        made = processor(image, return_tensors="pt")["pixel_values"][0].numpy()
        pixels = made * np.reshape(self.std, (-1, 1, 1)) + np.reshape(self.mean, (-1, 1, 1))
        return to_image(pixels[::-1] if self.bgr else pixels)


@functools.lru_cache(maxsize=4)  # A commit, or a folder that is named after its contents, cannot go stale.
def _processor(victim: HuggingFace, location: str) -> Any:
    return victim.read("AutoImageProcessor", location)


def _classes(names: list[str]) -> tuple[str, ...] | None:
    if names[0] == "LABEL_0" or len(names) == 1:
        return None
    if len(names) == 1000:
        known = imagenet_classes()
        if sum(name.split(",")[0] in full for name, full in zip(names, known, strict=True)) > 950:
            return known
    return tuple(names)


class HuggingFaceNetwork(Network, name="huggingface"):
    victim: HuggingFace
    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool

    def build(self, context: Context) -> nn.Module:
        # On a GPU, `use_kernels` would fetch compiled layers from the Hub and run them.
        options = {"output_loading_info": True, "weights_only": True, "use_kernels": False}
        model, report = self.victim.read("AutoModelForImageClassification", self.victim.location(context), **options)
        if missing := sorted(key for key in report["missing_keys"] if not key.endswith("num_batches_tracked")):
            raise QuintainError(f"{self.victim.title} has no weights for {missing[0]}, so it is no trained classifier.")
        return _Logits(Normalise(self.mean, self.std), model.float(), self.bgr).eval()


class _Logits(nn.Module):
    def __init__(self, normalise: nn.Module, model: nn.Module, bgr: bool) -> None:
        super().__init__()
        self.normalise, self.model, self.bgr = normalise, model, bgr

    def forward(self, x: Tensor) -> Tensor:
        return self.model(pixel_values=self.normalise(x.flip(1) if self.bgr else x)).logits  # type: ignore[no-any-return]
