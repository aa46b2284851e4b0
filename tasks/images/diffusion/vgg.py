"""VGG-16's features, and LPIPS on them."""

import functools
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from quintain.core.errors import QuintainError, require
from quintain.core.files import Fetcher, Files
from quintain.tasks.images.diffusion.pretrained import name_and_commit
from quintain.tasks.images.victims.layers import IMAGENET, Normalise
from quintain.tasks.images.victims.saved_tensors import read_state

VGG16 = "timm/vgg16.tv_in1k"
_STAGES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))
"""The place of each convolution under `features`, in torchvision and timm alike."""


class Vgg(nn.Module):
    def __init__(self, source: str | Files, fetcher: Fetcher) -> None:
        super().__init__()
        state = read_state(_download(*name_and_commit(source)) if isinstance(source, str) else fetcher.fetch(source))
        state = {name[name.find("features.") :]: weight for name, weight in reversed(state.items())}
        self.stages = nn.ModuleList()
        for places in _STAGES:
            stage = nn.Sequential(nn.MaxPool2d(2, ceil_mode=True) if self.stages else Normalise(*IMAGENET))
            for place in places:
                weight = state.get(f"features.{place}.weight")
                if weight is None or weight.ndim != 4:
                    raise QuintainError("`features` must be a VGG-16 without batch norm, from torchvision or timm.")
                layer = nn.Conv2d(weight.shape[1], len(weight), 3, padding=1, device="meta").to_empty(device="cpu")
                layer.load_state_dict({"weight": weight, "bias": state[f"features.{place}.bias"]})
                stage.extend([layer, nn.ReLU()])
            self.stages.append(stage)
        self.requires_grad_(False).to(memory_format=torch.channels_last)

    def forward(self, x: Tensor, stages: int = 3) -> list[Tensor]:
        """relu1_2, relu2_2, relu3_3 and so on, of images in [0, 1]."""
        found = []
        for stage in list(self.stages)[:stages]:
            found.append(x := stage(x))
        return found


def unit(features: Tensor) -> Tensor:
    """Each position's features at length 1. Unlike a norm, the root has a second derivative where all are zero."""
    return features * (features.square().sum(1, keepdim=True) + 1e-10).rsqrt()


def lpips(first: list[Tensor], second: list[Tensor]) -> Tensor:
    """From all five stages of two batches.

    Zhang, Isola, Efros, Shechtman and Wang, "The unreasonable effectiveness of deep features as a perceptual
    metric", CVPR 2018, with the authors' weights.
    """
    stages = zip(first, second, _lpips_weights(first[0].device, first[0].dtype), strict=True)
    terms = [functional.conv2d((unit(a) - unit(b)).square(), weight).mean((1, 2, 3)) for a, b, weight in stages]
    return torch.stack(terms).sum(0)


@functools.cache
def _lpips_weights(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    state = read_state(Path(require("lpips", "retrieval").__path__[0], "weights", "v0.1", "vgg.pth"))
    return [state[key].to(device, dtype) for key in sorted(state)]


def _download(name: str, commit: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "model.safetensors", revision=commit))
    except (OSError, ValueError) as error:
        raise QuintainError(f"Cannot download {name}. Give VGG-16's weights as a file, under `features`.") from error
