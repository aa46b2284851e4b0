"""The contract of a detector: it describes each user's bag of images, then scores the users."""

from typing import ClassVar

import numpy as np
import torch
from torch.nn import functional

from quintain.core.campaign import Planner
from quintain.core.errors import QuintainError
from quintain.core.spec import Entry, Spec
from quintain.core.steps import Array, Context, Model, Ref
from quintain.tasks.stego.classifier import Inputs

MOST_IMAGES = 10_000
"""In one bag. A graph over them has the square of this many edges."""


class DetectorData(Spec):
    """What a detector may learn from."""

    vectors: tuple[Ref, ...]
    """Those of the training covers, and then of their stego versions at each payload."""
    payloads: int
    shares: tuple[float, ...]
    seed: int


class Detector(Entry):
    """By default a user's profile is the mean of their images' vectors, and nothing is learned."""

    kind = "detector"
    learns: ClassVar[bool] = False
    compares: ClassVar[bool] = False
    """It scores each user by how far they stand from the others."""
    seconds: ClassVar[float] = 1e-7
    """Roughly, for one image in a trial."""

    inputs: Inputs = "whitened"
    """Features that are `standardised`, or also `whitened`; or the per-image classifier's hidden layer (`screened`),
    `probability` or `logit`."""

    def train(self, planner: Planner, data: DetectorData) -> Model:
        raise NotImplementedError

    def objection(self, images: int | None) -> str | None:
        """Why it cannot take bags of this size, or of mixed sizes if None."""
        return None

    def scores(self, profiles: Array, rng: np.random.Generator) -> Array:
        """From (users, k) profiles; higher is more suspect."""
        raise NotImplementedError

    def probabilities(self, scores: Array) -> Array | None:
        """The scores as probabilities of guilt, if they are any."""
        return None


class Deployed(Spec):
    """A detector, with its network if it has one."""

    detector: Detector
    model: Model | None = None

    def profiles(self, context: Context, vectors: Array, bags: Array) -> Array:
        """(users, k), from (users, images) row numbers of `vectors`."""
        if self.model:
            return context.forward(self.model)(vectors.take(bags, axis=0))
        return functional.embedding_bag(torch.from_numpy(bags), torch.from_numpy(vectors)).numpy()

    def scores(self, profiles: Array, rng: np.random.Generator) -> Array:
        if not np.isfinite(profiles).all():
            raise QuintainError(f"{self.detector.name} met or made numbers that are not finite, so it ranks nobody.")
        return self.detector.scores(profiles, rng)

    def evidence(self, context: Context, vectors: Array, direction: Array) -> Array:
        """How suspect each image is alone. A detector that learns nothing is read along `direction`."""
        if self.model:
            return context.forward(self.model)(vectors[:, None])[:, 0].astype(float)
        return (vectors @ direction).astype(float) if vectors.shape[1] > 1 else vectors[:, 0].astype(float)
