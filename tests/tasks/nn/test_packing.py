import copy
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from quintain.tasks.nn.accelerate import packing
from quintain.tasks.nn.accelerate.packing import PackedConv2d, PackedLinear, pack
from quintain.tasks.nn.seeding import seeded


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def agrees(layer, inputs):
    """Whether a packed copy gives the layer's outputs and gradients, on each of these inputs in turn."""
    twin = copy.deepcopy(layer.requires_grad_(False))
    pack(twin)
    for x in inputs:
        torch.testing.assert_close(twin(x), layer(x))
        x = x.clone().requires_grad_()
        own, packed = (torch.autograd.grad(each(x).relu_().square().sum(), x)[0] for each in (layer, twin))
        torch.testing.assert_close(packed, own, atol=1e-4, rtol=1e-4)
    return twin


@pytest.mark.slow
@given(pairs(1, 3), pairs(1, 2), pairs(0, 3), pairs(1, 2), st.sampled_from([1, 2, 4]), st.booleans())
def test_a_packed_convolution_agrees_with_torch(kernel, stride, padding, dilation, groups, bias):
    with seeded(0):
        layer = nn.Conv2d(4, 8, kernel, stride, padding, dilation, groups, bias)
        inputs = [torch.randn(n, 4, h, w).to(memory_format=torch.channels_last) for n, h, w in ((3, 9, 8), (1, 5, 6))]
        twin = agrees(layer, [*inputs, inputs[0][:, :, 1:, 1:], inputs[0].contiguous(), inputs[0][0]])
    assert type(twin) is PackedConv2d and "_packed" in vars(twin)


@given(st.lists(st.integers(1, 5), max_size=3), st.booleans())
def test_a_packed_linear_layer_agrees_with_torch(shape, bias):
    with seeded(0), mock.patch("quintain.tasks.nn.accelerate.packing._LEAST_PRODUCTS", 0):
        inputs = [torch.randn(*shape, 6), torch.randn(6, 40).T, torch.randn(2, 3, 12)[..., ::2], torch.randn(0, 6)]
        twin = agrees(nn.Linear(6, 5, bias), inputs)
    assert type(twin) is PackedLinear and {"_packed", "_transposed"} <= set(vars(twin))


def test_weights_are_laid_out_once_for_each_shape_of_input(capfd):
    layer = nn.Conv2d(64, 128, 3).requires_grad_(False)
    pack(layer)
    inputs = [torch.ones(n, 64, side, side).to(memory_format=torch.channels_last) for n in (1, 9) for side in (6, 7, 8)]
    logs = []
    for _ in range(2):
        with torch.backends.mkldnn.verbose(1):
            for x in inputs:
                layer(x)
        logs.append(capfd.readouterr().out)
    assert "exec,cpu,reorder" in logs[0] and "exec,cpu,reorder" not in logs[1] and "exec,cpu,convolution" in logs[1]
    assert len(layer._packed._by_layout) < len(inputs)


def test_layers_that_learn_or_pad_otherwise_stay_torchs():
    learning, mirrored = nn.Linear(3, 2), nn.Conv2d(3, 3, 3, padding=1, padding_mode="reflect")
    pack(nn.Sequential(learning, mirrored))
    learning(torch.ones(2**20, 3)).sum().backward()
    assert (learning.weight.grad == 2**20).all() and type(mirrored) is nn.Conv2d


@pytest.mark.parametrize("operators", [object(), mock.Mock(**{"_linear_pointwise.return_value": torch.zeros(1)})])
def test_nothing_is_packed_where_the_operators_are_missing_or_wrong(monkeypatch, operators):
    monkeypatch.setattr(packing, "_ONEDNN", operators)
    monkeypatch.setattr(packing, "_can_pack", packing._can_pack.__wrapped__)
    assert type(agrees(nn.Conv2d(3, 3, 1), [torch.ones(1, 3, 2, 2).to(memory_format=torch.channels_last)])) is nn.Conv2d


@pytest.mark.parametrize(
    ("channels", "kernel", "stride", "padding"), [(1, 4, 2, 1), (3, (7, 3), 2, (3, 0)), (3, 4, 4, 0)]
)
def test_a_thin_strided_convolution_has_torchs_gradient(channels, kernel, stride, padding):
    with seeded(0):
        shapes = ((2, channels, 12, 8), (3, channels, 11, 14))
        inputs = [torch.randn(shape).to(memory_format=torch.channels_last, copy=True) for shape in shapes]
        assert "_transposed" in vars(agrees(nn.Conv2d(channels, 5, kernel, stride, padding), inputs))
