"""What victims that only answer have in common."""

from collections.abc import Callable
from typing import Any, Literal

import jmespath
import numpy as np
import torch
from pydantic import Field, field_validator
from torch import Tensor, nn

from quintain.core.campaign import Planner
from quintain.core.errors import QuintainError
from quintain.core.steps import Array
from quintain.tasks.images.data.section import ImageData
from quintain.tasks.images.data.split import Mean, Split, Std
from quintain.tasks.images.victims.layers import normalised
from quintain.tasks.images.victims.opaque.inputs import Input, Layout
from quintain.tasks.images.victims.opaque.replies import Places, Reading, Replies
from quintain.tasks.images.victims.victim import Victim

PROBES = 8
"""The images from whose replies a model's form of answer is learnt."""


class Opaque(Victim):
    labels: str | None = Field(None, min_length=1)
    """Where the label or the top labels are: an output's name, or a JMESPath such as `predictions[*].label`."""
    scores: str | None = Field(None, min_length=1)
    """Where the scores are. With neither key set, both are found if the answer can be read in only one way."""
    output: Literal["auto", "logits", "probabilities"] = "auto"
    """What the scores are."""
    classes: int | None = Field(None, ge=2, le=10**6)
    """How many classes a model has that shows only some. By default those of the data."""
    layout: Layout | None = None
    """The order of the input's axes, where its shape does not tell."""
    mean: Mean = None
    """What the model expects to have been subtracted from pixels in [0, 1]."""
    std: Std = None
    """What it expects them to have been divided by after that; 1/255 for a model that takes floats in 0..255."""

    @field_validator("labels", "scores")
    @classmethod
    def _quote_name(cls, path: str | None) -> str | None:
        """An output's name, such as `logits:0`, need not be a valid expression."""
        try:
            return path and jmespath.compile(path) and path
        except jmespath.exceptions.JMESPathError:
            return '"{}"'.format(str(path).replace("\\", "\\\\").replace('"', '\\"'))

    def probes(self, planner: Planner, data: ImageData, taken: Input) -> Array:
        """A few test images, scaled as the model takes them."""
        if taken.integers and (self.mean or self.std):
            raise QuintainError("The model takes whole pixels in 0..255, so it can have no `mean` or `std`.")
        rows = np.linspace(0, len(data.reader(planner, "test").labels) - 1, PROBES).astype(int).tolist()
        images = Split(source=data.source("test"), frame=taken.frame).load(planner, rows)[0]
        return normalised(nn.Identity(), self.mean, self.std)(torch.from_numpy(images)).numpy()  # type: ignore[no-any-return]

    def learn(
        self, planner: Planner, data: ImageData, taken: Input, replies: Replies
    ) -> tuple[Reading, dict[str, Any]]:
        """From the replies to the probes: how to read any others, and the fields of `Deployed` that follow."""
        places = Places(labels=self.labels, scores=self.scores) if self.labels or self.scores else Places.find(replies)
        labels, scores = zip(*places.read(replies), strict=True)
        if taken.frame.channels > 1 and len(taken.shape) == 1 and not self.layout:
            planner.note(f"{self.title} takes an image as one row, and gets it channel by channel. See `layout`.")
        found: dict[str, Any] = {
            "frame": taken.frame,
            "own_scaling": not taken.integers,
            "levels": 256 if taken.integers else None,
        }
        if labels[0] is None:
            reading = Reading(places=places, columns=len(scores[0]), names=None, labelled=None)
            names = data.classes_of(planner, None, lambda: max(2, reading.columns))
            return reading, found | {"classes": names, "output": self.output, "access": "scores"}

        shown, reader = max(map(len, labels)), data.reader(planner, "test")
        numbers = [int(label) for row in labels for label in row if str(label).isdecimal()]
        known = len(data.listed_classes(planner) or reader.classes or ()) or int(reader.labels.max()) + 1
        count = self.classes or max(2, known, shown, *(number + 1 for number in numbers if not reader.classes))
        names = data.classes_of(planner, None, lambda: count)
        fractions = all(not score or 0 <= score <= 1 for row in scores for score in row or ())
        kind = ("probabilities" if fractions else "logits") if self.output == "auto" else self.output
        reading = Reading(places=places, columns=count, names=names, labelled=kind)
        reading.scores(replies)  # A label that is not known is refused before anything runs.
        access = "label" if scores[0] is None else "scores" if min(map(len, labels)) == count else "top-k"
        return reading, found | {"classes": names, "access": access, "top_k": shown if access == "top-k" else None}


class Answering(nn.Module):
    """A function from images to replies, as the module that the rest of Quintain expects. It has no gradient."""

    def __init__(self, ask: Callable[[Array], Replies], reading: Reading) -> None:
        super().__init__()
        self.ask, self.reading = ask, reading

    def forward(self, x: Tensor) -> Tensor:
        return torch.from_numpy(self.reading.scores(self.ask(x.detach().cpu().numpy()))).to(x.device)
