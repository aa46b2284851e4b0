"""Models in ONNX files, run by ONNX Runtime."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from quintain.core.campaign import Planner
from quintain.core.errors import QuintainError, require
from quintain.core.onnx_files import OnnxFile
from quintain.core.steps import Array, Context
from quintain.tasks.images.data.section import ImageData
from quintain.tasks.images.victims.classifier import Classifier
from quintain.tasks.images.victims.layers import normalised
from quintain.tasks.images.victims.opaque.inputs import Input
from quintain.tasks.images.victims.opaque.replies import Reading, Replies, joined
from quintain.tasks.images.victims.opaque.victim import Answering, Opaque
from quintain.tasks.images.victims.victim import Deployed, Network

_DTYPES = {"float": "float32", "double": "float64"}


class Onnx(Opaque, name="onnx"):
    """An ONNX file of a model that takes one batch of images, and gives scores or labels but no gradient."""

    path: OnnxFile
    """The file. Any external data that it names travels with it."""

    def deploy(self, planner: Planner, data: ImageData, seed: int) -> Deployed:
        path = planner.fetch(self.path)
        session = _open(path, "cpu")
        if len(inputs := session.get_inputs()) != 1:
            raise QuintainError(f"The model must have one input, the images, but has {[each.name for each in inputs]}.")
        dtype = inputs[0].type.removeprefix("tensor(").removesuffix(")")
        sizes = [size if isinstance(size, int) and size > 0 else None for size in inputs[0].shape or [None] * 4]
        frame = data.frame(planner, "test")
        taken = Input.declared(inputs[0].name, _DTYPES.get(dtype, dtype), sizes, frame, self.layout)
        probes = self.probes(planner, data, taken)
        taken, replies = _first_run(session, taken, probes)
        reading, found = self.learn(planner, data, taken, replies)
        network = OnnxNetwork(
            path=self.path, input=taken, reading=reading, mean=self.mean, std=self.std, optimize=False
        )
        return Deployed(network=network, weights=_size(path) // 4, **found)


class OnnxNetwork(Network, name="onnx"):
    path: OnnxFile
    input: Input
    reading: Reading
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None

    def build(self, context: Context) -> nn.Module:
        session = _open(context.fetch(self.path), context.device)
        return normalised(Answering(lambda x: _run(session, self.input, x), self.reading), self.mean, self.std)

    def load(self, context: Context) -> Classifier:
        classifier = super().load(context)
        classifier.nbytes = _size(context.fetch(self.path))
        return classifier


def _open(path: Path, device: str) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Left alone, it reports to its maker from the moment it is imported.
    runtime = require("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    # The files are links into the store, and ONNX Runtime follows none out of the model's folder.
    beside = {
        file.relative_to(path.parent).as_posix(): np.memmap(file, mode="r") for file in _files(path) if file != path
    }
    options.add_external_initializers_from_files_in_memory(
        list(beside), [*beside.values()], [*map(len, beside.values())]
    )
    on_gpu = device != "cpu" and "CUDAExecutionProvider" in runtime.get_available_providers()
    providers = [*[("CUDAExecutionProvider", {"use_tf32": 0})] * on_gpu, "CPUExecutionProvider"]
    try:
        return runtime.InferenceSession(path.read_bytes(), options, providers)
    except Exception as error:
        raise QuintainError(f"ONNX Runtime cannot load {path.name}: {error}") from None


def _first_run(session: Any, taken: Input, probes: Array) -> tuple[Input, Replies]:
    """An exporter may declare the batch free, and yet write its example's size of 1 into a reshape."""
    try:
        return taken, _run(session, taken, probes)
    except Exception as error:  # ONNX Runtime's errors have no common base.
        if taken.fixed is None:
            return _first_run(session, taken.replace(fixed=1), probes)
        raise QuintainError(f"On images of shape {taken.shape} the model failed: {error}") from None


def _run(session: Any, taken: Input, images: Array) -> Replies:
    names, parts = [output.name for output in session.get_outputs()], []
    for part in taken.split(images, len(images)):
        outputs = session.run(None, {taken.name: taken.tensor(part)})
        parts.append(taken.rows(dict(zip(names, map(np.asarray, outputs), strict=True)), len(part)))
    return joined(parts)


def _files(path: Path) -> list[Path]:
    return [file for file in path.parent.rglob("*") if file.is_file() and file.stat().st_size]


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in _files(path))
