"""AutoZOOM."""

import functools
from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from pydantic import Field

from quintain.core.spec import Number
from quintain.core.steps import Array, Context, Needs, Ref
from quintain.tasks.blackbox.attack import ScoreAttack, Search
from quintain.tasks.blackbox.attacks.adam import Adam
from quintain.tasks.blackbox.attacks.decoders import Autoencoder, TrainAutoencoder, stretch
from quintain.tasks.blackbox.harness.driver import drive
from quintain.tasks.blackbox.harness.meter import Meter
from quintain.tasks.blackbox.sample import Sample
from quintain.tasks.blackbox.setting import Setting
from quintain.tasks.nn.fitting import load_weights

_LIMIT = 2  # A code may overshoot the radius this far, so that resizing still fills the ball's corners.


class AutoZoom(ScoreAttack, name="autozoom"):
    """Adam on random-direction gradient estimates, in a small space that a decoder enlarges.

    Tu, Ting, Chen, Liu, Zhang, Yi, Hsieh and Cheng, "AutoZOOM: autoencoder-based zeroth order optimization
    method for attacking black-box neural networks", AAAI 2019, algorithm 1. Projection onto the threat's ball
    replaces the distortion term, so the phase that shrinks a success is not run. The decoder's output for a
    zero code is subtracted, and its gain is scaled to eps.
    """

    norms = ("linf", "l2")

    decoder: Literal["bilinear", "autoencoder"] = "bilinear"
    """`autoencoder` is trained on `data.train`, once."""
    side: int | None = Field(None, ge=1)
    """The side of the attack space. By default half the image's, and at most 32."""
    directions: int = Field(1, ge=1)
    """q, the random directions averaged in each estimate."""
    beta: Number = Field(0.05, gt=0)
    """The size of a probe, as a share of eps."""
    rate: Number = Field(0.1, gt=0)
    """Adam's learning rate, as a share of eps."""
    weights: Ref | None = Field(None, repr=False)

    def small(self, height: int, width: int) -> tuple[int, int]:
        return min(height, self.side or min(32, -(-height // 2))), min(width, self.side or min(32, -(-width // 2)))

    def prepare(self, setting: Setting) -> "AutoZoom":
        if self.decoder == "bilinear":
            return self
        frame = setting.victim.frame
        split = setting.data.split(setting.planner, "train", frame, None)
        step = TrainAutoencoder(split=split, small=self.small(frame.height, frame.width), seed=setting.seed)
        return self.replace(
            weights=setting.planner.add(step, "train the autoencoder", Needs(seconds=10, resident=True))
        )

    def craft(self, meter: Meter, context: Context) -> list[Array | None]:
        channels, height, width = meter.samples[0].image.shape
        small = self.small(height, width)
        if self.weights is None:
            down, across = stretch(small[0], height), stretch(small[1], width)
            return drive(self, meter, functools.partial(self.descend, lambda z: down @ z @ across.T))
        module = Autoencoder(channels, small, (height, width)).requires_grad_(False)
        load_weights(module, context, self.weights)
        origin = module.decoder(torch.zeros(1, channels, *small))
        trial = torch.randn(4, channels, *small, generator=torch.Generator().manual_seed(0))
        gain = (module.decoder(trial) - origin).std().clamp_min(1e-12)

        def decode(z: Array) -> Array:
            return ((module.decoder(torch.from_numpy(z)) - origin) / gain).numpy()  # type: ignore[no-any-return]

        return drive(self, meter, functools.partial(self.descend, decode))

    def descend(self, decode: Callable[[Array], Array], sample: Sample) -> Search:
        image, threat = sample.image, sample.threat
        reach = threat.eps if threat.norm == "linf" else threat.eps / image.size**0.5
        z = np.zeros((len(image), *self.small(*image.shape[1:])), np.float32)
        adam = Adam(z.size)
        while True:
            u = sample.rng.standard_normal((1 + self.directions, *z.shape), np.float32)
            u[0] = 0  # The first row is the current point.
            deltas = reach * decode(z + self.beta * u)
            x = threat.project(image + deltas[:1], image)
            loss = (yield np.clip(x + (deltas - deltas[0]), 0, 1)).loss
            gradient = (loss - loss[0]) @ u.reshape(len(u), -1)
            z -= self.rate * adam.step(gradient).reshape(z.shape)
            z.clip(-_LIMIT, _LIMIT, out=z)
