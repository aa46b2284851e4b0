"""The contract of a purifier, and the networks that hosts keep loaded for one."""

import math
import weakref
from typing import Any, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from quintain.core import seeds
from quintain.core.campaign import Planner
from quintain.core.steps import Array, Context, Model
from quintain.tasks.images.data.section import ImageData
from quintain.tasks.images.data.split import Frame
from quintain.tasks.images.defense import Defense, Differentiable, TensorScorer
from quintain.tasks.images.diffusion.pretrained import Pretrained
from quintain.tasks.images.diffusion.prior import Prior, load_prior
from quintain.tasks.images.diffusion.sampler import Noise
from quintain.tasks.images.diffusion.vgg import Vgg
from quintain.tasks.images.victims.noise import RowNoise
from quintain.tasks.images.victims.victim import Deployed, Network
from quintain.tasks.nn.accelerate.packing import pack
from quintain.tasks.nn.devices import to_device
from quintain.tasks.nn.fitting import clock_for
from quintain.tasks.nn.forward import tensor_forward

_priors: weakref.WeakValueDictionary[tuple[Any, str], Prior] = weakref.WeakValueDictionary()
"""Purifiers with and without VGG share one copy of a prior, for as long as a host keeps either."""


class PurifierModel(Model, name="purifier"):
    """A purifier's networks. Its settings come with each call, so changing one loads nothing."""

    prior: Pretrained | None = None
    features: Pretrained | None = None
    restorer: Network | None = None

    def load(self, context: Context) -> "LoadedPurifier":
        prior = None
        if self.prior:
            key = (self.prior, context.device)
            prior = _priors[key] = _priors.get(key) or load_prior(self.prior, context)
        vgg = Vgg(self.features, context) if self.features else None
        return LoadedPurifier(prior, vgg, self.restorer.build(context) if self.restorer else None, context.device)


class LoadedPurifier:
    takes_tensors = True

    def __init__(self, prior: Prior | None, vgg: Vgg | None, restorer: nn.Module | None, device: str) -> None:
        self.prior, self.vgg, self.restorer, self.device = prior, vgg, restorer, device
        parts = nn.ModuleList(filter(None, (prior, vgg, restorer))).to(device).eval().requires_grad_(False)
        if prior and device == "cpu":  # Not VGG: an adaptive attack differentiates it twice.
            pack(prior)
        self.nbytes = sum(weight.nbytes for weight in parts.parameters())
        self.notes: list[str] = []

    def batch_size(self, inputs: Array) -> int:
        height, width = self.prior.size if self.prior else (1, 1)
        pixels = max(height * width, inputs.shape[2] * inputs.shape[3])
        return max(1, (2**13 if self.device == "cpu" else 2**19) // pixels)

    def __call__(self, inputs: Array | Tensor, seeds: Array | None = None, **arguments: Any) -> Any:
        """Records of each purified `image` and its `seconds`; for a tensor, only the images, on the device.

        The argument `purifier` holds the settings.
        """
        assert seeds is not None
        purifier: Purifier = Defense.parse(arguments["purifier"])
        if isinstance(inputs, Tensor):
            return purifier.purify(self, inputs.clone(), RowNoise(seeds).like).float()
        answers = np.empty(len(inputs), [("image", np.float32, inputs.shape[1:]), ("seconds", float)])
        clock = clock_for(self.device)
        start = clock()
        with torch.no_grad():
            x = to_device(inputs.astype(np.float32), self.device)
            answers["image"] = purifier.purify(self, x, RowNoise(seeds).like).cpu().numpy()
        answers["seconds"] = (clock() - start) / len(inputs)
        return answers


class Purifier(Defense):
    """Replaces each query with a cleaner image. `prepare` gives it the `model` that holds its networks."""

    votes: int = Field(1, ge=1, le=256)
    """Purify a query this many times, with other noise, and average the answers: a code's bits, or probabilities."""
    model: PurifierModel | None = Field(None, repr=False)

    @property
    def randomises_labels(self) -> bool:
        return True

    @property
    def victim_calls(self) -> int:
        return self.votes

    def prepare(self, planner: Planner, data: ImageData, victim: Deployed, seed: int) -> Self:
        return self.replace(model=PurifierModel())

    def purify(self, loaded: LoadedPurifier, x: Tensor, noise: Noise) -> Tensor:
        """Images in [0, 1] to others of that shape, differentiably. A row depends on itself and its noise alone."""
        raise NotImplementedError

    def seconds(self, frame: Frame) -> float:
        return 2e-5 * frame.height * frame.width * self.votes

    def shortened(self, calls: int) -> Self:
        """A cheaper approximation, for an attack to differentiate."""
        return self

    def apply(self, context: Context, images: Array, row_seeds: Array) -> Array:
        """`LoadedPurifier`'s records, from wherever the model is loaded."""
        assert self.model
        return context.forward(self.model)(images, row_seeds, purifier=self.replace(model=None).dump())

    def defend(self, victim: TensorScorer, context: Context) -> TensorScorer:
        assert self.model
        purify, settings = tensor_forward(context, self.model, "image"), self.replace(model=None).dump()
        return lambda x, row_seeds: _voted(
            [victim(purify(x, seeds.mix(row_seeds, vote), purifier=settings), row_seeds) for vote in range(self.votes)]
        )

    def differentiable(self, victim: Differentiable, context: Context) -> Differentiable:
        assert self.model
        loaded, short = context.load(self.model), self.shortened(5)
        return lambda x: _voted([victim(short.purify(loaded, x, torch.randn_like)) for _ in range(self.votes)])


def _voted(logits: list[Tensor]) -> Tensor:
    """The logarithm of the mean probabilities. A lone answer stays as it is."""
    return logits[0] if len(logits) == 1 else torch.stack(logits).log_softmax(2).logsumexp(0) - math.log(len(logits))
