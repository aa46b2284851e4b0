"""A user's own text model, built by a function in their own file."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field

from quintain.core import answers
from quintain.core.errors import QuintainError
from quintain.core.files import Fetcher, Files
from quintain.core.steps import Array, Context, Model
from quintain.tasks.images.victims.factory import Call
from quintain.tasks.images.victims.outputs import scores_in
from quintain.tasks.nn.devices import to_cpu
from quintain.tasks.nn.identity import weights_digest
from quintain.tasks.nn.seeding import seeded
from quintain.tasks.text.models.loaded import LoadedModel, boxed
from quintain.tasks.text.tasks import TASKS, TaskName
from quintain.tasks.text.victims.victim import Deployed, PlanContext, Victim

_PROBES = 8


class Factory(Victim, name="factory"):
    """Your own model: a function that returns a module, or any callable, from a list of strings to their scores.

    It gives no gradients. If it has a method `knows(characters) -> bool`, edits that become [UNK] are told apart.
    """

    differentiable = False

    call: Call
    """The function, as `model.py:build`."""
    arguments: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the function."""
    files: dict[str, Files] = Field(default_factory=dict)
    """Keyword arguments that are paths. The files travel to the workers, and the function gets a `Path`."""
    output: Literal["auto", "logits", "probabilities"] = "auto"
    """What the model returns."""
    batch: int = Field(64, ge=1)
    """The most texts to give it at once."""

    def make(self, fetcher: Fetcher) -> Callable[[list[str]], Any]:
        with seeded(0):
            build = self.call.load()
            model = build(**self.arguments, **{name: fetcher.fetch(files) for name, files in self.files.items()})
        if not callable(model):
            raise QuintainError(f"{self.call.function}() returned {type(model).__name__}, which cannot be called.")
        return model  # type: ignore[no-any-return]

    def deploy(self, planning: PlanContext) -> Deployed:
        """Runs the model on a few texts, since nothing else tells what it returns or which weights it read."""
        task, contents = planning.corpus.task, planning.contents
        texts = [document.text for document in (contents.parts["test"] or contents.parts["validation"]).values()]
        options = TASKS[task].options or len(contents.classes)
        try:
            model = self.make(planning.planner)
            weights = weights_digest(model) if isinstance(model, torch.nn.Module) else ""
            LoadedModel(model, "cpu")
            first, second = (np.concatenate(_scores(model, texts[:_PROBES], task, options), None) for _ in range(2))
            width = _scores(model, texts[:1], task, options)[0].shape[1]
        except (QuintainError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            raise QuintainError(f"Building or calling the model raised {type(error).__name__}: {error}") from error
        if not np.allclose(first, second, atol=1e-4, equal_nan=True):
            raise QuintainError("The model gives one text different scores each time. Text victims must not be random.")
        rows = first.reshape(-1, width)
        shares = ((rows >= 0) & (rows <= 1)).all() and (width == 1 or np.allclose(rows.sum(axis=1), 1, atol=1e-3))
        network = FactoryModel(
            factory=self.replace(call=self.call.sealed()),
            task=task,
            options=options,
            probabilities=bool(shares) if self.output == "auto" else self.output == "probabilities",
            fingerprint=weights,
        )
        identity = answers.identify(network, lambda: first, sole=self.call.is_served(model))
        return Deployed(network=network.replace(answers=identity), seconds=1e-5)


def _scores(model: Callable[[list[str]], Any], texts: Sequence[str], task: TaskName, options: int) -> list[Array]:
    """Each text's (K, C) scores, or (K, 1) where one score decides between two options."""
    with torch.inference_mode():
        answer = model(list(texts))
        given = list(scores_in(answer, len(texts)) if task == "sentiment" and _holds_batches(answer) else answer)
    if len(given) != len(texts):
        raise QuintainError(f"The model gave {len(given)} answers to {len(texts)} texts.")
    if any(map(torch.is_tensor, given)):
        given = to_cpu([torch.as_tensor(row).float() for row in given])
    rows = [np.asarray(row, np.float32) for row in given]
    counts = [TASKS[task].choices(text) for text in texts]
    for row, count in zip(rows, counts, strict=True):
        if row.size != count * options and (options, row.size) != (2, count):
            raise QuintainError(f"The model gave a text scores of shape {row.shape}, but it needs {count} × {options}.")
    return [row.reshape(count, -1) for row, count in zip(rows, counts, strict=True)]


def _holds_batches(answer: Any) -> bool:
    """Whether it is several outputs for all the texts, as a transformer gives them, rather than one for each text."""
    if isinstance(answer, tuple):
        return any(getattr(part, "ndim", 0) > 1 for part in answer)
    return isinstance(answer, Mapping) or not isinstance(answer, Iterable)


class FactoryModel(Model, name="text.factory"):
    factory: Factory
    task: TaskName
    options: int
    probabilities: bool
    fingerprint: str
    """A digest of its weights, if it is a module."""
    answers: str = ""
    """The name of its answers. The function may read weights from anywhere, so its source is not enough."""

    def load(self, context: Context) -> "_Loaded":
        return _Loaded(self, self.factory.make(context), context.device)


class _Loaded(LoadedModel):
    def __init__(self, built: FactoryModel, model: Callable[[list[str]], Any], device: str) -> None:
        super().__init__(model, device)
        self.built, self.model = built, model

    def batch_size(self, inputs: Array) -> int:
        return self.built.factory.batch

    def __call__(self, inputs: Array, seeds: Array | None = None, **arguments: Any) -> Array:
        if arguments.get("known"):
            knows = getattr(self.model, "knows", None)
            return boxed([bool(knows(text)) if knows else None for text in inputs])
        return boxed(
            [self._logits(row) for row in _scores(self.model, inputs.tolist(), self.built.task, self.built.options)]
        )

    def _logits(self, scores: Array) -> Array:
        probabilities = self.built.probabilities
        if scores.shape[1] == 1:
            scores = np.hstack([1 - scores if probabilities else np.zeros_like(scores), scores])
        return np.log(scores.clip(min=1e-38)) if probabilities else scores
