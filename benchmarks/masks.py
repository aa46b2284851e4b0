"""More ways to hide the gradients of `cifar_a_mix`. auto.py copies this file beside that model's."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import scipy.fft
import torch
from masked import Wrapped
from torch import Tensor, nn
from torch.nn import functional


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


def median() -> nn.Module:
    """A 3 × 3 median filter."""

    def call(model: nn.Module, x: Tensor) -> Tensor:
        windows = functional.pad(x, (1, 1, 1, 1), mode="reflect").unfold(2, 3, 1).unfold(3, 3, 1)
        return model(windows.flatten(4).median(4).values)

    return Wrapped(call).eval()


def jpeg() -> nn.Module:
    """The coefficients of 8 × 8 cosine blocks, rounded more coarsely at higher frequencies."""
    basis = torch.from_numpy(scipy.fft.dct(np.eye(8, dtype=np.float32), norm="ortho", axis=0))
    table = (8 + 4 * (torch.arange(8)[:, None] + torch.arange(8))) / 255

    def call(model: nn.Module, x: Tensor) -> Tensor:
        blocks = (basis @ x.unfold(2, 8, 8).unfold(3, 8, 8) @ basis.T / table).round() * table
        return model((basis.T @ blocks @ basis).transpose(3, 4).reshape(x.shape).clamp(0, 1))

    return Wrapped(call).eval()


def thermometer() -> nn.Module:
    """Each value as 64 comparisons, which a layer then adds up."""

    def call(model: nn.Module, x: Tensor) -> Tensor:
        code = torch.stack([x > (level + 0.5) / 64 for level in range(64)], -1).float()
        return model(code @ torch.full((64,), 1 / 64))

    return Wrapped(call).eval()


def resized() -> nn.Module:
    """Shrunk to a random size and padded at random, as by Xie et al. (2018). The whole batch shares a draw."""

    def call(model: nn.Module, x: Tensor) -> Tensor:
        spare = random.randint(0, 3)
        left, top = random.randint(0, spare), random.randint(0, spare)
        small = functional.interpolate(x, 32 - spare, mode="bilinear")
        return model(functional.pad(small, (left, spare - left, top, spare - top), value=0.5))

    return Wrapped(call).eval()


def winners() -> nn.Module:
    """k-winners-take-all (Xiao et al., 2020) after each ReLU: all but the largest fifth of the units become 0."""

    def call(model: nn.Module, x: Tensor) -> Tensor:
        for layer in model:
            x = layer(x)
            if isinstance(layer, nn.ReLU):
                least = x.flatten(1).topk(x[0].numel() // 5).values[:, -1]
                x = x * (x >= least.view(-1, *[1] * (x.ndim - 1)))
        return x

    return Wrapped(call).eval()


def reversed_margin() -> nn.Module:
    """The right label, with a lead that grows as the true one shrinks."""

    def call(model: nn.Module, x: Tensor) -> Tensor:
        logits = model(x)
        top = logits.topk(2)
        first, second = top.values.unbind(1)
        return logits.scatter(1, top.indices[:, :1], (second + 1 / (0.1 + first - second))[:, None])

    return Wrapped(call).eval()


def anti_adversary() -> nn.Module:
    """A step that raises the confidence of the predicted class comes first (Alfarra et al., 2022)."""

    def call(model: nn.Module, x: Tensor) -> Tensor:
        with torch.enable_grad():
            start = x.detach().requires_grad_()
            logits = model(start)
            [slope] = torch.autograd.grad(functional.cross_entropy(logits, logits.argmax(1)), start)
        return model(x - 4 / 255 * slope.sign())

    return Wrapped(call).eval()
