"""Classifiers from torchvision."""

from typing import Any

import torch
from PIL import Image
from torch import nn

from quintain.core.campaign import Planner
from quintain.core.errors import QuintainError, suggest
from quintain.core.files import Fetcher, Files
from quintain.core.steps import Context
from quintain.tasks.images.data.decoding import Picture, to_image
from quintain.tasks.images.data.section import ImageData
from quintain.tasks.images.data.split import Preprocessing
from quintain.tasks.images.victims.checkpoints import fitted, load_state
from quintain.tasks.images.victims.imagenet import imagenet_classes
from quintain.tasks.images.victims.layers import normalised
from quintain.tasks.images.victims.saved_tensors import read_state
from quintain.tasks.images.victims.victim import Deployed, Loadable, Network


class Torchvision(Loadable, name="torchvision"):
    """A torchvision classifier, with its normalisation inside. `torchvision/resnet18` is short for it."""

    model: str
    """Its name in torchvision, such as `resnet50`."""
    weights: str = "DEFAULT"
    """Which published weights, such as `IMAGENET1K_V1`. With a `checkpoint`, they only give the preprocessing."""

    @property
    def title(self) -> str:
        return self.label or f"torchvision/{self.model}"

    def deploy(self, planner: Planner, data: ImageData, seed: int) -> Deployed:
        from torchvision import models

        known, name = models.list_models(models), self.model.lower()
        if name not in known:
            raise QuintainError(f"torchvision has no classifier '{self.model}'. {suggest(self.model, known)}")
        published = models.get_model_weights(name).__members__
        if self.weights.upper() not in published:
            raise QuintainError(f"{name} has no weights '{self.weights}'. {suggest(self.weights, published)}")
        weights = published[self.weights.upper()]
        steps, outputs = weights.transforms(), len(weights.meta["categories"])
        arguments: dict[str, Any] = {}
        if self.checkpoint:
            state = read_state(planner.fetch(self.checkpoint), self.checkpoint_key)
            if name in ("googlenet", "inception_v3"):  # What their builders set when they load published weights.
                auxiliary = any("aux" in key.lower() for key in state)
                arguments = {"transform_input": True, "init_weights": False, "aux_logits": auxiliary}
            if name.startswith("vit_"):
                arguments = {"image_size": data.size or steps.crop_size[0]}

            def build(classes: int) -> nn.Module:
                with torch.device("cpu" if name.startswith("regnet") else "meta"):  # RegNet computes its widths.
                    return models.get_model(name, num_classes=classes, **arguments)  # type: ignore[no-any-return]

            outputs = arguments["num_classes"] = fitted(build, state, planner.note)[1]
        network = TorchvisionNetwork(
            model=name,
            weights=weights.name,
            arguments=arguments,
            checkpoint=self.checkpoint,
            checkpoint_key=self.checkpoint_key,
            mean=self.mean or steps.mean,
            std=self.std or steps.std,
            optimize=self.optimize,
        )
        side = data.size or steps.crop_size[0]
        preprocessing = TorchvisionPreprocessing(model=name, weights=weights.name, side=side)
        frame = data.frame_for(planner, (3, side, side), preprocessing)
        return Deployed(
            network=network,
            frame=frame,
            classes=data.classes_of(planner, imagenet_classes() if outputs == 1000 else None, lambda: outputs),
            weights=weights.meta["num_params"],
            own_scaling=bool(self.checkpoint or self.mean or self.std),
        )


class TorchvisionPreprocessing(Preprocessing, name="torchvision"):
    """The transforms of some published weights, scaled to give `side` pixels."""

    model: str
    weights: str
    side: int

    def apply(self, image: Image.Image, fetcher: Fetcher) -> Picture:
        from torchvision import models

        transforms = models.get_model_weights(self.model)[self.weights].transforms
        own = transforms()
        resized = round(own.resize_size[0] * self.side / own.crop_size[0])
        return to_image(transforms(crop_size=self.side, resize_size=resized, mean=[0], std=[1])(image).numpy())


class TorchvisionNetwork(Network, name="torchvision"):
    model: str
    weights: str
    arguments: dict[str, bool | int]
    checkpoint: Files | None
    checkpoint_key: str | None
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def build(self, context: Context) -> nn.Module:
        from torchvision import models

        try:
            module = models.get_model(self.model, weights=None if self.checkpoint else self.weights, **self.arguments)
        except OSError as error:
            raise QuintainError(f"Cannot download the weights of {self.model}. Give them as `checkpoint`.") from error
        if self.checkpoint:
            load_state(module, read_state(context.fetch(self.checkpoint), self.checkpoint_key))
        return normalised(module, self.mean, self.std).eval()
