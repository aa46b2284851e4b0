"""Attacks that train a generator, which then needs one pass for each query."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from quintain.core import seeds
from quintain.core.campaign import Planner
from quintain.core.errors import QuintainError
from quintain.core.spec import Number, Spec
from quintain.core.steps import Context, Needs, Output, Ref, Step
from quintain.tasks.images.data.split import Frame, Split
from quintain.tasks.images.translator import Translator, discriminator, doubling
from quintain.tasks.nn.devices import sized_by, to_device
from quintain.tasks.nn.fitting import batch_count, images_of, load_weights, saved_weights
from quintain.tasks.nn.gradients import Ball
from quintain.tasks.nn.objectives import (
    TrainingObjective,
    frozen,
    likelihood,
    quantisation,
    sign,
    similar,
    train_objective,
)
from quintain.tasks.nn.seeding import seeded
from quintain.tasks.retrieval.attack import Batch, HashAttack, Target
from quintain.tasks.retrieval.data import RetrievalData
from quintain.tasks.retrieval.database import Codes, encode
from quintain.tasks.retrieval.hasher import Encoder
from quintain.tasks.retrieval.prototypes import MAPS, FusedPrototype, LabelPrototype
from quintain.tasks.retrieval.words import text_size, vectors

_WORDS = 4096


class TargetSemantics(Spec):
    """The training items as targets, and the prototype network that reads them."""

    split: Split
    classes: int
    words: int
    """The length of a text's vector, or 0 if a target is its labels alone."""
    codes: Codes
    weights: Ref | None = None

    def network(self, context: Context) -> nn.Module:
        bits = self.codes.bits(context)
        module = FusedPrototype(self.classes, bits, self.words) if self.words else LabelPrototype(self.classes, bits)
        if self.weights:
            load_weights(module.requires_grad_(False), context, self.weights)
        return module.to(context.device)

    def of(self, context: Context, split: Split, rows: Any = slice(None)) -> tuple[Tensor, Tensor]:
        """The labels and texts of some items."""
        labels = split.label_sets(context, self.classes)[rows]
        texts = vectors(split.source.open(context).texts()[rows], self.words) if self.words else labels[:, :0]
        return torch.tensor(labels, device=context.device).float(), torch.tensor(texts, device=context.device).float()


class Generative(HashAttack):
    cross_modal: ClassVar[bool] = False
    steady: ClassVar[float] = 1 / 2
    """The share of training before the rate starts to fall."""

    bounded: bool = False
    """Project onto the threat's ball, in training too. Only then does it count in the worst case."""
    fidelity: Number = Field(50, ge=0)
    """The weight of the squared change, on images in [−1, 1]."""
    epochs: int = Field(100, ge=1)
    """The generator's passes over the training data."""
    images: int | None = Field(None, ge=2)
    """Train the generator on a seeded draw of this many images in each epoch. By default all."""
    batch: int = Field(24, ge=2)
    """Images per update."""
    rate: Number = Field(1e-4, gt=0)
    """Adam's learning rate, for the prototype too."""
    width: int = Field(64, ge=1)
    """Channels of the generator's and the discriminator's first layers."""
    blocks: int = Field(6, ge=0)
    """The generator's residual blocks."""
    prototype_updates: int = Field(30_000, ge=1)
    """Batches of 64 that the prototype network learns from, rounded up to whole epochs."""
    threads: int = Field(2, ge=1)
    """CPU threads for training. The weights' last bits depend on it."""
    semantics: TargetSemantics | None = Field(None, repr=False)
    generator: Ref | None = Field(None, repr=False)

    @property
    def bound(self) -> bool:
        return self.bounded

    def prepare(self, planner: Planner, data: RetrievalData, target: Target) -> Self:
        encoder, seed = target.encoder, target.collection.seed
        split = data.part_for(planner, "train", encoder.frame)
        if self.cross_modal and not encoder.text:
            raise QuintainError(f"{self.title} attacks cross-modal models. Against images alone, use pros-gan.")
        semantics = TargetSemantics(
            split=split,
            classes=target.collection.classes,
            words=text_size(data, planner, "train", _WORDS) if self.cross_modal else 0,
            codes=encode(planner, encoder, split, "the training set"),
        )
        first = TrainPrototype(semantics=semantics, updates=self.prototype_updates, rate=self.rate, seed=seed)
        needs = Needs(seconds=0.03 * self.prototype_updates, resident=True, threads=self.threads)
        ready = self.replace(
            semantics=semantics.replace(weights=planner.add(first, f"train {self.title}'s prototype", needs))
        )
        radius = (target.eps, target.norm) if self.bounded else None
        second = TrainGenerator(attack=ready, encoder=encoder, radius=radius, seed=seed)
        each = (
            3 * encoder.seconds + 3e-9 * self.width**2 * (4 + self.blocks) * encoder.frame.height * encoder.frame.width
        )
        needs = needs.replace(seconds=self.epochs * (self.images or len(split.labels(planner))) * each)
        return ready.replace(generator=planner.add(second, f"train {self.title}'s generator", needs))

    @sized_by("shard")
    def craft(self, batch: Batch) -> Tensor:
        assert self.semantics and self.generator
        context, collection = batch.context, batch.target.collection
        generator = _Generator(self)
        load_weights(generator, context, self.generator)
        texts = collection.database.source.open(context).texts() if self.cross_modal else None
        targets = np.concatenate(collection.targets(context, batch.rows, content=texts))
        with torch.no_grad():
            features, _, _ = self.semantics.network(context)(*self.semantics.of(context, collection.database, targets))
            made: Tensor = generator.to(context.device)(batch.ball.centre, features)
        return batch.ball.project(made) if self.bounded else made


