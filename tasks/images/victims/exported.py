"""Models saved by `torch.export.save`."""

from typing import Any, Literal, Self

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

    def deploy(self, planner: Planner, data: ImageData, seed: int) -> Deployed:
        program = load_program(planner.fetch(self.path))
        images, scores = _ends(program)
        frame = data.frame(planner, "test")
        sizes = zip(("channels", "height", "width"), images.shape[1:], strict=True)
        fixed = {key: size for key, size in sizes if isinstance(size, int)}
        if fixed.get("channels", 3) not in (1, 3):
            raise QuintainError(f"The exported model takes the shape {tuple(images.shape)}, which is not NCHW.")
        return Deployed(
            network=ExportedNetwork(path=self.path, mean=self.mean, std=self.std, optimize=False),
            frame=frame.replace(**fixed),
            classes=data.classes_of(planner, None, lambda: max(2, int(scores.shape[1:].numel()))),
            weights=sum(tensor.numel() for tensor in program.state_dict.values()),
            output=self.output,
            own_scaling=True,
        )


def _ends(program: Any) -> tuple[Any, Any]:
    """Stand-ins, with shapes, for the program's one input and one output."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    signature = program.graph_signature
    inputs, outputs = (
        [values.get(name) for name in names] for names in (signature.user_inputs, signature.user_outputs)
    )
    if len(inputs) != 1 or len(outputs) != 1 or getattr(inputs[0], "ndim", 0) != 4:
        raise QuintainError("The exported model must take one batch of images and return one tensor of scores.")
    return inputs[0], outputs[0]


class ExportedNetwork(Network, name="export"):
    path: Files
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None

    def build(self, context: Context) -> nn.Module:
        from torch.export.passes import move_to_device_pass

        program = move_to_device_pass(load_program(context.fetch(self.path)), context.device)
        return normalised(_Program(program), self.mean, self.std)


class _Program(nn.Module):
    """Feeds a program batches of a size that it was exported for, in evaluation mode."""

    def __init__(self, program: Any) -> None:
        super().__init__()
        images = _ends(program)[0]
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

    def forward(self, x: Tensor) -> Tensor:
        answers = []
        for part in x.to(self.dtype).split(self.most):
            padded = torch.cat([part, part[-1:].expand(max(0, self.fewest - len(part)), -1, -1, -1)])
            answer = self.graph(**{self.keyword: padded}) if self.keyword else self.graph(padded)
            answers.append(torch.utils._pytree.tree_leaves(answer)[0][: len(part)])
        return torch.cat(answers)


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
