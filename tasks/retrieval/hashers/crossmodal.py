"""What hash models of images and texts share."""

import itertools
from collections.abc import Sequence

from pydantic import Field
from torch import nn

from quintain.core.campaign import Planner
from quintain.core.errors import SettingError
from quintain.core.spec import Number
from quintain.tasks.images.victims.victim import Victim
from quintain.tasks.nn.objectives import TrainingObjective
from quintain.tasks.retrieval.data import RetrievalData
from quintain.tasks.retrieval.hashers.training import Learned, TrainingData
from quintain.tasks.retrieval.words import text_size


class CrossModal(Learned):
    """A head on an image's features and another on its text, which give codes in one space."""

    backbone: Victim = Field("timm/resnet18.a1_in1k")  # type: ignore[assignment]
    """Any victim of the black-box family. The papers have VGG-F or AlexNet."""
    backbone_rate: Number = Field(0, ge=0)
    """The backbone's learning rate, as a share of `rate`. 0 freezes it, and its features are computed once."""
    words: int = Field(4096, ge=2, le=2**16)
    """The length of a text's bag of words, unless the data holds vectors."""

    def text_size(self, planner: Planner, data: RetrievalData) -> int:
        if text_size(data, planner, "train", 0) != text_size(data, planner, "database", 0):
            raise SettingError("data.database", "must hold texts of the same kind and length as `data.train`.")
        return text_size(data, planner, "train", self.words)


class Paired(TrainingObjective):
    def __init__(self, data: TrainingData) -> None:
        super().__init__()
        self.data, self.image, self.text = data, data.image, data.text


def perceptron(sizes: Sequence[int], normalise: bool = False, dropout: float = 0) -> nn.Sequential:
    """Linear layers with ReLUs between them. The last layer is the last module."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes[:-1]):
        layers += [nn.Linear(inputs, outputs), *[nn.BatchNorm1d(outputs)] * normalise, nn.ReLU()]
        layers += [nn.Dropout(dropout)] * bool(dropout)
    return nn.Sequential(*layers, nn.Linear(sizes[-2], sizes[-1]))
