"""Models saved by `torch.export.save`."""

from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from quintain.core.campaign import Planner
from quintain.core.errors import QuintainError
from quintain.core.files import Files
from quintain.core.steps import Context
from quintain.tasks.images.data.section import ImageData
from quintain.tasks.images.data.split import Mean, Std
from quintain.tasks.images.victims.layers import normalised
from quintain.tasks.images.victims.pt2 import load_program
from quintain.tasks.images.victims.selection import OutputKey, Selected, choose_output, outputs_of
from quintain.tasks.images.victims.victim import Deployed, Network, Victim


class Exported(Victim, name="export"):
    """A `torch.export` file (.pt2) of a model that takes one NCHW batch. The batch size may be fixed."""

    path: Files
    """The file."""
    mean: Mean = None
    """What the model expects to have been subtracted from pixels in [0, 1]."""
    std: Std = None
    """What it expects them to have been divided by after that."""
    output: Literal["auto", "logits", "probabilities"] = "auto"
    """What the model returns."""
    output_key: OutputKey = None
    """Where the scores are if it returns several tensors: a place in a tuple, or a key."""

    def deploy(self, planner: Planner, data: ImageData, seed: int) -> Deployed:
        program = load_program(planner.fetch(self.path))
        images = _input(program)
        frame = data.frame(planner, "test")
        sizes = zip(("channels", "height", "width"), images.shape[1:], strict=True)
        fixed = {key: size for key, size in sizes if isinstance(size, int)}
        if fixed.get("channels", 3) not in (1, 3):
            raise QuintainError(f"The exported model takes the shape {tuple(images.shape)}, which is not NCHW.")
        frame, module = frame.replace(**fixed), _module(program, "cpu", self.mean, self.std)
        try:
            outputs = outputs_of(module, np.full((2, *frame.shape), 0.5, np.float32))
        except (RuntimeError, AssertionError) as error:
            raise QuintainError(f"On images of shape {frame.shape} it raised {error!r}. See `data.size`.") from error
        path = choose_output(module, outputs, self.output_key, planner, data, frame)
        network = ExportedNetwork(path=self.path, mean=self.mean, std=self.std, optimize=False)
        return Deployed(
            network=Selected(network=network, path=path, optimize=False) if path else network,
            frame=frame,
            classes=data.classes_of(planner, None, lambda: max(2, int(outputs[path].shape[1]))),
            weights=sum(tensor.numel() for tensor in program.state_dict.values()),
            output=self.output,
            own_scaling=True,
        )


def _input(program: Any) -> Any:
    """A stand-in, with its shape, for the program's one input."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    inputs = [values.get(name) for name in program.graph_signature.user_inputs]
    if len(inputs) != 1 or getattr(inputs[0], "ndim", 0) != 4:
        raise QuintainError("The exported model must take one batch of images.")
    return inputs[0]


def _module(program: Any, device: str, mean: Mean, std: Std) -> nn.Module:
    from torch.export.passes import move_to_device_pass

    return normalised(_Program(move_to_device_pass(program, device)), mean, std)


class ExportedNetwork(Network, name="export"):
    path: Files
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None

    def build(self, context: Context) -> nn.Module:
        return _module(load_program(context.fetch(self.path)), context.device, self.mean, self.std)


class _Program(nn.Module):
    """Feeds a program batches of a size that it was exported for, in evaluation mode."""

    def __init__(self, program: Any) -> None:
        super().__init__()
        images = _input(program)
        batch, self.dtype = images.shape[0], images.dtype
        self.fewest = self.most = batch
        if not isinstance(batch, int):
            span = program.range_constraints[batch.node.expr]
            self.fewest, self.most = int(span.lower), int(min(span.upper, 2**20))
        self.keyword = next(iter(program.call_spec.in_spec.child(1).context), None)
        self.graph = program.module()
        self.exported_in_training = _leave_training(self.graph)

    def train(self, mode: bool = True) -> Self:
        return self  # An exported module refuses the call.

    def forward(self, x: Tensor) -> Any:
        answers = []
        for part in x.to(self.dtype).split(self.most):
            padded = torch.cat([part, part[-1:].expand(max(0, self.fewest - len(part)), -1, -1, -1)])
            answer = self.graph(**{self.keyword: padded}) if self.keyword else self.graph(padded)
            answers.append(answer)
        return torch.utils._pytree.tree_map(lambda *parts: _joined(parts, len(x)), *answers)


def _joined(parts: tuple[Any, ...], rows: int) -> Tensor | None:
    """One output for all the batches. Only the last is padded."""
    return torch.cat(parts)[:rows] if getattr(parts[0], "ndim", 0) else None


def _leave_training(module: Any) -> bool:
    """Switch off the dropout and batch statistics that an export in training mode bakes in, if there are any."""
    changed = False
    for node in module.graph.nodes:
        names = [argument.name for argument in getattr(getattr(node.target, "_schema", None), "arguments", ())]
        given = dict(zip(names, node.args, strict=False))
        for key in ("train", "training"):
            if given.get(key) is True and given.get("running_mean", True) is not None:
                node.update_arg(names.index(key), False)
                changed = True
    module.recompile()
    return changed
