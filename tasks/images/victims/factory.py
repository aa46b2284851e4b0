"""A user's own model, built by a function in their own file."""

import hashlib
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import nn

from quintain.core.campaign import Planner
from quintain.core.errors import QuintainError, suggest
from quintain.core.files import Code, Fetcher, Files, import_code
from quintain.core.spec import Spec
from quintain.core.steps import Array, Context
from quintain.tasks.images.data.section import ImageData
from quintain.tasks.images.data.split import Frame
from quintain.tasks.images.victims.checkpoints import load_state
from quintain.tasks.images.victims.layers import normalised
from quintain.tasks.images.victims.outputs import Path
from quintain.tasks.images.victims.saved_tensors import read_state
from quintain.tasks.images.victims.selection import OutputKey, Selected, choose_output, outputs_of
from quintain.tasks.images.victims.victim import Deployed, Loadable, Network, count_weights
from quintain.tasks.nn.seeding import seeded


class Call(Spec):
    """A function in a Python file, written `model.py:build`."""

    file: Code
    function: str

    @model_validator(mode="before")
    @classmethod
    def _split(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        file, _, function = value.rpartition(":")
        if not file or not function.isidentifier():
            raise ValueError("should name a file and a function in it, such as model.py:build")
        return {"file": file, "function": function}

    def load(self, fetcher: Fetcher) -> Any:
        code = import_code(self.file, fetcher)
        if not hasattr(code, self.function):
            names = (name for name, value in vars(code).items() if callable(value))
            raise QuintainError(f"The file has no '{self.function}'. {suggest(self.function, names)}")
        return getattr(code, self.function)


class Factory(Loadable, name="factory"):
    """Your own model: a function that returns an `nn.Module` taking NCHW floats in [0, 1]."""

    call: Call
    """The function, as `model.py:build`."""
    arguments: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the function."""
    files: dict[str, Files] = Field(default_factory=dict)
    """Keyword arguments that are paths. The files travel to the workers, and the function gets a `Path`."""
    output: Literal["auto", "logits", "probabilities"] = "auto"
    """What the model returns."""
    output_key: OutputKey = None
    """Where the scores are if it returns several tensors: a place in a tuple, a key or an attribute."""

    def make(self, fetcher: Fetcher, note: Callable[[str], None] | None = None) -> nn.Module:
        try:
            with seeded(0):
                paths = {name: fetcher.fetch(files) for name, files in self.files.items()}
                module = self.call.load(fetcher)(**self.arguments, **paths)
        except (QuintainError, MemoryError):
            raise
        except Exception as error:
            raise QuintainError(f"Building the model raised {type(error).__name__}: {error}") from error
        if not isinstance(module, nn.Module):
            raise QuintainError(f"{self.call.function}() returned {type(module).__name__}, not an nn.Module.")
        if self.checkpoint:
            load_state(module, read_state(fetcher.fetch(self.checkpoint), self.checkpoint_key), note)
        return normalised(module, self.mean, self.std)

    def network(self, module: nn.Module) -> Network:
        """How hosts come by the module that `make` built."""
        return Built(factory=self, fingerprint=_fingerprint(module), optimize=self.optimize)

    def deploy(self, planner: Planner, data: ImageData, seed: int) -> Deployed:
        module = self.make(planner, planner.note)
        network = self.network(module)
        frame, outputs, failure = self._try(module, planner, data)
        path = choose_output(module, outputs, self.output_key, planner, data, frame) if outputs else ()

        def count_outputs() -> int:
            if not outputs:
                raise QuintainError(failure)
            return max(2, int(outputs[path].shape[1]))

        if self.output_key:
            count_outputs()
        return Deployed(
            network=Selected(network=network, path=path, optimize=self.optimize) if path else network,
            frame=frame,
            classes=data.classes_of(planner, None, count_outputs),
            outputs=count_outputs() if outputs else None,
            weights=count_weights(module),
            output=self.output,
            own_scaling=True,
        )

    def _try(self, module: nn.Module, planner: Planner, data: ImageData) -> tuple[Frame, dict[Path, Array], str]:
        """The shape that the model takes, and its outputs. If it fails, why: it may need a GPU, which a host has."""
        own = data.frame(planner, "test")
        failures = []
        for frame in (own, own.replace(channels=data.channels or 4 - own.channels)):
            try:
                outputs = outputs_of(module, np.full((2, *frame.shape), 0.5, np.float32))
            except (QuintainError, MemoryError):
                raise
            except Exception as error:
                failures.append(f"On images of shape {frame.shape} the model raised {error!r}. See `data.size`.")
                continue
            if frame != own:
                kind = "grey" if frame.channels == 1 else "colour"
                planner.note(f"{self.title} takes {kind} images, so the data is converted.")
            return frame, outputs, ""
        return own, {}, failures[0]


class Built(Network, name="factory"):
    factory: Factory
    fingerprint: str
    """A digest of the weights. The function may read them from anywhere, so its source is not enough."""

    def build(self, context: Context) -> nn.Module:
        module = self.factory.make(context)
        if _fingerprint(module) != self.fingerprint:
            raise QuintainError(
                "The factory built other weights than when the campaign was submitted. "
                "If it reads a file, pass that file through `files`, and submit again."
            )
        return module


def _fingerprint(module: nn.Module) -> str:
    digest = hashlib.sha256(repr([type(part).__name__ for part in module.modules()]).encode())
    loose = [value for part in module.modules() for value in vars(part).values() if torch.is_tensor(value)]
    for tensor in [*module.parameters(), *module.buffers(), *loose]:
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
