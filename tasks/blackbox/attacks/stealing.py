"""Training a copy of the victim from its answers, by Jacobian-based augmentation."""

import tempfile
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from quintain.core import seeds
from quintain.core.errors import QuintainError
from quintain.core.steps import Array, Context, Output, Ref, Step
from quintain.tasks.blackbox import probes
from quintain.tasks.blackbox.harness.meter import Meter
from quintain.tasks.blackbox.harness.system import Findings, System
from quintain.tasks.blackbox.sample import Sample
from quintain.tasks.blackbox.threat import Threat
from quintain.tasks.images.data.split import Frame, Split
from quintain.tasks.images.defense import Defense, calls_per_query
from quintain.tasks.images.victims.training import Trainable
from quintain.tasks.images.victims.victim import Network
from quintain.tasks.nn.devices import sized_by, to_device
from quintain.tasks.nn.fitting import descend, fit, images_of, load_weights, saved_weights, shuffled
from quintain.tasks.nn.seeding import seeded

_PERIOD = 3


class Copy(Network, name="blackbox.copy"):
    architecture: Trainable
    frame: Frame
    weights: Ref

    def build(self, context: Context) -> nn.Module:
        module = self.architecture.architecture(self.frame, int(context.data(self.weights, "classes")))
        load_weights(module, context, self.weights)
        return module.eval()


class Steal(Step, name="blackbox.steal"):
    """Papernot et al. (2017), algorithm 1, with the periodic step size of their §6. True labels are never read."""

    network: Network
    check: Ref
    defense: Defense
    architecture: Trainable
    split: Split
    answers: Literal["scores", "label"]
    images: int
    rounds: int
    stride: float
    seed: int

    @property
    def most_queries(self) -> int:
        return self.images * (1 << self.rounds) * calls_per_query(self.defense)

    def run(self, context: Context) -> Output:
        system = System(context, self.network, Findings.read(context, self.check), self.defense)
        frame, classes = self.split.frame, system.findings.classes
        rng = seeds.stream(self.seed, "substitute")
        rows = np.sort(rng.permutation(len(self.split.labels(context)))[: self.images])
        total, shape = len(rows) * 2**self.rounds, (frame.channels, frame.height, frame.width)
        # All the queries are charged to one blank sample, whose radius plays no part.
        blank = Sample(0, np.zeros(shape, np.float32), 0, None, Threat(eps=0.5, budget=total), rng)
        meter = Meter(system, [blank], blank.threat, self.answers, seeds.derive(self.seed, "substitute"))
        targets = np.empty((total, classes), np.float32)

        with tempfile.TemporaryFile() as file, seeded(seeds.derive(self.seed, "substitute", "training")):
            pixels = np.memmap(file, np.uint8, "w+", shape=(total, *shape))
            for row, image in enumerate(self.split.pixels(context, rows.tolist())):
                pixels[row] = image
            module = self.architecture.architecture(frame, classes)
            module.to(context.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
            asked, count = 0, len(rows)
            for turn in range(self.rounds + 1):
                for block in probes.blocks(count - asked, blank.image):
                    targets[asked:][block] = _answers(meter, pixels[asked:][block] / np.float32(255))
                self._fit(module, pixels[:count], targets, context)
                if turn < self.rounds:
                    stride = self.stride * (-1) ** (turn // _PERIOD)
                    for batch in torch.arange(count).split(self.architecture.batch):
                        context.progress(0)
                        x, y = _batch(batch, pixels, targets, context.device)
                        moved = augment(module, x, y.argmax(1), stride)
                        pixels[count + batch.numpy()] = (moved * 255).round().byte().cpu()
                    asked, count = count, 2 * count
        counts = {"classes": classes, "queries": int(meter.queries[0])}
        return {"weights": saved_weights(module), **{name: b"%d" % n for name, n in counts.items()}}

    def _fit(self, module: nn.Module, pixels: Array, targets: Array, context: Context) -> None:
        recipe, count = self.architecture, len(pixels)
        optimiser, schedule = recipe.optimiser(module.train(), count)

        @sized_by("architecture.batch")
        def update(rows: Tensor) -> Tensor:
            x, y = _batch(rows, pixels, targets, context.device)
            return descend(functional.cross_entropy(module(x), y), optimiser, schedule)

        seed = seeds.derive(self.seed, "substitute", count)
        fit(context, {}, recipe.epochs, seed, lambda _: shuffled(count, recipe.batch), update, resumable=False)
        module.eval()


def _batch(rows: Tensor, pixels: Array, targets: Array, device: str) -> tuple[Tensor, Tensor]:
    return images_of(pixels, rows, device), to_device(targets[rows.numpy()], device)


def _answers(meter: Meter, x: Array) -> Array:
    """The victim's probabilities, or its labels one-hot."""
    reply = meter.ask(np.zeros(len(x), int), x)
    if meter.errors:
        raise QuintainError(f"The substitute cannot be trained, because {meter.errors[0]}.")
    one_hot = np.arange(meter.classes) == reply.labels[:, None]
    return np.asarray(one_hot if reply.scores is None else np.exp(reply.scores))


def augment(module: nn.Module, x: Tensor, labels: Tensor, stride: float) -> Tensor:
    """x + λ·sign(J[label]), where J is the Jacobian of the copy's probabilities."""
    x = x.detach().requires_grad_()
    # The logarithm keeps the sign, and does not underflow where the copy is sure.
    (slope,) = torch.autograd.grad(-functional.cross_entropy(module(x).double(), labels, reduction="sum"), x)
    return (x.detach() + stride * slope.sign()).clamp(0, 1)
