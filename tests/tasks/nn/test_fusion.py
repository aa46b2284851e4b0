import random

import numpy as np
import pytest
import torch
import torchvision
from torch import nn

from quintain.tasks.images.victims.classifier import Classifier
from quintain.tasks.nn.seeding import seeded


class Net(nn.Module):
    def __init__(self, twist=lambda self, x, y: y):
        super().__init__()
        self.conv, self.norm, self.twist, self.calls = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), twist, 0
        self.relu, self.pool = nn.ReLU(inplace=True), nn.MaxPool2d(2)
        self.norm.running_mean.normal_()
        self.norm.weight.data.normal_()

    def forward(self, x):
        y = self.pool(self.relu(self.norm(self.conv(x))))
        return self.twist(self, x, y).view(x.size(0), -1)


def count(self, x, y):
    self.calls += 1
    return y


def compare(module, size=8, scale=1.0):
    x = scale * np.random.default_rng(0).random((5, 3, size, size), np.float32)
    classifier, kept = Classifier(module, "cpu", optimize=True), x.copy()
    fast, original = classifier(x), classifier(x, original=True)
    assert (x == kept).all()
    return classifier.notes[0], np.allclose(fast, original, atol=1e-5)


@pytest.fixture(autouse=True)
def fixed_weights():
    with seeded(0):
        yield


@pytest.mark.parametrize(
    ("build", "size"),
    [
        (Net, 8),
        (Net, 7),
        (lambda: Net(lambda self, x, y: y + self.pool(self.conv(x))), 8),
        (lambda: Net(lambda self, x, y: y + self.pool(self.conv(x.mul_(2)))), 8),
        (lambda: torchvision.models.resnet18(num_classes=5), 32),
    ],
    ids=["plain", "odd-size", "shared-convolution", "changes-its-input", "resnet"],
)
def test_a_fused_copy_agrees_with_the_original(build, size):
    assert compare(build(), size) == ("fused", True)


@pytest.mark.parametrize(
    "twist",
    [
        lambda self, x, y: -y if x.mean() < 0.01 else y,
        lambda self, x, y: y + (torch.rand(1) < 1e-9),
        lambda self, x, y: -y if random.random() < 1e-9 else y,
        lambda self, x, y: y * (np.random.rand() < 2),
        lambda self, x, y: y * torch.from_numpy(x.numpy()).mean(),
        count,
    ],
    ids=["branch", "torch-random", "python-random", "numpy-random", "through-numpy", "counter"],
)
def test_a_model_that_a_trace_would_change_runs_as_it_is(twist):
    note, agrees = compare(Net(twist), scale=0.01)
    assert note.startswith("not fused") and agrees


class Branching(Net):
    """Its `view` fails on channels-last input, on a branch that random probes do not take."""

    def forward(self, x):
        y = self.conv(x)
        return y.view(len(x), -1)[:, :4] if x.mean() < 0.01 else y.mean((2, 3))


@pytest.mark.parametrize("scale", [1, 0.01])
def test_a_model_that_cannot_be_traced_is_packed_and_keeps_its_branches(scale):
    x = scale * np.random.default_rng(0).random((5, 3, 8, 8), np.float32)
    classifier = Classifier(Branching(), "cpu", optimize=True)
    assert np.allclose(classifier(x), classifier(x, original=True), atol=1e-5)
    assert classifier.notes[1] == "packed" and type(classifier.module.conv) is nn.Conv2d
