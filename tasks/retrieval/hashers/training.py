"""Hash models that are trained on the campaign's data, as a cached step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.optim import lr_scheduler

from quintain.core import seeds
from quintain.core.campaign import Planner
from quintain.core.errors import QuintainError
from quintain.core.spec import Number
from quintain.core.steps import Context, Needs, Output, Ref, Step
from quintain.tasks.images.data.split import Frame, Split
from quintain.tasks.images.victims.training import Trainable, augmented
from quintain.tasks.images.victims.victim import Network, Victim
from quintain.tasks.nn.devices import to_device
from quintain.tasks.nn.fitting import batch_count, images_of, load_weights, saved_weights
from quintain.tasks.nn.objectives import TrainingObjective, train_objective
from quintain.tasks.nn.seeding import seeded
from quintain.tasks.retrieval.data import RetrievalData
from quintain.tasks.retrieval.hasher import Encoder, Hasher, TextSide
from quintain.tasks.retrieval.words import TfIdf, vectors

Optimiser = Literal["adamw", "adam", "sgd"]


@dataclass
class TrainingData:
    """What a hash model learns from, and its layers that learn."""

    image: nn.Sequential
    """The backbone, or nothing where that is frozen, and then the head."""
    images: Callable[[Tensor], Tensor]
    """From row numbers on the CPU to what `image` takes."""
    labels: Tensor
    """(rows, classes) of 0 and 1."""
    features: Tensor
    """What the backbone made of each image before training."""
    outputs: Tensor
    """What the head made of those."""
    text: nn.Module
    texts: Tensor
    """What `text` takes, for each row."""
    context: Context
    """For whatever else a recipe has scheduled."""


class Recipe(Hasher):
    """How a hash model is trained."""

    momentum: ClassVar[float] = 0.9
    stepped: ClassVar[bool] = False
    """Whether SGD's rate falls tenfold after each third."""

    epochs: int = Field(5, ge=1)
    """Passes over the training data."""
    batch: int = Field(64, ge=2)
    """Items per update."""
    optimiser: Optimiser = "adamw"
    """`adamw` runs under a one-cycle schedule."""
    rate: Number = Field(0.003, gt=0)
    """The learning rate of the layers after the backbone."""
    backbone_rate: Number | None = Field(None, ge=0)
    """The backbone's rate as a share of `rate`: by default 1, or 0.1 if it came with weights. 0 freezes it."""
    decay: Number = Field(1e-5, ge=0)
    """Weight decay."""
    augment: bool = False
    """Shift and mirror the images, unless the backbone is frozen. The papers do not."""
    threads: int = Field(2, ge=1)
    """CPU threads for training. The weights' last bits depend on it."""

    @property
    def backbone_share(self) -> float:
        """`backbone_rate`, or its default."""
        return 1 if self.backbone_rate is None else self.backbone_rate

    def objective(self, data: TrainingData) -> TrainingObjective:
        raise NotImplementedError

    def train(self, planner: Planner, data: RetrievalData, start: Encoder, seed: int, cost: float = 1) -> Encoder:
        """Schedule this training of a model."""
        assert isinstance(start.network, Hashing)
        split = data.part_for(planner, "train", start.frame)
        rows = len(split.labels(planner))
        if rows < 2:
            raise QuintainError("Training needs at least two images.")
        step = TrainHasher(recipe=self, start=start.network, split=split, seed=seed)
        seconds = rows * start.seconds * (1 + 5 * self.epochs * cost * bool(self.backbone_share))
        ref = planner.add(step, f"train {self.title}", Needs(seconds=seconds, resident=True, threads=self.threads))
        network = start.network.replace(weights=ref)
        text = (
            TextSide(network=network.replace(side="text", optimize=False), size=network.words)
            if network.words
            else None
        )
        return start.replace(network=network, text=text)

    def optimiser_for(
        self, objective: TrainingObjective, backbone: nn.Module, updates: int
    ) -> tuple[torch.optim.Optimizer, Any]:
        """The optimiser, and its schedule if it has one."""
        slow = set(backbone.parameters())
        groups: list[dict[str, Any]] = [
            {"params": [weight for weight in objective.parameters() if weight not in slow], "lr": self.rate},
            {
                "params": [weight for weight in objective.parameters() if weight in slow],
                "lr": self.rate * self.backbone_share,
            },
        ]
        if self.optimiser == "adam":
            return torch.optim.Adam(groups, weight_decay=self.decay, fused=True), None
        if self.optimiser == "sgd":
            plain = torch.optim.SGD(groups, momentum=self.momentum, weight_decay=self.decay, fused=True)
            return plain, lr_scheduler.StepLR(plain, -(-updates // 3)) if self.stepped else None
        adamw = torch.optim.AdamW(groups, weight_decay=self.decay, fused=True)
        return adamw, lr_scheduler.OneCycleLR(adamw, [group["lr"] for group in groups], max(10, updates))


class Learned(Recipe):
    """A backbone without its classifier, and a head that gives the code."""

    bits: int = Field(32, ge=2, le=1024)
    """The length of a code."""
    backbone: Victim = Field("small-cnn")  # type: ignore[assignment]
    """Any victim of the black-box family, such as `timm/resnet18.a1_in1k`. A new one first learns to classify."""

    @property
    def backbone_share(self) -> float:
        new = isinstance(self.backbone, Trainable) and not self.backbone.checkpoint
        return super().backbone_share if new or self.backbone_rate is not None else 0.1

    def head(self, features: int) -> nn.Module:
        """From an image's features, or a text's vector, to the numbers whose signs are the code."""
        raise NotImplementedError

    def text_size(self, planner: Planner, data: RetrievalData) -> int:
        """The length of a text's vector, or 0 for a model of images alone."""
        return 0

    def deploy(self, planner: Planner, data: RetrievalData, seed: int) -> Encoder:
        words = self.text_size(planner, data)
        backbone = self.backbone.deploy(planner, data, seed)
        network = Hashing(design=self, backbone=backbone.network, frame=backbone.frame, words=words)
        start = Encoder(network=network, frame=backbone.frame, classes=None, weights=backbone.weights)
        return self.train(planner, data, start, seed)


class Hashing(Network, name="hashing"):
    design: Learned
    backbone: Network
    frame: Frame
    words: int
    weights: Ref | None = None
    side: Literal["image", "text"] = "image"

    def build(self, context: Context) -> nn.Sequential:
        if self.side == "text":
            module = nn.Sequential(TfIdf(self.words), self.design.head(self.words))
        else:
            trunk, features = without_head(self.backbone.build(context), self.frame, context.device)
            module = nn.Sequential(trunk, self.design.head(features))
        if self.weights:
            load_weights(module, context, self.weights, self.side)
        return module.eval()


def without_head(classifier: nn.Module, frame: Frame, device: str) -> tuple[nn.Module, int]:
    """The classifier without the linear layer that gives its answer, if one does; and how many features are left."""
    probe = torch.full((2, *frame.shape), 0.5, device=device)  # An exported backbone runs nowhere else.
    ran: list[tuple[str, Tensor]] = []
    hooks = [
        part.register_forward_hook(lambda _, __, answer, name=name: ran.append((name, answer)))
        for name, part in classifier.named_modules()
        if name and isinstance(part, nn.Linear)
    ]
    for part in classifier.modules():
        if hasattr(part, "aux_logits"):  # Inception would answer twice in training.
            part.aux_logits = False  # type: ignore[assignment]
    with torch.no_grad():
        answer = classifier.to(device).eval()(probe)
        if not isinstance(answer, Tensor):
            raise QuintainError(f"A `backbone` must return a tensor, not {type(answer).__name__}.")
        for hook in hooks:
            hook.remove()
        if ran and torch.equal(ran[-1][1], answer):
            classifier.set_submodule(ran[-1][0], nn.Identity())
        return nn.Sequential(classifier, nn.Flatten()), classifier(probe)[0].numel()


class TrainHasher(Step, name="retrieval.train"):
    recipe: Recipe
    start: Hashing
    split: Split
    seed: int

    @property
    def runs_models(self) -> bool:
        return False  # It builds `start` as a plain module.

    def run(self, context: Context) -> Output:
        recipe, sides = self.recipe, ("image", "text") if self.start.words else ("image",)
        with seeded(seeds.derive(self.seed, "hasher")):
            modules = {side: self.start.replace(side=side).build(context).to(context.device) for side in sides}
            data = self._data(context, modules)
            objective = recipe.objective(data).to(context.device)
        rows = len(data.labels)
        updates = recipe.epochs * batch_count(rows, recipe.batch)
        optimiser, schedule = recipe.optimiser_for(objective, data.image[0], updates)
        train_objective(
            context,
            objective,
            optimiser,
            schedule,
            inputs=data.images,
            rows=rows,
            epochs=recipe.epochs,
            batch=recipe.batch,
            seed=self.seed,
        )
        return {side: saved_weights(module) for side, module in modules.items()}

    def _data(self, context: Context, modules: dict[str, nn.Sequential]) -> TrainingData:
        device, (trunk, head) = context.device, modules["image"]
        pixels = self.split.decoded(context)
        labels = torch.tensor(self.split.label_sets(context, self.split.class_count(context)), device=device).float()
        features, outputs = [], []
        trunk.to(memory_format=torch.channels_last)
        with torch.no_grad():
            for rows in torch.arange(len(pixels)).split(32):
                context.progress(0)
                features.append(trunk(images_of(pixels, rows, device)))
                outputs.append(head(features[-1]))
        known = torch.cat(features)

        def images(rows: Tensor) -> Tensor:
            if not self.recipe.backbone_share:
                return known[to_device(rows, device)]
            x = images_of(pixels, rows, device)
            return augmented(x) if self.recipe.augment else x

        text: Any = modules.get("text") or nn.Sequential(nn.Identity(), nn.Identity())
        texts = torch.empty(len(pixels), 0, device=device)
        if self.start.words:
            texts = torch.tensor(vectors(self.split.source.open(context).texts(), self.start.words), device=device)
            text[0].fit(texts)
        image = nn.Sequential(trunk if self.recipe.backbone_share else nn.Identity(), head).requires_grad_()
        return TrainingData(image, images, labels, known, torch.cat(outputs), text[1], text[0](texts), context)
