"""Draws that start from the best text so far, guided by the margins of the texts that the victim has read.

On a deep victim such as BERT, the gradient says almost nothing of what a whole substitution does. The margins do.
"""

import numpy as np

from quintain.core.steps import Array
from quintain.tasks.text.candidates import SLOTS, first_valid, substitutes
from quintain.tasks.text.edits import Edits, apply, codes_of
from quintain.tasks.text.sample import Sample

_REMEMBERED = 64
_GUIDANCE = 2
"""Nats of preference for a gain of one standard deviation of the margins."""
_OWN, _OFFSET, _NOISE = 0.5, 10, 0.3
"""The prior variances of a substitute's own gain, of the mean margin and of the residual. A position's is 1."""
_JITTER = 0.3
"""The deviation of the noise on the gains by which edits are taken out."""
_DROPPED = 2
"""Nats against putting back an edit that was just taken out."""


class Refiner:
    """One text's queries so far, and the next to try."""

    def __init__(self, sample: Sample, codes: Array) -> None:
        self._sample, self._codes = sample, codes
        self._tried = np.zeros(codes.shape)
        self._read: list[tuple[float, Array]] = []
        """The lowest margins, lowest first, each with its text's slot at every position."""

    def record(self, edits: Edits, margin: float) -> None:
        slots = (codes_of(apply(self._sample.text, edits))[:, None] == self._codes).argmax(axis=1)
        self._tried[slots > 0, slots[slots > 0]] += 1
        self._read = sorted([*self._read, (margin, slots)], key=lambda each: each[0])[:_REMEMBERED]

    def propose(self, prior: Array) -> Edits:
        """The best text with up to half its edits, the least useful, taken out, and new ones drawn up to the cap.

        `prior` holds the denoiser's logits. The draw prefers what promises a gain and what has seldom been tried.
        """
        rng, gains = self._sample.rng, self.gains()
        worn = self._tried + np.log1p(self._tried.sum(axis=1, keepdims=True))
        scores = prior - prior[:, :1] + _GUIDANCE * gains - worn + rng.gumbel(size=prior.shape)
        scores[~substitutes(self._codes)] = -np.inf
        if self._read:
            best = self._read[0][1]
            edited = np.flatnonzero(best)
            edited = edited[np.argsort(gains[edited, best[edited]] + _JITTER * rng.normal(size=len(edited)))]
            dropped, kept = np.split(edited, [1 + rng.integers(-(-len(edited) // 2))])
            scores[dropped, best[dropped]] -= _DROPPED
            scores[kept, best[kept]] = np.inf
        leads = scores.max(axis=1)
        positions = np.argsort(-leads, kind="stable")[: np.count_nonzero(leads > -np.inf)]
        return first_valid(self._sample, self._codes, positions.tolist(), scores.argmax(axis=1))

    def gains(self) -> Array:
        """How far each substitution lowers the margin, in standard deviations of the margins.

        A ridge regression in its dual form. A gain is a part for the position and a part for the substitute.
        """
        gains = np.zeros(self._codes.shape)
        if len(self._read) < 2:
            return gains
        margins, slots = map(np.array, zip(*self._read, strict=True))
        texts, positions = np.nonzero(slots)
        edits, which = np.unique(positions * SLOTS + slots[texts, positions], return_inverse=True)
        edited, chosen = (slots > 0).astype(float), np.zeros((len(slots), len(edits)))
        chosen[texts, which] = 1
        kernel = edited @ edited.T + _OWN * chosen @ chosen.T + _OFFSET + _NOISE * np.eye(len(slots))
        weights = np.linalg.solve(kernel, (margins.mean() - margins) / (margins.std() + 1e-6))
        gains.flat[edits] = _OWN * weights @ chosen
        return gains + (weights @ edited)[:, None]  # type: ignore[no-any-return]
