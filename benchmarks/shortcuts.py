"""What each way of answering a query gains over the original model, in CPU time a row on one thread.

    python benchmarks/shortcuts.py [--compile]

Weights and images are random. An edit is a square a sixteenth of the image wide, and one in seven is kept.
"""

import argparse
import functools
import time
from collections.abc import Callable, Iterator

import cifar_cnn
import numpy as np
import timm
import torch
from torch import nn

from quintain.core.steps import Array
from quintain.jobs.runtime.worker import keep_freed_memory
from quintain.tasks.images.data.split import Frame
from quintain.tasks.images.victims.classifier import Classifier
from quintain.tasks.images.victims.resnet import ResNet18
from quintain.tasks.nn.accelerate.fusion import fuse


def models() -> Iterator[tuple[str, nn.Module, int, int]]:
    """Each with its images' side and the rows of a call."""
    code: dict[str, Callable[[], nn.Module]] = {}
    exec(cifar_cnn.MODEL, code)
    yield "Three-block CNN", code["architecture"](), 32, 64
    yield "ResNet-18", ResNet18().architecture(Frame(channels=3, height=32, width=32), 10), 32, 8
    for name, title in (("resnet18", "ResNet-18"), ("resnet50", "ResNet-50"), ("vit_small_patch16_224", "ViT-S/16")):
        yield title, timm.create_model(name), 224, 8


def edits(x: Array) -> Iterator[Array]:
    rng, x, side = np.random.default_rng(0), x.copy(), x.shape[2] // 16
    while True:
        query = x.copy()
        for image, kept in zip(query, x, strict=True):
            top, left = rng.integers(x.shape[2] - side, size=2)
            image[:, top : top + side, left : left + side] = rng.random()
            if rng.random() < 1 / 7:
                kept[:] = image
        yield query


def seconds(answer: Callable[[Array], object], x: Array) -> float:
    """The median of a second's calls, after three to warm up."""
    times: list[float] = []
    for query in edits(x):
        start = time.thread_time()
        answer(query)
        times.append(time.thread_time() - start)
        if len(times) > 5 and sum(times[3:]) > 1:
            break
    return float(np.median(times[3:])) / len(x)


def gradient(logits: Callable[[torch.Tensor], torch.Tensor], x: Array) -> object:
    inputs = torch.tensor(x, requires_grad=True)
    return torch.autograd.grad(logits(inputs).sum(), inputs)


@torch.no_grad()
def channels_last(module: Callable[[torch.Tensor], torch.Tensor], dtype: torch.dtype, x: Array) -> object:
    return module(torch.from_numpy(x).to(dtype, memory_format=torch.channels_last))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--compile", action="store_true", help="also time torch.compile on the original")
    given = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()
    names = ["fused", "fused, local edits", "bf16", *["torch.compile"] * given.compile, "gradient"]
    print(f"| model | pixels | original, ms | {' | '.join(names)} |\n{'|---' * (3 + len(names))}|")
    for title, module, side, rows in models():
        x = np.random.default_rng(0).random((rows, 3, side, side), np.float32)
        full = Classifier(module, "cpu", True)
        half = fuse(module, torch.tensor(x)).bfloat16()  # Random weights would make every row a close call.
        ways = [full, functools.partial(full, edits=True), functools.partial(channels_last, half, torch.bfloat16)]
        if given.compile:
            compiled = torch.compile(module, options={"freezing": True})
            ways.append(functools.partial(channels_last, compiled, torch.float32))
        original = seconds(functools.partial(full, original=True), x)
        gains = [original / seconds(way, x) for way in ways]
        slow, quick = (seconds(functools.partial(gradient, each), x) for each in (full.logits, full.differentiable))
        print(f"| {title} | {side} | {1000 * original:.2f} |", *(f"{each:.1f}× |" for each in (*gains, slow / quick)))


if __name__ == "__main__":
    main()
