import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from quintain.tasks.nn.replay import Replay
from quintain.tasks.nn.softening import SoftenedRelu

with torch.random.fork_rng([]):
    torch.manual_seed(0)
    NET = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(96, 5)).requires_grad_(False)
    X = torch.randint(256, (6, 3, 8, 6)) / 255
LEVELS = torch.arange(256) / 255


class Backwards(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 1)
    backward = staticmethod(lambda context, gradient: -gradient)


class Rounding(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = NET

    def forward(self, x):
        return self.net((x.detach() * 255).round() / 255)


def hooked(x):
    x = x * 1
    if x.requires_grad:
        x.register_hook(torch.zeros_like)
    return NET(x)


def overwritten(x):
    with torch.no_grad():
        hidden = NET[:2](x.mul_(255).round_().div_(255))
        hidden *= 2
        return NET[2:](hidden / 2)


def copied(x):
    blank = torch.zeros_like(x)
    blank[:, :1], blank[:, 1:] = x.data[:, :1], x.data[:, 1:]
    return NET(blank)


def through_numpy(x):
    pixels = np.round(x.detach().permute(0, 2, 3, 1).numpy() * 255).astype(np.uint8)
    return NET(torch.from_numpy(pixels).permute(0, 3, 1, 2).float().div_(255))


MASKS = {
    "none": NET,
    "round": lambda x: NET((x * 255).round() / 255),
    "floor division": lambda x: NET((x * 510 + 1) // 2 / 255),
    "remainder": lambda x: NET(x + 1e-4 - (x + 1e-4) % (1 / 255)),
    "wave": lambda x: NET(x + 1e-5 * torch.sin(1e7 * x)),
    "bytes": lambda x: NET((x * 255 + 0.5).to(torch.uint8) / 255),
    "table": lambda x: NET(LEVELS[(x * 255 + 0.5).long()]),
    "buckets": lambda x: NET(torch.bucketize(x, LEVELS + 0.002).float() / 255),
    "thermometer": lambda x: NET((x[..., None] > LEVELS + 0.002).float().sum(-1) / 255),
    "hidden cast": lambda x: NET[2:]((NET[:2](x) * 2**16).int() / 2**16),
    "detach": lambda x: NET(x.detach()),
    "no_grad": torch.no_grad()(NET),
    "inference mode": torch.inference_mode()(lambda x: NET((x * 255 + 0.5).byte().float() / 255)),
    "custom backward": lambda x: NET(Backwards.apply(x)),
    "hook": hooked,
    "in place": overwritten,
    "copy": copied,
    "TorchScript": torch.jit._script.script(Rounding()),
    "NaN": lambda x: NET(x + (x - x).sqrt()),
    "saturated": lambda x: (1e6 * NET(x)).softmax(1),
    "one-hot": lambda x: functional.one_hot(NET(x).argmax(1), 5).float(),
    "answers in NumPy": lambda x: torch.tensor(NET(x).detach().numpy()),
    "input in NumPy": through_numpy,
}


def slope(function):
    x = X.clone().requires_grad_()
    logits = function(x)
    return logits.detach(), torch.autograd.grad((logits[:, 0] - logits[:, 1]).sum(), x)[0].flatten(1)


@pytest.mark.parametrize("mask", MASKS)
def test_a_replay_has_the_gradient_of_the_bare_network(mask):
    replay = Replay(MASKS[mask])
    (logits, gradient), (bare_logits, bare) = slope(replay), slope(NET)
    assert functional.cosine_similarity(gradient, bare).min() > 0.999
    assert functional.cosine_similarity(logits, bare_logits.double()).min() > 0.999
    assert replay.left_torch == ("NumPy" in mask)


def test_a_replay_keeps_all_members_of_an_ensemble():
    def ensemble(x):
        return (NET(x).softmax(1) + NET(x.flip(3)).softmax(1)).log()

    for replayed, own in zip(slope(Replay(ensemble)), slope(ensemble), strict=True):
        assert torch.allclose(replayed.float(), own, atol=1e-6)


def test_a_replay_draws_what_the_function_would_and_counts_one_call():
    calls = torch.zeros(1)

    def noisy(x):
        calls.add_(1)
        return NET(x + torch.randn_like(x))

    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        replayed = Replay(noisy)(X)
        assert calls == 1
        torch.manual_seed(1)
        assert torch.allclose(replayed.float(), noisy(X))


@pytest.mark.parametrize("relu", [torch.relu, nn.ReLU(inplace=True), torch.Tensor.relu_])
def test_a_softened_relu_keeps_its_value_and_has_a_sigmoid_for_a_derivative(relu):
    x = torch.tensor([[-1.0, 1], [-3, 3]], requires_grad=True)
    with SoftenedRelu(0.5):
        y = relu(x * 1)
    assert y.tolist() == [[0, 1], [0, 3]]
    assert torch.allclose(torch.autograd.grad(y.sum(), x)[0], torch.tensor([-2.0, 2]).sigmoid())
