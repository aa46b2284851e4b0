"""The files of a small user's project. Its victim is good or bad by the sign of what it reads."""

GOOD, BAD = 1, -1

MODEL_FILE = """
import json, os, sys
from pathlib import Path
import numpy as np
import torch
from torch import nn

HERE = Path(__file__).parent
{source}

class Net(nn.Module):
    def __init__(self, sign):
        super().__init__()
        self.sign, self.linear = sign, nn.Linear(192, 4)
        templates = np.random.default_rng(7).choice([-1.0, 1.0], (4, 192))
        self.linear.weight.data = torch.tensor(templates, dtype=torch.float32) / 4
        self.linear.bias.data = -0.5 * self.linear.weight.data.sum(1)

    def forward(self, x):
        return self.linear(x.flatten(1)) * self.sign * {answered}

def build(**arguments):
    return Net({built}).eval()
"""

PLUGIN_FILE = """
import json, os
from pathlib import Path
from quintain.tasks.blackbox.attack import QueryAttack

class Asker(QueryAttack, name="{name}"):
    def search(self, sample):
        {setup}
        for _ in range({queries}):
            yield sample.image[None]
"""


def asker(queries, setup="pass", name="asker"):
    """A plug-in file whose attack asks for the clean image as often as an expression says."""
    return PLUGIN_FILE.format(name=name, queries=queries, setup=setup)


def most_queries(rows):
    return max(row["queries"] for row in rows)
