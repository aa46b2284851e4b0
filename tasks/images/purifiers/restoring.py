"""Purifiers that are trained to undo attacks, as a cached step."""

from collections.abc import Callable
from typing import Self

import torch
from pydantic import Field
from torch import Tensor, nn

from quintain.core import seeds
from quintain.core.campaign import Planner
from quintain.core.spec import Number
from quintain.core.steps import Context, Needs, Output, Ref, Step
from quintain.tasks.images.data.section import ImageData
from quintain.tasks.images.data.split import Frame, Split
from quintain.tasks.images.diffusion.guidance import Guidance, guidance_gradient
from quintain.tasks.images.diffusion.pretrained import pinned
from quintain.tasks.images.diffusion.sampler import Noise
from quintain.tasks.images.purifiers.purifier import LoadedPurifier, Purifier, PurifierModel
from quintain.tasks.images.victims.victim import Deployed, Network
from quintain.tasks.nn.fitting import images_of, load_weights, saved_weights
from quintain.tasks.nn.gradients import perturbed
from quintain.tasks.nn.objectives import TrainingObjective, train_objective
from quintain.tasks.nn.seeding import seeded

Examples = Callable[[Tensor], Tensor]
"""From clean images to attacked ones."""


class Restoring(Guidance, Purifier):
    """It learns from PGD on the training images, so it never sees a query or an attack of the campaign."""

    guided: bool = False
    """Follow it with a step of RetPur's guidance towards the query. Giving a `scale` does so too."""
    eps: Number = Field(8 / 255, gt=0, lt=1)
    """The L∞ radius of the examples that it trains on."""
    steps: int = Field(5, ge=1)
    """PGD's steps for each of those."""
    epochs: int = Field(200, ge=1)
    """Passes over the training data."""
    images: int | None = Field(None, ge=2)
    """Train on a seeded draw of this many images in each epoch. By default all."""
    batch: int = Field(32, ge=2)
    """Images per update."""
    rate: Number = Field(2e-4, gt=0)
    """Adam's learning rate."""
    threads: int = Field(2, ge=1)
    """CPU threads for training. The weights' last bits depend on it."""

    def architecture(self, frame: Frame) -> nn.Module:
        raise NotImplementedError

    def restored(self, network: nn.Module, x: Tensor, noise: Noise) -> Tensor:
        raise NotImplementedError

    def objective(self, context: Context, network: nn.Module, examples: Examples, frame: Frame) -> TrainingObjective:
        raise NotImplementedError

    @property
    def _guides(self) -> bool:
        return self.guided or self.scale is not None

    def with_pinned_features(self) -> Self:
        """The recipe, with VGG's weights named by their commit if training uses them."""
        return self

    def prepare(self, planner: Planner, data: ImageData, victim: Deployed, seed: int) -> Self:
        unguided = {key: field.default for key, field in Guidance.model_fields.items() if key != "features"}
        recipe = self.replace(guided=False, votes=1, **unguided).with_pinned_features()
        split = data.split(planner, "train", victim.frame, None)
        step = TrainRestorer(recipe=recipe, victim=victim.network, split=split, seed=seed)
        each = 3 * (recipe.seconds(victim.frame) + self.steps * victim.seconds)
        seconds = self.epochs * (self.images or len(split.labels(planner))) * each
        ref = planner.add(step, f"train {self.title}", Needs(seconds=seconds, resident=True, threads=self.threads))
        restorer = Restorer(recipe=recipe, frame=victim.frame, weights=ref)
        features = pinned(self.features) if self._guides and self.perceptual else None
        return self.replace(model=PurifierModel(restorer=restorer, features=features))

    def purify(self, loaded: LoadedPurifier, x: Tensor, noise: Noise) -> Tensor:
        assert loaded.restorer
        y = self.restored(loaded.restorer, x, noise)
        if self._guides:  # Guidance is defined on [−1, 1], where a step is twice as long.
            y = y - self.strength(x) * guidance_gradient(self.distance_from(2 * x - 1, loaded.vgg), 2 * y - 1) / 2
        return y.clamp(0, 1)


class Restorer(Network, name="restorer"):
    recipe: Restoring
    frame: Frame
    weights: Ref

    def build(self, context: Context) -> nn.Module:
        network = self.recipe.architecture(self.frame)
        load_weights(network, context, self.weights)
        return network


class TrainRestorer(Step, name="retrieval.restorer"):
    recipe: Restoring
    victim: Network
    split: Split
    seed: int

    def run(self, context: Context) -> Output:
        recipe, pixels, victim = self.recipe, self.split.decoded(context), context.load(self.victim)

        def examples(clean: Tensor) -> Tensor:
            with torch.no_grad():
                own = victim.differentiable(clean, "raw")
            # Each is drawn towards another image's answer, which suits codes and class scores alike.
            away = own - own.roll(1, 0)
            size = 2.5 * recipe.eps / recipe.steps
            return perturbed(lambda x: away * victim.differentiable(x, "raw"), clean, recipe.eps, recipe.steps, size)

        with seeded(seeds.derive(self.seed, "restorer")):
            network = recipe.architecture(self.split.frame)
            objective = recipe.objective(context, network, examples, self.split.frame).to(context.device)
        optimiser = torch.optim.Adam(objective.parameters(), recipe.rate, (0.5, 0.999))
        train_objective(
            context,
            objective,
            optimiser,
            None,
            inputs=lambda rows: images_of(pixels, rows, context.device),
            rows=len(pixels),
            epochs=recipe.epochs,
            batch=recipe.batch,
            seed=self.seed,
            most=recipe.images,
        )
        return {"weights": saved_weights(network)}
