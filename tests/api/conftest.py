import numpy as np
import pytest
import torch
from torch import nn

from quintain.jobs.runtime import mirroring

TEMPLATES = np.random.default_rng(7).choice([-1.0, 1.0], (4, 3, 8, 8))


@pytest.fixture(autouse=True)
def no_mlflow(request, monkeypatch):
    """A process that imports MLflow after every call would cost more than the tests."""
    if "mlflow" not in request.node.name:
        monkeypatch.setattr(mirroring, "send_later", lambda *_: None)


@pytest.fixture
def model():
    """A linear classifier, so that the exact robust accuracy is known."""
    linear = nn.Linear(192, 4)
    linear.weight.data = torch.tensor(TEMPLATES, dtype=torch.float32).flatten(1) / 4
    linear.bias.data = -0.5 * linear.weight.data.sum(1)
    return nn.Sequential(nn.Flatten(), linear).eval()


@pytest.fixture
def data():
    rng, labels = np.random.default_rng(0), np.arange(24) % 4
    pixels = 0.5 + rng.uniform(0, 0.07, (24, 1, 1, 1)) * TEMPLATES[labels] + rng.normal(0, 0.08, (24, 3, 8, 8))
    return torch.tensor(np.uint8(pixels.clip(0.1, 0.9) * 255)) / 255, torch.tensor(labels)


@pytest.fixture
def exact():
    """Which images of a linear model are robust, where no pixel meets the edge of its range."""

    def robust(model, x, y, eps):
        weight = model[1].weight.detach()
        logits = model(x).detach()
        margins = logits.gather(1, y[:, None]) - logits - eps * (weight[y][:, None] - weight).abs().sum(2)
        return (margins >= 0).all(1)

    return robust
