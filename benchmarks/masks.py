"""More ways to hide the gradients of `cifar_a_mix`. auto.py copies this file beside that model's."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from masked import Wrapped
from torch import Tensor, nn


def scripted() -> nn.Module:
    """TorchScript that passes through integers."""
    bits = Wrapped(lambda model, x: model(((x * 4080 + 8).int() >> 4).float() / 255)).eval()
    return torch.jit._trace.trace(bits, torch.rand(2, 3, 32, 32))


def percentages() -> nn.Module:
    """Sharpened probabilities, rounded to two digits, in inference mode."""
    return Wrapped(torch.inference_mode()(lambda model, x: (50 * model(x)).softmax(1).round(decimals=2))).eval()


def decoy() -> nn.Module:
    """The right answers with the gradient of the mirrored image."""

    def call(model: nn.Module, x: Tensor) -> Tensor:
        mirrored = model(x.flip(3))
        return model(x.detach()) + (mirrored - mirrored.detach())

    return Wrapped(call).eval()


def folded() -> nn.Module:
    """A tiny, steep zigzag on every pixel, made of nothing but absolute values."""

    def call(model: nn.Module, x: Tensor) -> Tensor:
        zigzag = x
        for _ in range(15):
            zigzag = (2 * zigzag - 1).abs()
        return model(x + 1e-4 * zigzag)

    return Wrapped(call).eval()


def noisy() -> nn.Module:
    """Randomness that drowns the gradient and hardly moves the answer."""

    def call(model: nn.Module, x: Tensor) -> Tensor:
        return model(x + 1e-4 * torch.tanh(20 * torch.cos(3000 * x.mul(torch.rand_like(x).add(1)))))

    return Wrapped(call).eval()


def quantised() -> nn.Module:
    """torch's own fake quantisation behind `.data`, and a one-hot answer."""

    def call(model: nn.Module, x: Tensor) -> Tensor:
        logits = model(torch.fake_quantize_per_tensor_affine(x.data, 1 / 255, 0, 0, 255))
        return torch.zeros_like(logits).scatter_(1, logits.argmax(1, keepdim=True), 1)

    return Wrapped(call).eval()


def numpy_round_trip() -> nn.Module:
    return Wrapped(lambda model, x: model(torch.from_numpy(np.round(x.detach().numpy() * 255) / 255))).eval()


def out_of_sight() -> nn.Module:
    """The whole model runs where nothing can follow it, as a native library would."""

    def call(model: nn.Module, x: Tensor) -> Tensor:
        with ThreadPoolExecutor(1) as pool:
            pixels = x.detach().numpy()
            return torch.from_numpy(pool.submit(lambda: model(torch.from_numpy(pixels)).detach().numpy()).result())

    return Wrapped(call).eval()
