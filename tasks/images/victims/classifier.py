"""A torch classifier in memory."""

import contextlib
import math
import zlib
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, fx, nn

from quintain.core.errors import QuintainError
from quintain.core.steps import Array
from quintain.tasks.images.victims.noise import row_noise
from quintain.tasks.images.victims.outputs import scores_in
from quintain.tasks.nn.accelerate.cuda_graphs import Graphed
from quintain.tasks.nn.accelerate.fusion import Unfusable, Untraced, fuse
from quintain.tasks.nn.accelerate.patching import LANES, Patcher
from quintain.tasks.nn.devices import to_device
from quintain.tasks.nn.forward import joined
from quintain.tasks.nn.seeding import seeded

Shortcut = Literal["bf16", "cuda-graphs"]
Optimize = bool | Shortcut | tuple[Shortcut, ...]

_PATCHED = "edits recomputed locally"
_FEWEST_ROWS = 8
_CLOSE_CALL = 0.05
"""In bf16, a row whose two best scores are nearer than this share of its largest is answered again in full."""


def rows_per_call(values: int, device: str) -> int:
    """How many images of this many values suit one call: what a CPU's cache holds, or what keeps a GPU busy."""
    return max(_FEWEST_ROWS, min(128, 2**19 // values) if device == "cpu" else 2**25 // values)


class Classifier:
    """Answers queries with a fused copy of a module, and the judge and gradients with the module itself."""

    takes_tensors = True

    def __init__(self, module: nn.Module, device: str, optimize: Optimize) -> None:
        self.was_training = any(map(_in_training, module.modules()))
        self.module = module.to(device).eval()
        for weight in module.parameters():  # TorchScript refuses the call on the whole module.
            weight.requires_grad_(False)
        self.device = device
        self.notes: list[str] = []
        tensors = [*module.parameters(), *module.buffers()]
        copies = 1 if not optimize else 3 if device == "cpu" else 2
        self.nbytes = self._weight_bytes = copies * sum(tensor.nbytes for tensor in tensors)
        self._dtype = next((tensor.dtype for tensor in module.parameters()), torch.float32)
        self._fused: nn.Module | None = None
        self._to_fuse = bool(optimize)
        self._shortcuts = () if isinstance(optimize, bool) else (optimize,) if isinstance(optimize, str) else optimize
        self._fused_dtype = torch.bfloat16 if "bf16" in self._shortcuts else self._dtype
        self._patcher: Patcher | None = None
        self._to_patch = device == "cpu"
        self._same_gradient: bool | None = None
        self._convolves = any(tensor.ndim > 2 for tensor in module.parameters())
        self._copies = True
        """Whether the fused copy needs an input of its own, to change it or to have it channels-last."""

    def batch_size(self, inputs: Array) -> int:
        values = math.prod(inputs.shape[1:])
        if not self._copies:
            return max(_FEWEST_ROWS, min(4096, 2**25 // values))
        return max(rows_per_call(values, self.device), min(LANES, 2**20 // values))  # Local edits need little cache.

    def logits(self, x: Tensor, output: str = "logits", fused: bool = False) -> Tensor:
        """(N, classes) logits, whatever form the module answers in."""
        if fused and self._fused and not self._copies:
            answer = self._fused(x.to(self._fused_dtype))
        elif fused and self._fused:
            answer = self._fused(x.to(self._fused_dtype, memory_format=torch.channels_last, copy=True))
        else:
            answer = self.module(x.to(self._dtype, copy=True))  # A module may change its input in place.
        return self._read(answer, x, output)

    @staticmethod
    def _read(answer: Any, x: Tensor, output: str) -> Tensor:
        scores = scores_in(answer, len(x)).to(x.device, torch.float64)
        return scores if output == "raw" else as_logits(scores, output, scores.shape[1])

    def differentiable(self, x: Tensor, output: str = "logits") -> Tensor:
        """Logits to descend: the fused copy's if its gradient agrees too. Tracing drops a custom backward pass."""
        if self._same_gradient is None:
            with seeded(0), torch.enable_grad():
                probe = torch.rand(2, *x.shape[1:]).to(x.device).requires_grad_()
                self(probe.detach().cpu().numpy())  # The first query fuses the module.
                self._same_gradient = False
                if self._fused:
                    # Autograd refuses a module that has no gradient.
                    with contextlib.suppress(RuntimeError):
                        totals = [self.logits(probe, output, fused).square().sum() for fused in (False, True)]
                        own, twin = (torch.autograd.grad(total, probe)[0] for total in totals)
                        self._same_gradient = bool((own - twin).norm() < 1e-2 * own.norm())
        return self.logits(x, output, self._same_gradient)

    def __call__(self, inputs: Array | Tensor, seeds: Array | None = None, **arguments: Any) -> Any:
        """Arguments: `output`, the module's form of answer; `original`, to bypass the fused copy; and `edits`, to
        say that each row is likely to be a small edit of an earlier one. A tensor is answered with one, on the device.
        """
        fused, output = seeds is None and not arguments.get("original"), arguments.get("output", "logits")
        x = inputs if isinstance(inputs, Tensor) else to_device(np.require(inputs, np.float32, ["C", "W"]), self.device)
        if fused and self._to_fuse:
            self._fuse(x)
        if self._patcher and not fused:
            self._patcher.forget()  # The judge opens every shard, so no shard's last bits depend on an earlier one.
        with torch.no_grad():
            answer = self._patched(x) if fused and arguments.get("edits") else None
            logits = self._whole(x, seeds, output, fused) if answer is None else self._read(answer, x, output)
            if fused and self._fused and self._fused_dtype != self._dtype and logits.shape[1] > 1:
                best = logits.topk(2).values
                close = best[:, 0] - best[:, 1] < _CLOSE_CALL * logits.abs().amax(1).clamp(1, 20)
                if close.any():  # Otherwise an attack would stop at successes that the judge then denies.
                    logits[close] = self.logits(x[close], output)
            return logits if x is inputs else logits.cpu().numpy()

    def _whole(self, x: Tensor, seeds: Array | None, output: str, fused: bool) -> Tensor:
        # On a CPU, activations that outgrow the cache cost more than a larger batch saves.
        parts = -(-len(x) // max(_FEWEST_ROWS, 2**17 // x[0].numel())) if x.is_cpu and self._convolves else 1
        if seeds is None:
            return joined([self.logits(part, output, fused) for part in x.tensor_split(parts)])
        answers = []
        for part, own in zip(x.tensor_split(parts), np.array_split(seeds, parts), strict=True):
            with row_noise(own), seeded(zlib.crc32(own.tobytes())):
                answers.append(self.logits(part, output))
        return torch.cat(answers)

    def _fuse(self, x: Tensor) -> None:
        self._to_fuse = False
        try:
            self._fused = fuse(self.module, x.to(self._dtype))
        except Unfusable as reason:
            self.notes.append(f"not fused: {reason}")
            return
        if isinstance(self._fused, Untraced):
            self._fused_dtype = self._dtype
            self.notes += [f"not fused: {self._fused.reason}", "packed"]
            return
        self._copies = self._convolves or _changes_input(self._fused, x.to(self._dtype))
        self._fused.to(self._fused_dtype)
        self.notes += ["fused", *["bf16"] * ("bf16" in self._shortcuts)]
        if "cuda-graphs" in self._shortcuts and x.is_cuda:
            self._fused = Graphed(self._fused)
            self.notes.append("CUDA graphs")

    def _patched(self, x: Tensor) -> Tensor | None:
        if self._to_patch and isinstance(self._fused, fx.GraphModule):
            self._to_patch = False
            with contextlib.suppress(Exception):  # Its trial run is of a stranger's code, which can raise anything.
                self._patcher = Patcher(self._fused, x.to(self._fused_dtype))
        if not self._patcher or len(x) < self._patcher.fewest:
            return None
        if _PATCHED not in self.notes:
            self.notes.append(_PATCHED)
        answer: Tensor | None = self._patcher(x.numpy())
        self.nbytes = self._weight_bytes + self._patcher.nbytes
        return answer


def _changes_input(traced: nn.Module, like: Tensor) -> bool:
    """A traced module has no branches, so one call tells."""
    probe = torch.linspace(0, 1, like[0].numel(), dtype=like.dtype, device=like.device).view_as(like[:1])
    given = probe.clone()
    with torch.no_grad():
        traced(given)
    return given._version > 0 or not torch.equal(given, probe)


def _in_training(part: nn.Module) -> bool:
    modal = isinstance(part, nn.modules.batchnorm._BatchNorm | nn.modules.dropout._DropoutNd)
    return (modal and part.training) or getattr(part, "exported_in_training", False)


def as_logits(scores: Tensor, output: str, columns: int) -> Tensor:
    """Logits from float64 logits or probabilities. One column is the score of class 1 against class 0."""
    if columns == 1:
        scores = torch.cat([1 - scores if output == "probabilities" else torch.zeros_like(scores), scores], 1)
    return scores.clamp_min(1e-300).log() if output == "probabilities" else scores


def read_output(module: nn.Module, raw: Array) -> Literal["logits", "probabilities"]:
    """What form the module answers in, judged from some of its answers."""
    if raw.min() < 0 or raw.max() > 1:
        return "logits"
    if raw.shape[1] > 1:
        return "probabilities" if np.allclose(raw.sum(axis=1), 1, atol=1e-2) else "logits"
    if isinstance(list(module.modules())[-1], nn.Sigmoid):
        return "probabilities"
    raise QuintainError(
        "The victim's one output stays in [0, 1], so it may be a logit or a probability. "
        "Set its `output` to `logits` or `probabilities`."
    )
