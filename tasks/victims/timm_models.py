"""Pretrained classifiers from timm."""

from typing import Any

import torch
from torch import nn

from quintain.core.campaign import Planner
from quintain.core.errors import QuintainError, suggest
from quintain.core.steps import Context
from quintain.tasks.images.data import ImageData
from quintain.tasks.images.split import Frame
from quintain.tasks.victims.layers import Normalise
from quintain.tasks.victims.victim import Deployed, Network, Victim, count_weights


class Timm(Victim, name="timm"):
    """A pretrained timm classifier, with its normalisation inside. `timm/resnet18.a1_in1k` is short for it."""

    model: str
    """Its name in timm, such as `resnet18.a1_in1k`."""

    @classmethod
    def warm(cls) -> None:
        import timm  # noqa: F401

    @property
    def title(self) -> str:
        return self.label or f"timm/{self.model}"

    def deploy(self, planner: Planner, data: ImageData, seed: int) -> Deployed:
        import timm

        known = timm.list_pretrained()
        if self.model not in known and not timm.is_model_pretrained(self.model):
            raise QuintainError(f"timm has no pretrained model '{self.model}'. {suggest(self.model, known)}")
        with torch.device("meta"):
            module = timm.create_model(self.model)
        config: Any = module.pretrained_cfg
        channels, height, width = config["input_size"]
        subset = timm.data.infer_imagenet_subset(config)
        return Deployed(
            network=TimmNetwork(model=f"{config['architecture']}.{config['tag']}", optimize=self.optimize),
            frame=Frame(channels=channels, height=height, width=width, crop=config["crop_pct"]),
            classes=timm.data.ImageNetInfo(subset).label_names() if subset else None,
            weights=count_weights(module),
        )


class TimmNetwork(Network, name="timm"):
    model: str

    def build(self, context: Context) -> nn.Module:
        import timm

        module = timm.create_model(self.model, pretrained=True)
        config: Any = module.pretrained_cfg
        return nn.Sequential(Normalise(config["mean"], config["std"]), module).eval()
