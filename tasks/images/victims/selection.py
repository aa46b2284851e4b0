"""Choosing which of a user's model's outputs are its scores, at planning."""

import contextlib
import sys
from typing import Annotated, Any

import torch
from pydantic import Field
from scipy import special
from torch import nn

from quintain.core.campaign import Planner
from quintain.core.errors import QuintainError, suggest
from quintain.core.steps import Array, Context
from quintain.tasks.images.data.section import ImageData, spread_rows
from quintain.tasks.images.data.split import Frame
from quintain.tasks.images.victims.outputs import Path, Select, candidates, is_called_logits, key_of
from quintain.tasks.images.victims.victim import Network
from quintain.tasks.nn.seeding import seeded

OutputKey = Annotated[str, Field(coerce_numbers_to_str=True)] | None

_TRIED_ROWS, _BATCH = 32, 8


class Selected(Network, name="selected"):
    """A network, answering with one of its outputs."""

    network: Network
    path: Path

    def build(self, context: Context) -> nn.Module:
        return Select(self.network.build(context), self.path)


def outputs_of(module: nn.Module, images: Array) -> dict[Path, Array]:
    """All that may be the module's scores, for some images."""
    like: Any = next((weight for weight in module.parameters() if weight.is_floating_point()), torch.zeros(()))
    # A compiled module would take longer to compile than the whole plan.
    eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()
    with seeded(0), torch.no_grad(), eager:
        parts = [candidates(module.eval()(x.to(like)), len(x)) for x in torch.tensor(images).split(_BATCH)]
    return {path: torch.cat([part[path] for part in parts]).double().cpu().numpy() for path in parts[0]}


def choose_output(
    module: nn.Module, outputs: dict[Path, Array], key: str | None, planner: Planner, data: ImageData, frame: Frame
) -> Path:
    """The output that `key` names, or else the only one, or that called logits, or that which classifies the data."""
    paths = {key_of(path): path for path in outputs}
    if key is not None:
        if key not in paths:
            raise QuintainError(f"The model returns no scores under '{key}'. {suggest(key, filter(None, paths))}")
        return paths[key]
    first = next(iter(outputs))
    if len(outputs) == 1 or is_called_logits(first):
        return first
    listed = ", ".join(f"'{key_of(path)}' ({scores.shape[1]} wide)" for path, scores in outputs.items())
    correct = {} if data.multi_label else _correct(module, planner, data, frame)
    if not correct:
        raise QuintainError(f"The model returns {listed}. Set `output_key` to the one that holds its scores.")
    # Features are mostly wider than logits, and an auxiliary head follows the main one. Chance must not overrule that.
    chosen = min(correct, key=lambda path: max(2, outputs[path].shape[1]))
    best = max(correct, key=lambda path: correct[path].sum())
    gained, lost = int((correct[best] & ~correct[chosen]).sum()), int((correct[chosen] & ~correct[best]).sum())
    if gained and special.bdtr(lost, gained + lost, 0.5) < 0.05:  # McNemar's exact test
        chosen = best
    planner.note(f"The model returns {listed}; '{key_of(chosen)}' is taken as its scores. See `output_key`.")
    return chosen


def _correct(module: nn.Module, planner: Planner, data: ImageData, frame: Frame) -> dict[Path, Array]:
    """For each output that has a column for every class, which of some test images it classifies correctly."""
    rows = spread_rows(len(data.reader(planner, "test").labels), _TRIED_ROWS)
    images, _ = data.split(planner, "test", frame, None, rows).load(planner, rows)
    found = {}
    for path, scores in outputs_of(module, images).items():
        width = max(2, scores.shape[1])
        with contextlib.suppress(QuintainError):
            classes = data.classes_of(planner, None, width.__int__)
            labels = data.split(planner, "test", frame, classes, ()).labels(planner)
            if labels.max() < width:
                threshold = 0.5 if scores.min() >= 0 and scores.max() <= 1 else 0
                found[path] = (scores.argmax(1) if scores.shape[1] > 1 else scores[:, 0] > threshold) == labels[rows]
    return found
