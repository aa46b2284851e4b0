"""A user's own model, built by a function in their own file."""

from collections.abc import Callable
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator
from torch import nn

from quintain.core import answers, session
from quintain.core.campaign import Planner
from quintain.core.errors import QuintainError, suggest
from quintain.core.files import Code, Fetcher, Files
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
from quintain.tasks.nn.identity import fixed_inputs, weights_digest
from quintain.tasks.nn.seeding import seeded

_PROBES, _SERVED_PROBES = 2, 16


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

    def load(self) -> Callable[..., Any]:
        """Run the file, and return the function."""
        names = vars(session.import_code(self.file))
        if not callable(function := names.get(self.function)):
            known = (name for name, value in names.items() if callable(value))
            raise QuintainError(f"The file has no '{self.function}'. {suggest(self.function, known)}")
        return function  # type: ignore[no-any-return]

    def sealed(self) -> Self:
        """At planning, once the function and what it returned have been used: with all that they depend on."""
        return self.replace(file=session.current().seal(self.file))

    def is_served(self, model: object) -> bool:
        """Whether what the function returned has no weights, and has asked another process for its answers."""
        weighted = isinstance(model, nn.Module) and count_weights(model)
        return not weighted and session.current().latest(self.file).connected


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
                module = self.call.load()(**self.arguments, **paths)
        except (QuintainError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            raise QuintainError(f"Building the model raised {type(error).__name__}: {error}") from error
        if not isinstance(module, nn.Module):
            raise QuintainError(f"{self.call.function}() returned {type(module).__name__}, not an nn.Module.")
        if self.checkpoint:
            load_state(module, read_state(fetcher.fetch(self.checkpoint), self.checkpoint_key), note)
        return normalised(module, self.mean, self.std)

    def network(self, module: nn.Module, weights: str, shape: tuple[int, ...]) -> Network:
        """How hosts come by the module that `make` built, whose `weights_digest` was taken before it first ran."""
        _answers(module, _PROBES, shape)  # What it reads as it answers is watched too.
        served = self.call.is_served(module)
        built = Built(factory=self.replace(call=self.call.sealed()), fingerprint=weights, optimize=self.optimize)
        count = _SERVED_PROBES if served else _PROBES
        identity = answers.identify(built, lambda: _answers(module, count, shape), sole=served)
        return built.replace(answers=identity, served_shape=shape if served else None)

    def deploy(self, planner: Planner, data: ImageData, seed: int) -> Deployed:
        module = self.make(planner, planner.note)
        weights = weights_digest(module)
        frame, outputs, failure = self._try(module, planner, data)
        path = choose_output(module, outputs, self.output_key, planner, data, frame) if outputs else ()
        network = self.network(module, weights, frame.shape)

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
    answers: str = ""
    """The name of its answers to fixed inputs, which tell what neither its files nor its weights do."""
    served_shape: tuple[int, ...] | None = None
    """The shape of those inputs, if another process answers for it, which may change before a step asks."""

    def build(self, context: Context) -> nn.Module:
        module = self.factory.make(context)
        if weights_digest(module) != self.fingerprint:
            raise QuintainError(
                "The factory built other weights than when the campaign was submitted. "
                "If it reads a file, pass that file through `files`, and submit again."
            )
        if shape := self.served_shape:
            answers.confirm(self.answers, lambda: _answers(module, _SERVED_PROBES, shape))
        return module


def _answers(module: nn.Module, count: int, shape: tuple[int, ...]) -> Array:
    try:
        return np.concatenate([*outputs_of(module, fixed_inputs(count, shape)).values()], axis=None)
    except MemoryError:
        raise
    except Exception:  # It may need a GPU, which a host has. The check of the victim reports any other cause.
        return np.empty(0)
