"""The system under attack: a victim behind its defense."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from quintain.core import seeds
from quintain.core.batching import Batcher
from quintain.core.errors import QuintainError
from quintain.core.spec import Spec
from quintain.core.steps import Array, Context, Ref
from quintain.tasks.blackbox.harness.losses import FLOOR
from quintain.tasks.images.defense import Defense, TensorScorer
from quintain.tasks.images.victims.victim import Network
from quintain.tasks.nn.devices import to_device
from quintain.tasks.nn.forward import joined, tensor_forward
from quintain.tasks.querying.faults import NOT_FINITE, bisect_faults


class Findings(Spec):
    classes: int
    output: Literal["logits", "probabilities"]
    random: bool
    """Whether the victim has randomness of its own."""
    mended: tuple[str, ...] = ()

    @staticmethod
    def read(context: Context, check: Ref) -> "Findings":
        return Findings.model_validate_json(context.data(check, "findings"))


def fools(labels: Array, goals: Array | int, targeted: bool) -> Array:
    """Whether each label is a success for the attacker. `goals` holds the class to leave or, if targeted, to reach."""
    return (labels == goals) == targeted  # type: ignore[no-any-return]


class System:
    def __init__(
        self, context: Context, network: Network, findings: Findings, defense: Defense, edits: bool = False
    ) -> None:
        """`edits` says that most queries will differ from an earlier one in a small window."""
        self.context, self.network, self.findings, self.defense = context, network, findings, defense
        self.random = findings.random or defense.randomises_labels
        """Whether one input can get two labels."""
        self.edits, self.remote = edits, not isinstance(context.forward(network), Batcher)
        """Whether the model is in another process."""
        forward = tensor_forward(context, network)

        def victim(original: bool) -> TensorScorer:
            def score(x: Tensor, row_seeds: Array) -> Tensor:
                own = seeds.mix(row_seeds, 2**32) if findings.random else None
                return forward(x, own, output=findings.output, original=original, edits=edits)

            return defense.around(score, context)

        self._scorers = {original: victim(original) for original in (False, True)}
        self._blank = torch.zeros(1, findings.classes, dtype=torch.float64, device=context.device)

    def answer(self, x: Tensor, row_seeds: Array, original: bool = False) -> tuple[Tensor, Array, dict[int, str]]:
        """Log-probabilities (N, classes) on the device, the labels, and why any rows have no answer."""
        scorer, version = self._scorers[original], x._version
        with torch.no_grad():
            parts, faults = bisect_faults(lambda rows: scorer(x[rows], row_seeds[rows]), self._blank, len(x))
        if x._version != version:
            raise QuintainError(f"The defense {self.defense.title} changes its input in place. Work on a copy.")
        scores = joined(parts).double().log_softmax(1)
        top, found = scores.max(1)
        labels = found.masked_fill_(top.isnan(), -1).cpu().numpy()
        if labels.min() < 0:
            faults |= dict.fromkeys(np.flatnonzero(labels < 0).tolist(), NOT_FINITE)
            scores, labels = scores.nan_to_num(), labels.clip(0)
        return scores.clamp_min_(FLOOR), labels, faults  # A masked class has the logit −inf, which is no fault.

    def scores(self, x: Array, row_seeds: Array, original: bool = False) -> tuple[Array, dict[int, str]]:
        """`answer` for arrays, without the labels."""
        scores, _, faults = self.answer(
            to_device(np.require(x, np.float32, ["C", "W"]), self.context.device), row_seeds, original
        )
        return scores.cpu().numpy(), faults

    def differentiable(self, through_defense: bool) -> Callable[[Tensor], Tensor]:
        """The victim's logits as a torch function, with or without the defense's stand-in around it."""
        classifier: Any = self.context.load(self.network)

        def victim(x: Tensor) -> Tensor:
            return classifier.differentiable(x, self.findings.output)  # type: ignore[no-any-return]

        return self.defense.differentiable(victim, self.context) if through_defense else victim
