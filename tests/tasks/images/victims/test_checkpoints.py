import argparse
import collections
import copy
import pathlib

import numpy as np
import pytest
import torch
from torch import nn

from quintain.core.errors import QuintainError
from quintain.tasks.images.victims.checkpoints import load_state
from quintain.tasks.images.victims.layers import Normalise
from quintain.tasks.images.victims.saved_tensors import read_state

X = torch.rand(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


class Settings(dict):
    """As Lightning and EasyDict keep hyperparameters."""


class Trap:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def network(seed):
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, 5))
    module(torch.rand(4, 3, 8, 8))
    return module.eval()


def under(prefix, state):
    return {prefix + name: value for name, value in state.items()}


@pytest.fixture
def load(tmp_path):
    """Saves something, and returns what a new network answers with its weights, and the notes."""

    def run(saved, key=None, **options):
        torch.save(saved, tmp_path / "a.pth", **options)
        blank, notes = network(9), []
        load_state(nn.Sequential(Normalise([0], [1]), blank), read_state(tmp_path / "a.pth", key), notes.append)
        return blank(X), notes

    return run


OWN, AVERAGE = network(0).state_dict(), network(1).state_dict()
LOSS = {"criterion.weight": torch.ones(5)}
OBJECTS = {
    "args": argparse.Namespace(lr=1, out=pathlib.Path("runs"), device=torch.device("cpu"), dtype=torch.half),
    "hyper_parameters": Settings(sizes={1, 2}, recent=collections.deque([1.0]), log=collections.defaultdict(list)),
    "best": np.float64(0.9),
    "history": np.arange(3.0),
    "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}},
}


@pytest.mark.parametrize(
    "saved",
    [
        OWN,
        under("module.", OWN),
        {name.replace("0.", "0.module."): value for name, value in OWN.items()},
        {"state_dict": under("model._orig_mod.", OWN), "epoch": 3},
        {"state_dict": under("model.", OWN) | LOSS},
        {"state_dict": OWN | LOSS | {"aux_head.weight": torch.ones(2)}},
        {"state_dict": [OWN]},
        [OWN, {"state": {}}],
        {"run": {"classifier": OWN}, **OBJECTS},
        {"model": under("module.model.", OWN) | under("module.attacker.model.", OWN)},
        network(0),
        {"model": nn.DataParallel(network(0))},
    ],
    ids=range(12),
)
def test_checkpoints_as_trainers_save_them(load, saved):
    answer, notes = load(saved)
    assert torch.equal(answer, network(0)(X)) and not notes


@pytest.mark.parametrize("options", [{"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}])
@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_other_formats_of_torch_save(load, options):
    assert torch.equal(load({"net": OWN, **OBJECTS}, **options)[0], network(0)(X))


@pytest.mark.parametrize(
    ("saved", "key"),
    [
        ({"state_dict_ema": AVERAGE, "state_dict": OWN}, "state_dict_ema"),
        ({"state_dict": under("model_ema.module.", AVERAGE) | under("model.", OWN)}, "state_dict.model_ema"),
        (under("teacher.", AVERAGE) | OWN, "teacher"),
    ],
    ids=range(3),
)
def test_a_second_set_of_weights_is_named_and_can_be_chosen(load, saved, key):
    answer, notes = load(saved)
    assert torch.equal(answer, network(0)(X)) and f"'{key}'" in notes[0]
    assert torch.equal(load(saved, key)[0], network(1)(X))


def test_a_tensor_that_may_be_part_of_the_model_is_not_dropped_in_silence(load):
    assert "temperature" in load(under("model.", OWN) | {"temperature": torch.ones(1)})[1][0]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({name: value for name, value in OWN.items() if name != "1.running_var"}, r"lacks 1\.running_var\."),
        (OWN | {"3.bias": torch.zeros(2)}, r"3\.bias of shape \(2,\), not \(5,\)"),
        (OWN | {"4.weight": torch.zeros(2)}, r"has an extra 4\.weight"),
        ({"student": OWN, "teacher": AVERAGE}, "'student', 'teacher'. Set `checkpoint_key`"),
        ({"epoch": 3}, "holds no weights"),
    ],
    ids=range(5),
)
def test_a_checkpoint_without_one_reading_is_refused(load, saved, message):
    with pytest.raises(QuintainError, match=message):
        load(saved)


def test_a_checkpoint_runs_no_code(load, tmp_path):
    saved = {"state_dict": copy.copy(OWN), "trap": Trap(tmp_path / "sprung")}
    saved["itself"] = saved
    assert torch.equal(load(saved)[0], network(0)(X)) and not (tmp_path / "sprung").exists()


@pytest.mark.filterwarnings("ignore")
def test_a_torchscript_program_is_not_loaded_as_a_checkpoint(tmp_path):
    torch.jit._trace.trace(network(0), X).save(tmp_path / "a.pt")
    with pytest.raises(QuintainError, match="TorchScript program"):
        read_state(tmp_path / "a.pt")
