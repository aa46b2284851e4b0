"""The system under attack: a victim behind its defense."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from torch import Tensor

from quintain.core import seeds
from quintain.core.spec import Spec
from quintain.core.steps import Array, Context, Ref
from quintain.tasks.blackbox.harness.losses import log_softmax
from quintain.tasks.images.defense import Defense
from quintain.tasks.images.victims.victim import Network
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


class System:
    def __init__(
        self, context: Context, network: Network, findings: Findings, defense: Defense, edits: bool = False
    ) -> None:
        """`edits` says that most queries will differ from an earlier one in a small window."""
        self.context, self.network, self.findings, self.defense = context, network, findings, defense
        self.random = findings.random or defense.randomises_labels
        """Whether one input can get two labels."""
        forward = context.forward(network)

        def victim(original: bool) -> Callable[[Array, Array], Array]:
            def score(x: Array, row_seeds: Array) -> Array:
                own = seeds.mix(row_seeds, 2**32) if findings.random else None
                return forward(x, own, output=findings.output, original=original, edits=edits)

            return defense.wrap(score, context)

        self._scorers = {original: victim(original) for original in (False, True)}

    def scores(self, x: Array, row_seeds: Array, original: bool = False) -> tuple[Array, dict[int, str]]:
        """Log-probabilities (N, classes), and why any rows have none. Those rows hold zeros."""
        scorer, blank = self._scorers[original], np.zeros((1, self.findings.classes))
        with np.errstate(all="ignore"):
            parts, faults = bisect_faults(lambda rows: log_softmax(scorer(x[rows], row_seeds[rows])), blank, len(x))
        scores = np.concatenate(parts)
        if np.isfinite(scores).all():
            return scores, faults
        broken = np.isnan(scores).any(axis=1)
        scores[broken] = 0
        # A masked class has the logit −inf, which is an answer and not a fault.
        faults |= dict.fromkeys(np.flatnonzero(broken).tolist(), NOT_FINITE)
        return np.maximum(scores, np.finfo(np.float32).min), faults

    def differentiable(self, through_defense: bool) -> Callable[[Tensor], Tensor]:
        """The victim's logits as a torch function, with or without the defense's stand-in around it."""
        classifier: Any = self.context.load(self.network)

        def victim(x: Tensor) -> Tensor:
            return classifier.differentiable(x, self.findings.output)  # type: ignore[no-any-return]

        return self.defense.differentiable(victim, self.context) if through_defense else victim
