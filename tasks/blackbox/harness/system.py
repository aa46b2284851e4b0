"""The system under attack: a victim behind its defense."""

import functools
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from quintain.core import seeds
from quintain.core.batching import Batcher
from quintain.core.errors import QuintainError
from quintain.core.spec import Spec
from quintain.core.steps import Array, Context, Ref
from quintain.tasks.blackbox.detection import DetectionDefense
from quintain.tasks.blackbox.harness.losses import FLOOR
from quintain.tasks.blackbox.harness.rejection import REJECTED, detector_scores, split_reject
from quintain.tasks.images.defense import Defense, Differentiable
from quintain.tasks.images.victims.victim import Network
from quintain.tasks.nn.devices import to_device
from quintain.tasks.nn.forward import joined, tensor_forward
from quintain.tasks.nn.replay import Replay
from quintain.tasks.querying.faults import NOT_FINITE, bisect_faults

_UNANSWERED = -2
_CERTAIN = 1e4
"""A lead in logits that stands for any greater one, infinity included."""


class Findings(Spec):
    classes: int
    output: Literal["logits", "probabilities"]
    random: bool
    """Whether the victim has randomness of its own."""
    mended: tuple[str, ...] = ()
    reject: int | None = None
    """The victim's output that stands for rejection. It is not among the `classes`."""
    thresholds: tuple[float, ...] = ()
    """Those of the defense's detectors."""

    @staticmethod
    def read(context: Context, check: Ref) -> "Findings":
        return Findings.model_validate_json(context.data(check, "findings"))


def fools(labels: Array, goals: Array | int, targeted: bool) -> Array:
    """Whether each label is a success for the attacker. `goals` holds the class to leave or, if targeted, to reach."""
    return ((labels == goals) == targeted) & (labels != REJECTED)  # type: ignore[no-any-return]