class ProsGan(Generative, name="pros-gan"):
    """A generator that is shown a query and the prototype of a target's labels.

    Wang, Zhang, Wu, Shen and Lu, "Prototype-supervised adversarial network for targeted attack of deep hashing",
    CVPR 2021. It has no radius unless `bounded`. The generator starts as the identity, its plain convolutions are
    all 3×3, and the target's planes are cropped to the image, so that any size will do.
    """


class TaDch(Generative, name="ta-dch"):
    """A generator that is shown a query and the fused prototype of a target's labels and text.

    Wang, Zhu, Zhang, Zhang and Han, "Targeted adversarial attack against deep cross-modal hashing retrieval", IEEE
    TCSVT 2023. It departs from its paper as `pros-gan` does. Its prototype network is smaller, and the target's
    plane grows by doublings, and is stacked on the image's instead of between them.
    """

    cross_modal = True
    steady = 1 / 3

    fidelity: Number = Field(150, ge=0)
    """The weight of the squared change, on images in [−1, 1]. The paper tunes it for each victim."""
    epochs: int = Field(150, ge=1)
    """The generator's passes over the training data."""
    prototype_updates: int = Field(4000, ge=1)
    """Batches of 64 that the prototype network learns from, rounded up to whole epochs."""


class _Generator(nn.Module):
    def __init__(self, attack: Generative) -> None:
        super().__init__()
        assert attack.semantics
        frame, planes = attack.semantics.split.frame, 1 if attack.cross_modal else 3
        self.planes = _from_maps(frame, planes) if attack.cross_modal else _from_vector(frame, planes)
        self.translate = Translator(frame, planes, attack.width, 2, attack.blocks, attack.cross_modal)

    def forward(self, x: Tensor, features: Tensor) -> Any:
        # At unit scale, since a prototype's features have whatever size its training left them.
        planes = functional.group_norm(self.planes(functional.layer_norm(features, features.shape[1:])), 1)
        return self.translate(x, planes[..., : x.shape[2], : x.shape[3]])


