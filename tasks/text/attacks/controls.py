"""Controls with DiffuAdv's candidates and cap: one that knows nothing, and one that only follows the gradient."""

import numpy as np
from pydantic import Field

from quintain.core.steps import Array, Context
from quintain.tasks.text.attack import Attack, QueryAttack, Search
from quintain.tasks.text.candidates import blend_of, candidate_codes, first_valid, substitutes
from quintain.tasks.text.edits import Edits
from quintain.tasks.text.meter import Meter
from quintain.tasks.text.sample import Sample


class NoAttack(Attack, name="none"):
    """Leave every text as it is, to measure a victim or a defense alone."""

    def craft(self, meter: Meter, context: Context) -> dict[int, Edits]:
        return {}


class RandomSubstitution(QueryAttack, name="random-substitution"):
    """Random look-alikes and homophones at random positions, up to the cap, drawn again until one text succeeds."""

    chinese_only = True

    draws: int = Field(329, ge=1)
    """Texts to try. The default is the most calls that `diffuadv` can make at its defaults."""

    def search(self, sample: Sample, budget: int) -> Search:
        codes = candidate_codes(sample)
        filled = substitutes(codes)
        positions = np.flatnonzero(filled.any(axis=1))
        for _ in range(self.draws if len(positions) else 0):
            slots = (sample.rng.random(codes.shape) + filled).argmax(axis=1)
            yield [first_valid(sample, codes, sample.rng.permutation(positions).tolist(), slots)]


class GreedyGradient(Attack, name="greedy-gradient"):
    """Make the substitution with the largest first-order gain, take the gradient again, and so on up to the cap.

    HotFlip with a beam of one: Ebrahimi et al., "HotFlip: White-Box Adversarial Examples for Text Classification"
    (2018).
    """

    chinese_only = True

    @property
    def gradients(self) -> bool:
        return True

    def craft(self, meter: Meter, context: Context) -> dict[int, Edits]:
        paths = {owner: _GreedyPath(sample) for owner, sample in enumerate(meter.samples)}
        paths = {owner: path for owner, path in paths.items() if substitutes(path.codes).any()}
        while going := [owner for owner in paths if meter.left(owner) > 1 and owner not in meter.found]:
            gains, margins = meter.gradient(going, [blend_of(paths[o].codes, paths[o].slots) for o in going])
            # The margin of the text so far comes with its gradient, so only a likely success costs a query.
            likely = [o for o, margin in zip(going, margins, strict=True) if margin < 0 and paths[o].edits]
            meter.ask(likely, [paths[owner].edits for owner in likely])
            for owner, gain in zip(going, gains, strict=True):
                if not paths[owner].step(gain.cpu().numpy()):
                    del paths[owner]
        last = [owner for owner in paths if meter.going(owner) and paths[owner].edits]
        meter.ask(last, [paths[owner].edits for owner in last])
        return meter.found


class _GreedyPath:
    def __init__(self, sample: Sample) -> None:
        self.rule, self.codes = sample.rule, candidate_codes(sample)
        self.slots = np.zeros(len(self.codes), np.int64)
        self.edits: Edits = ()

    def step(self, gains: Array) -> bool:
        """Add the best valid substitution, if any promises a gain."""
        gains = np.where(substitutes(self.codes) & (self.slots == 0)[:, None], gains - gains[:, :1], 0)
        while len(self.edits) < self.rule.cap and gains.max() > 0:
            at, slot = divmod(int(gains.argmax()), gains.shape[1])
            if longer := next(self.rule.extensions(self.edits, [(at, at + 1, chr(self.codes[at, slot]))]), None):
                self.edits, self.slots[at] = longer, slot
                return True
            gains[at, slot] = 0
        return False
