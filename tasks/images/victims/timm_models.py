"""Classifiers from timm."""

import functools
from typing import Any

import torch
from PIL import Image
from torch import nn

from quintain.core import session
from quintain.core.campaign import Planner
from quintain.core.errors import QuintainError, suggest
from quintain.core.files import Fetcher, Files
from quintain.core.steps import Context
from quintain.tasks.images.data.decoding import Picture, to_image
from quintain.tasks.images.data.section import ImageData
from quintain.tasks.images.data.split import Preprocessing
from quintain.tasks.images.victims.checkpoints import fitted, load_state
from quintain.tasks.images.victims.imagenet import imagenet_classes
from quintain.tasks.images.victims.layers import normalised
from quintain.tasks.images.victims.saved_tensors import read_state
from quintain.tasks.images.victims.victim import Deployed, Loadable, Network, count_weights
from quintain.tasks.nn.identity import tensors_digest


class Timm(Loadable, name="timm"):
    """A timm classifier, with its normalisation inside. `timm/resnet18.a1_in1k` is short for it."""

    model: str
    """Its name in timm, such as `resnet18.a1_in1k`."""

    @classmethod
    def warm(cls) -> None:
        import timm  # noqa: F401

    @property
    def title(self) -> str:
        return self.label or f"timm/{self.model}"

    def deploy(self, planner: Planner, data: ImageData, seed: int) -> Deployed:
        import timm

        known = timm.list_pretrained() + timm.list_models(pretrained=False)
        if self.model not in known or not (self.checkpoint or timm.is_model_pretrained(self.model.partition(".")[0])):
            raise QuintainError(f"timm has no pretrained model '{self.model}'. {suggest(self.model, known)}")
        with torch.device("meta"):
            module: Any = timm.create_model(self.model)
        config, outputs = module.pretrained_cfg, module.num_classes
        channels, height, width = config["input_size"]
        arguments = {"img_size": data.size} if data.size and config.get("fixed_input_size") else {}
        if self.checkpoint:
            arguments["in_chans"] = channels = data.channels or channels
            state = read_state(planner.fetch(self.checkpoint), self.checkpoint_key)
            build = functools.partial(timm.create_model, self.model, **arguments)
            module, outputs = fitted(lambda classes: build(num_classes=classes), state, planner.note)
            arguments["num_classes"] = outputs
        if not outputs and not data.multi_label:  # Retrieval takes a backbone without its head.
            raise QuintainError(f"{self.model} has no classification head. Choose a fine-tuned model.")
        subset = timm.data.infer_imagenet_subset(config) if outputs == config["num_classes"] else None
        network = TimmNetwork(
            model=".".join(filter(None, (config["architecture"], config.get("tag")))),
            arguments=arguments,
            checkpoint=self.checkpoint,
            checkpoint_key=self.checkpoint_key,
            mean=(self.mean or config["mean"])[:channels],
            std=(self.std or config["std"])[:channels],
            optimize=self.optimize,
            published=None if self.checkpoint else session.current().once(self.model, lambda: _published(module)),
        )
        shape = (channels, data.size or height, data.size or width)
        settings = timm.data.resolve_data_config({"input_size": shape}, config)
        frame = data.frame_for(planner, shape, TimmPreprocessing(**settings))
        return Deployed(
            network=network,
            frame=frame,
            classes=data.classes_of(planner, imagenet_classes(subset) if subset else None, lambda: outputs),
            weights=count_weights(module),
            own_scaling=bool(self.checkpoint or self.mean or self.std),
        )


class TimmPreprocessing(Preprocessing, name="timm"):
    """The arguments of timm's `create_transform`."""

    input_size: tuple[int, int, int]
    interpolation: str
    crop_pct: float
    crop_mode: str
    mean: tuple[float, ...]
    """The colour of any border."""
    std: tuple[float, ...]

    def apply(self, image: Image.Image, fetcher: Fetcher) -> Picture:
        from timm.data import create_transform

        return to_image(create_transform(**vars(self), normalize=False)(image).numpy() / 255)


class TimmNetwork(Network, name="timm"):
    model: str
    arguments: dict[str, int]
    checkpoint: Files | None
    checkpoint_key: str | None
    mean: tuple[float, ...]
    std: tuple[float, ...]
    published: str | None = None
    """A digest of the weights that its name stood for at planning."""

    def build(self, context: Context) -> nn.Module:
        import timm

        try:
            module = timm.create_model(self.model, pretrained=not self.checkpoint, **self.arguments)
        except OSError as error:
            raise QuintainError(f"Cannot download the weights of {self.model}. Give them as `checkpoint`.") from error
        if self.checkpoint:
            load_state(module, read_state(context.fetch(self.checkpoint), self.checkpoint_key))
        elif self.published != _published(module):
            session.current().usage.warnings.append(
                f"The weights of {self.model} are not those that it was planned with."
            )
        return normalised(module, self.mean, self.std).eval()


class _Read(Exception):
    """Carries a digest out of timm's loader, before that fills a model."""


def _published(module: nn.Module) -> str | None:
    """A digest of the weights that timm would load now, or None if they cannot be had. It builds no model."""
    import timm

    def digest(state: dict[str, torch.Tensor], *_: object) -> None:
        raise _Read(tensors_digest(state[name] for name in sorted(state)))

    try:
        timm.models.load_pretrained(module, filter_fn=digest)
    except _Read as read:
        return str(read)
    except (OSError, RuntimeError):  # A host may reach what the planner does not, or will say what is wrong.
        pass
    return None