def _from_vector(frame: Frame, planes: int) -> nn.Module:
    """ProS-GAN's way from a target's features to planes that cover the image."""
    start = (128, -(-frame.height // 16), -(-frame.width // 16))
    return nn.Sequential(
        nn.Linear(512, math.prod(start)), nn.ReLU(), nn.Unflatten(1, start), _upsampling(128, 4, planes)
    )


def _from_maps(frame: Frame, planes: int) -> nn.Module:
    """TA-DCH's, from its prototype's maps."""
    return _upsampling(MAPS[0], ((max(frame.height, frame.width) - 1) // MAPS[1]).bit_length(), planes)


def _upsampling(channels: int, doublings: int, planes: int) -> nn.Module:
    widths = [max(8, channels >> level) for level in range(doublings + 1)]
    layers = itertools.starmap(doubling, itertools.pairwise(widths))
    return nn.Sequential(*layers, nn.Conv2d(widths[-1], planes, 3, padding=1))


class TrainPrototype(Step, name="retrieval.prototype"):
    semantics: TargetSemantics
    updates: int
    rate: float
    seed: int

    def run(self, context: Context) -> Output:
        with seeded(seeds.derive(self.seed, "prototype")):
            objective = _Prototyping(context, self.semantics)
        rows = len(objective.labels)
        optimiser = torch.optim.Adam(objective.parameters(), self.rate, betas=(0.5, 0.999), fused=True)
        epochs = -(-self.updates // batch_count(rows, 64))
        train_objective(
            context,
            objective,
            optimiser,
            None,
            inputs=lambda rows: objective.labels[to_device(rows, context.device)],
            rows=rows,
            epochs=epochs,
            batch=64,
            seed=self.seed,
        )
        return {"weights": saved_weights(objective.network)}


class _Prototyping(TrainingObjective):
    def __init__(self, context: Context, semantics: TargetSemantics) -> None:
        super().__init__()
        self.network, (self.labels, self.texts) = semantics.network(context), semantics.of(context, semantics.split)
        self.codes = 2 * torch.tensor(semantics.codes.read(context), device=context.device).float() - 1
        self.weights = (5, 1e-3) if semantics.words else (1, 1e-4)

    def losses(self, rows: Tensor, x: Tensor) -> Iterator[Tensor]:
        _, code, told = self.network(x, self.texts[rows])
        pairs = likelihood(code @ self.codes.T / 2, similar(x, self.labels)).mean()
        yield self.weights[0] * pairs + functional.mse_loss(told, x) + self.weights[1] * quantisation(code).mean()


class TrainGenerator(Step, name="retrieval.generator"):
    attack: Generative
    encoder: Encoder
    radius: tuple[float, str] | None
    seed: int

    def run(self, context: Context) -> Output:
        attack = self.attack
        with seeded(seeds.derive(self.seed, "generator")):
            objective = _Generation(context, self).to(context.device)
        assert attack.semantics
        pixels, rows = attack.semantics.split.decoded(context), len(objective.labels)
        updates = attack.epochs * batch_count(min(rows, attack.images or rows), attack.batch)
        optimiser = torch.optim.Adam(
            [*objective.generator.parameters(), *objective.critic.parameters()], attack.rate, (0.5, 0.999)
        )
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimiser, lambda done: min(1, (1 - done / updates) / (1 - attack.steady))
        )
        train_objective(
            context,
            objective,
            optimiser,
            schedule,
            inputs=lambda rows: images_of(pixels, rows, context.device),
            rows=rows,
            epochs=attack.epochs,
            batch=attack.batch,
            seed=self.seed,
            most=attack.images,
        )
        return {"weights": saved_weights(objective.generator)}


class _Generation(TrainingObjective):
    def __init__(self, context: Context, step: TrainGenerator) -> None:
        super().__init__()
        semantics = step.attack.semantics
        assert semantics
        self.step, self.turn = step, 0
        self.labels, self.texts = semantics.of(context, semantics.split)
        self.victim, self.prototype = context.load(step.encoder.network), semantics.network(context).forward
        self.generator = _Generator(step.attack)
        self.critic = discriminator(semantics.split.frame.channels, semantics.classes + 1, step.attack.width, 5)

    def begin(self, epoch: int) -> None:
        self.turn = 0

    def losses(self, rows: Tensor, x: Tensor) -> Iterator[Tensor]:
        attack, radius = self.step.attack, self.step.radius
        targets = to_device(torch.randint(len(self.labels), rows.shape), x.device)
        features, code, _ = self.prototype(self.labels[targets], self.texts[targets])
        made = self.generator(x, features)
        made = Ball(x, *radius).project(made) if radius else made
        if self.turn % 3 == 0:
            yield (
                self._critic_error(x, self.labels[rows], 0) + self._critic_error(made.detach(), self.labels[targets], 1)
            ) / 2
        self.turn += 1
        with frozen(self.critic):
            realism = self._critic_error(made, self.labels[targets], 0)
        aim = code if attack.cross_modal else sign(code)
        miss = 1 - (aim * self.victim.differentiable(made, "raw").float().tanh()).mean()
        yield attack.fidelity * 4 * functional.mse_loss(made, x) + 5 * miss + realism

    def _critic_error(self, x: Tensor, labels: Tensor, fake: int) -> Tensor:
        """The discriminator's squared error, were these its labels and its flag."""
        return functional.mse_loss(self.critic(2 * x - 1).mean((2, 3)), functional.pad(labels, (0, 1), value=fake))
