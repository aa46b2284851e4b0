"""The contract of a victim."""

from typing import Any, Literal

from torch import nn

from quintain.core.campaign import Planner
from quintain.core.files import Files
from quintain.core.spec import Entry, Spec
from quintain.core.steps import Context, Model
from quintain.tasks.images.data.section import ImageData
from quintain.tasks.images.data.split import Frame, Mean, Std
from quintain.tasks.images.victims.classifier import Classifier, Optimize


class Network(Model):
    """A torch classifier of NCHW floats in [0, 1], as hosts load it."""

    optimize: Optimize = True

    @property
    def random(self) -> bool | None:
        """Whether one image can get different answers, if that is known before the model is checked."""
        return None

    def build(self, context: Context) -> nn.Module:
        raise NotImplementedError

    def load(self, context: Context) -> Classifier:
        return Classifier(self.build(context), context.device, self.optimize)


class Deployed(Spec):
    """A victim once the planner has scheduled whatever it takes to make it."""

    network: Network
    frame: Frame
    classes: tuple[str, ...] | None
    """The name of each output, if known."""
    outputs: int | None = None
    """How many classes it has, if that was measured."""
    weights: int
    """The number of parameters, for estimates."""
    output: Literal["auto", "logits", "probabilities"] = "logits"
    threads: int = 1
    """The CPU threads of an attack on it, if it is large. A cluster runs several steps at once instead."""
    own_scaling: bool = False
    """Whether the user, and not the model's source, answers for the range of its input."""
    reject: int | None = None
    """The output that stands for rejection, which `classes` leaves out."""
    access: Literal["label", "top-k", "scores", "gradients"] = "gradients"
    """The most that it can show an attacker."""
    top_k: int | None = None
    """How many classes it shows, if not all."""
    levels: int | None = None
    """The values that a pixel can have on its way to the model, if not any."""

    @property
    def seconds(self) -> float:
        return row_seconds(self.weights, self.frame)


class Victim(Entry):
    kind = "victim"

    optimize: Optimize = True
    """Use a fused copy of the model where it agrees with the original. `bf16`, `cuda-graphs` or both go further."""
    reject: int | None = None
    """The output that stands for a rejected input, such as -1 for the last. The others are the classes, in order."""

    @classmethod
    def parse(cls, value: Any, context: Any = None) -> Any:
        """Also reads `hub/model` as `{name: hub, model: model}`."""
        entry = {"name": value} if isinstance(value, str) else value
        if isinstance(entry, dict) and "/" in str(entry.get("name")):
            hub, _, model = entry["name"].partition("/")
            entry = {**entry, "name": hub, "model": model}
        return super().parse(entry, context)

    def deploy(self, planner: Planner, data: ImageData, seed: int) -> Deployed:
        raise NotImplementedError


class Loadable(Victim):
    """A victim whose weights may come from a file."""

    checkpoint: Files | None = None
    """Your weights for it: safetensors, or a file from `torch.save`."""
    checkpoint_key: str | None = None
    """Which weights to take where the checkpoint holds several sets, such as `state_dict_ema`."""
    mean: Mean = None
    """What the model expects to have been subtracted from pixels in [0, 1], if not what its source says."""
    std: Std = None
    """What it expects them to have been divided by after that; 1/255 for a model that takes 0..255."""


def count_weights(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def row_seconds(weights: int, frame: Frame) -> float:
    """A rough time per row on one CPU core, fitted to small CNNs and ResNets."""
    pixels = frame.height * frame.width
    return 5e-5 + weights * max(2e-9 * min(1, pixels / 1024), 7e-14 * pixels)