class System:
    full_strength = False
    """Whether no answer is a success, so that an attack uses all its steps. A surrogate is such a system."""

    def __init__(
        self, context: Context, network: Network, findings: Findings, defense: Defense, edits: bool = False
    ) -> None:
        """`edits` says that most queries will differ from an earlier one in a small window."""
        self.context, self.network, self.findings, self.defense = context, network, findings, defense
        self.random = findings.random or defense.randomises_labels
        """Whether one input can get two labels."""
        self.edits, self.remote = edits, not isinstance(context.forward(network), Batcher)
        """Whether the model is in another process."""
        self.detectors = defense.parts(DetectionDefense)
        self.rejects_by_output = findings.reject is not None
        """Whether one output stands for rejection. A defense that adds such an output shows so by its first answer."""
        self._forward = tensor_forward(context, network)
        self._scorers = {
            original: defense.around(functools.partial(self._victim, original=original), context)
            for original in (False, True)
        }
        blank = torch.zeros(1, findings.classes, dtype=torch.float64, device=context.device)
        self._blank: tuple[Tensor, Tensor | None] = blank, None

    @property
    def rejects(self) -> bool:
        """Whether it can turn an input away."""
        return self.rejects_by_output or bool(self.detectors)

    def _victim(self, x: Tensor, row_seeds: Array, original: bool) -> Tensor:
        own = seeds.mix(row_seeds, 2**32) if self.findings.random else None
        return self._forward(x, own, output=self.findings.output, original=original, edits=self.edits)

    def split(self, outputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """The classes' logits, and the lead of any output that rejects."""
        return split_reject(
            outputs, self.findings.classes, -1 if self.findings.reject is None else self.findings.reject
        )

    def detect(self, x: Tensor, row_seeds: Array, original: bool = False) -> Tensor:
        """Each detector's score, (N, detectors)."""

        def victim(images: Tensor) -> Tensor:
            return self.split(self._victim(images, np.resize(row_seeds, len(images)), original))[0]

        def load(network: Network) -> Differentiable:
            forward = tensor_forward(self.context, network)
            return lambda images: forward(images, None, output="raw", original=original)

        return detector_scores(self.detectors, victim, load, x)

    def _ask(self, x: Tensor, row_seeds: Array, original: bool) -> tuple[Tensor, Tensor | None]:
        """Log-probabilities, which leave out that of an output that rejects, and whether each row is rejected."""
        logits, excess = self.split(self._scorers[original](x, row_seeds))
        scores = logits.double().log_softmax(1)
        if excess is not None:
            self.rejects_by_output = True
            scores -= functional.softplus(scores.amax(1) + excess.clamp(max=_CERTAIN), threshold=40)[:, None]
        if self.detectors:
            excess = self.excess(self.detect(x, row_seeds, original), excess)
        if excess is None:
            return scores, None
        # A detector that fails must pass neither for an acceptance nor for a rejection.
        return scores.masked_fill(excess.isnan()[:, None], torch.nan), excess > 0

    def excess(self, scores: Tensor, lead: Tensor | None) -> Tensor:
        """How far the detectors' scores, or the lead of an output that rejects, are beyond what is accepted."""
        excess = (scores - scores.new_tensor(self.findings.thresholds)).amax(1)
        return excess if lead is None else torch.maximum(excess, lead)

    def answer(self, x: Tensor, row_seeds: Array, original: bool = False) -> tuple[Tensor, Array, dict[int, str]]:
        """Log-probabilities (N, classes) on the device, the labels or `REJECTED`, and why any rows have no answer."""
        version = x._version
        with torch.no_grad():
            parts, faults = bisect_faults(
                lambda rows: self._ask(x[rows], row_seeds[rows], original), self._blank, len(x)
            )
        if x._version != version:
            raise QuintainError(f"The defense {self.defense.title} changes its input in place. Work on a copy.")
        scores = joined([part for part, _ in parts])
        top, found = scores.max(1)
        if self.rejects:
            rejected = [
                part.new_zeros(len(part), dtype=torch.bool) if flags is None else flags for part, flags in parts
            ]
            found.masked_fill_(joined(rejected), REJECTED)
        labels = found.masked_fill_(top.isnan(), _UNANSWERED).cpu().numpy()
        if labels.min() == _UNANSWERED:
            faults |= dict.fromkeys(np.flatnonzero(labels == _UNANSWERED).tolist(), NOT_FINITE)
            scores, labels = scores.nan_to_num(), np.where(labels == _UNANSWERED, 0, labels)
        return scores.clamp_min_(FLOOR), labels, faults  # A masked class has the logit −inf, which is no fault.

    def scores(self, x: Array, row_seeds: Array, original: bool = False) -> tuple[Array, dict[int, str]]:
        """`answer` for arrays, without the labels."""
        scores, _, faults = self.answer(
            to_device(np.require(x, np.float32, ["C", "W"]), self.context.device), row_seeds, original
        )
        return scores.cpu().numpy(), faults

    def differentiable(self, through_defense: bool) -> Differentiable:
        """The victim's logits as a torch function, with or without the defense's stand-in around it."""
        outputs = self.outputs(through_defense)
        return lambda x: self.split(outputs(x))[0]

    def outputs(self, through_defense: bool) -> Differentiable:
        """`differentiable`, with any output that rejects."""
        victim = functools.partial(self.context.load(self.network).differentiable, output=self.findings.output)
        return self.defense.differentiable(victim, self.context) if through_defense else victim

    def replayed(self) -> tuple[Differentiable, Replay]:
        """`differentiable` with straight-through derivatives, and the replay that gives them."""
        victim = functools.partial(self.context.load(self.network).logits, output=self.findings.output)
        if self.defense.has_stand_in:
            replay = Replay(victim)
            outputs = self.defense.differentiable(replay, self.context)
        else:
            outputs = replay = Replay(self.defended(victim))
        return lambda x: self.split(outputs(x))[0], replay

    def defended(self, victim: Differentiable) -> Differentiable:
        """The defense's own code around a function, with fresh noise in each call."""
        scorer = self.defense.around(lambda x, _: victim(x), self.context)
        return lambda x: scorer(x, np.random.randint(2**63, size=len(x), dtype=np.uint64))
