"""A linear model of the toy data, for other runtimes to hold too.

No two weights are equal, so that no attack meets a tie which the last bits of a runtime would decide.
"""

import numpy as np

_RNG = np.random.default_rng(7)
WEIGHT = np.float32(_RNG.choice([-1.0, 1.0], (4, 192)) * _RNG.uniform(0.2, 0.3, (4, 192)))


def build():
    import torch

    linear = torch.nn.Linear(192, 4)
    linear.weight.data, linear.bias.data = torch.tensor(WEIGHT), torch.tensor(-0.5 * WEIGHT.sum(1))
    return torch.nn.Sequential(torch.nn.Flatten(), linear).eval()


def in_torch():
    return {"name": "factory", "call": f"{__file__}:build"}
