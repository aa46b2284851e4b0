"""Victims that are trained on the campaign's data, as a cached step."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.lr_scheduler import OneCycleLR

from quintain.core import seeds
from quintain.core.campaign import Planner
from quintain.core.errors import QuintainError, SettingError
from quintain.core.files import Files
from quintain.core.spec import Number
from quintain.core.steps import Context, Needs, Output, Ref, Step
from quintain.tasks.images.data.section import ImageData
from quintain.tasks.images.data.split import Frame, Split
from quintain.tasks.images.victims.checkpoints import fitted, load_state
from quintain.tasks.images.victims.hardening import Hardening
from quintain.tasks.images.victims.layers import normalised
from quintain.tasks.images.victims.saved_tensors import read_state
from quintain.tasks.images.victims.victim import Deployed, Loadable, Network, count_weights, row_seconds
from quintain.tasks.nn.devices import sized_by, to_device
from quintain.tasks.nn.fitting import (
    Stateful,
    batch_count,
    descend,
    fit,
    images_of,
    load_weights,
    saved_weights,
    shuffled,
)
from quintain.tasks.nn.seeding import seeded

_MAX_CLASSES = 100_000


class Trainable(Loadable):
    """An architecture, trained on `data.train` with AdamW under a one-cycle schedule unless it has a `checkpoint`."""

    epochs: int = Field(10, ge=1)
    """Passes over the training data."""
    batch: int = Field(64, ge=2)
    """Images per update."""
    rate: Number = Field(0.004, gt=0)
    """The peak learning rate."""
    augment: bool | None = None
    """Shift images by up to 1/16 of their size and mirror them. By default colour images only."""
    threads: int = Field(2, ge=1)
    """CPU threads for training. The weights' last bits depend on it."""

    def architecture(self, frame: Frame, classes: int) -> nn.Module:
        raise NotImplementedError

    def optimiser(self, module: nn.Module, images: int) -> tuple[torch.optim.AdamW, OneCycleLR]:
        optimiser = torch.optim.AdamW(module.parameters(), self.rate, weight_decay=0.05, fused=True)
        return optimiser, OneCycleLR(optimiser, self.rate, max(10, self.epochs * batch_count(images, self.batch)))

    def deploy(self, planner: Planner, data: ImageData, seed: int, hardening: tuple[Hardening, ...] = ()) -> Deployed:
        if self.checkpoint:
            return self._restore(planner, data, self.checkpoint)
        if self.mean or self.std:
            raise QuintainError(
                "`mean` and `std` go with a `checkpoint`. A victim trained here takes pixels in [0, 1]."
            )
        names = data.classes_to_learn(planner)
        split = data.split(planner, "train", data.frame(planner, "train"), names)
        labels = split.labels(planner)
        if len(labels) < 2:
            raise QuintainError("Training needs at least two images.")
        classes = max(len(names or ()), split.class_count(planner), 2)
        if classes > (len(names) if names else _MAX_CLASSES):
            known = f"there are {len(names)} classes" if names else "labels count classes from 0"
            raise SettingError("data.train", f"has labels up to {classes - 1}, but {known}; at least two are needed.")
        recipe = self.replace(optimize=True)
        with torch.device("meta"):
            weights = count_weights(self.architecture(split.frame, classes))
        train = Train(victim=recipe, hardening=hardening, split=split, classes=classes, seed=seed)
        seconds = 5 * self.epochs * len(labels) * row_seconds(weights, split.frame)
        seconds *= 1 + sum(part.cost for part in hardening)
        title = " with ".join([f"train {self.title}", *(part.name for part in hardening)])
        ref = planner.add(train, title, Needs(seconds=seconds, resident=True, threads=self.threads))
        network = Trained(
            victim=recipe, hardening=hardening, frame=split.frame, classes=classes, weights=ref, optimize=self.optimize
        )
        return Deployed(network=network, frame=split.frame, classes=names, weights=weights)

    def _restore(self, planner: Planner, data: ImageData, checkpoint: Files) -> Deployed:
        frame = data.frame(planner, "train" if data.train else "test")
        state = read_state(planner.fetch(checkpoint), self.checkpoint_key)
        module, classes = fitted(lambda n: self.architecture(frame, n), state, planner.note)
        return Deployed(
            network=Restored(victim=self, frame=frame, classes=classes, optimize=self.optimize),
            frame=frame,
            classes=data.classes_of(planner, None, lambda: max(2, classes)),
            weights=count_weights(module),
            own_scaling=True,
        )


class Restored(Network, name="restored"):
    victim: Trainable
    frame: Frame
    classes: int

    def build(self, context: Context) -> nn.Module:
        assert self.victim.checkpoint
        module = self.victim.architecture(self.frame, self.classes)
        load_state(module, read_state(context.fetch(self.victim.checkpoint), self.victim.checkpoint_key))
        return normalised(module, self.victim.mean, self.victim.std).eval()


class Trained(Network, name="trained"):
    victim: Trainable
    hardening: tuple[Hardening, ...] = ()
    frame: Frame
    classes: int
    weights: Ref

    def build(self, context: Context) -> nn.Module:
        module = self.victim.architecture(self.frame, self.classes)
        load_weights(module, context, self.weights)
        for part in self.hardening:
            part.modify(module)
        return module.to(memory_format=torch.channels_last).eval()


class Train(Step, name="train"):
    victim: Trainable
    hardening: tuple[Hardening, ...] = ()
    split: Split
    classes: int
    seed: int

    def run(self, context: Context) -> Output:
        recipe = self.victim
        labels = torch.tensor(self.split.labels(context))
        if not self.split.source.open(context).single:  # An image's labels share its probability.
            labels = functional.normalize(torch.tensor(self.split.label_sets(context, self.classes)).float(), p=1)
        pixels = self.split.decoded(context)
        with seeded(seeds.derive(self.seed, "weights")):
            module = recipe.architecture(self.split.frame, self.classes)
        for change in self.hardening:
            change.modify(module)
        module.to(context.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        optimiser, schedule = recipe.optimiser(module, len(labels))
        augment = self.split.frame.channels == 3 if recipe.augment is None else recipe.augment

        @sized_by("batch")
        def update(rows: Tensor) -> Tensor:
            x, y = images_of(pixels, rows, context.device), to_device(labels[rows], context.device)
            x = augmented(x) if augment else x
            for change in self.hardening:
                x = change.batch(module, x, y).contiguous(memory_format=torch.channels_last)
            return descend(functional.cross_entropy(module(x), y), optimiser, schedule)

        parts: dict[str, Stateful] = {"module": module, "optimiser": optimiser, "schedule": schedule}
        seconds = fit(context, parts, recipe.epochs, self.seed, lambda _: shuffled(len(labels), recipe.batch), update)
        return {"weights": saved_weights(module), "seconds": repr(seconds).encode()}


def augmented(x: Tensor) -> Tensor:
    """Each image shifted by up to 1/16 of its size, and half of them mirrored."""
    height, width = x.shape[2:]
    pad = min(height, width) // 16
    padded = functional.pad(x, (pad,) * 4, mode="reflect")
    top, left = to_device(torch.randint(2 * pad + 1, (len(x), 2)), x.device).T
    shifted = padded.unfold(2, height, 1).unfold(3, width, 1)[torch.arange(len(x), device=x.device), :, top, left]
    mirrored = to_device(torch.rand(len(x), 1, 1, 1) < 0.5, x.device)
    return torch.where(mirrored, shifted.flip(3), shifted).contiguous(memory_format=torch.channels_last)
