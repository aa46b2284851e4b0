"""A diffusers DDPM as a denoiser."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from quintain.core.errors import QuintainError, require
from quintain.core.files import Fetcher, Files
from quintain.tasks.images.diffusion.pretrained import name_and_commit


class Prior(nn.Module):
    """Level t of a paper is the network's index t − 1; level 0 is the clean image."""

    def __init__(self, unet: Any, scheduler: Any) -> None:
        super().__init__()
        self.unet = unet.to(memory_format=torch.channels_last)
        self.signal: list[float] = [1.0, *(1 - scheduler.betas.double()).cumprod(0).tolist()]
        """ᾱ at each level."""
        self.channels: int = unet.config.in_channels
        size = unet.config.sample_size
        self.size: tuple[int, int] = (size, size) if isinstance(size, int) else tuple(size)
        self.variance: str = scheduler.config.variance_type
        self._predicts: str = scheduler.config.prediction_type
        self._clip: float | None = scheduler.config.clip_sample_range if scheduler.config.clip_sample else None

    def forward(self, x: Tensor, level: int) -> Tensor:
        """The estimate of the clean image, followed by as many channels of variance if the prior learned it."""
        index = torch.full((1,), level - 1, device=x.device)  # Given a number, diffusers would wait to upload it.
        answer = self.unet(x.contiguous(memory_format=torch.channels_last), index).sample
        clean, variance = answer[:, : self.channels], answer[:, self.channels :]
        signal, noise = self.signal[level] ** 0.5, (1 - self.signal[level]) ** 0.5
        if self._predicts == "epsilon":
            clean = (x - noise * clean) / signal
        elif self._predicts == "v_prediction":
            clean = signal * x - noise * clean
        return torch.cat([clean.clamp(-self._clip, self._clip) if self._clip else clean, variance], 1)

    def tiled(self, x: Tensor, level: int) -> Tensor:
        """`forward` on an image larger than the prior's, averaging where its tiles overlap."""
        windows = [
            (..., slice(top, top + self.size[0]), slice(left, left + self.size[1]))
            for top in _starts(x.shape[2], self.size[0])
            for left in _starts(x.shape[3], self.size[1])
        ]
        answers = self(torch.cat([x[window] for window in windows]), level)
        total, count = x.new_zeros(len(x), answers.shape[1], *x.shape[2:]), x.new_zeros(x.shape[2:])
        for window, answer in zip(windows, answers.split(len(x)), strict=True):
            total[window] += answer
            count[window] += 1
        return total / count


def _starts(side: int, tile: int) -> list[int]:
    return torch.linspace(0, side - tile, -(-side // tile)).round().int().tolist()


def load_prior(source: str | Files, fetcher: Fetcher) -> Prior:
    """From a pipeline's folder or name, with its parts in folders of their own or side by side."""
    diffusers = require("diffusers", "retrieval")
    from huggingface_hub import snapshot_download

    where, commit = name_and_commit(source) if isinstance(source, str) else (str(fetcher.fetch(source)), None)
    try:
        folder = Path(
            snapshot_download(where, revision=commit, allow_patterns="*.json") if isinstance(source, str) else where
        )
        unet, scheduler = (part if (folder / part).is_dir() else None for part in ("unet", "scheduler"))
        config = diffusers.UNet2DModel.load_config(folder, subfolder=unet)
        if config.get("_class_name") != "UNet2DModel" or config["in_channels"] not in (1, 3):
            raise QuintainError("The `prior` must be a UNet2DModel that denoises pixels, not latents.")
        if config.get("num_class_embeds") or config.get("class_embed_type"):
            raise QuintainError("The `prior` must be unconditional, since a query's class is unknown.")
        return Prior(
            diffusers.UNet2DModel.from_pretrained(where, revision=commit, subfolder=unet, low_cpu_mem_usage=False),
            diffusers.DDPMScheduler.from_pretrained(folder, subfolder=scheduler),
        )
    except (OSError, ValueError) as error:
        shown = where if isinstance(source, str) else source.origin
        raise QuintainError(
            f"Cannot load the prior {shown} ({type(error).__name__}). Give the name of a diffusers DDPM, "
            "or the folder that its pipeline's `save_pretrained` wrote, beginning with ./ if it is relative."
        ) from error
