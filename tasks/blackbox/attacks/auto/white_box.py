"""`auto` with gradients: find a gradient that can be believed, descend it, and say where there is none."""

import contextlib
import functools
from collections.abc import Sequence

import numpy as np

from quintain.core.steps import Array, Context
from quintain.tasks.blackbox.attacks.auto import diagnosis
from quintain.tasks.blackbox.attacks.auto.black_box import attack_with_queries
from quintain.tasks.blackbox.attacks.auto.descents import MarginDescent, Recipe
from quintain.tasks.blackbox.attacks.auto.evasion import FIRST_ROUNDS, LATER_ROUNDS, Evasion, EvasionRound
from quintain.tasks.blackbox.attacks.auto.rounds import ROUNDS, Pairs
from quintain.tasks.blackbox.attacks.gradient.loop import ANY, Loop
from quintain.tasks.blackbox.harness.gradients import GradientMeter, NoGradient
from quintain.tasks.blackbox.harness.meter import Meter
from quintain.tasks.nn.devices import to_device

_FIRST_STEPS = Recipe(4)
_FEWEST_QUERIES = 8
"""What a diagnosis takes."""
_ABOVE_CHANCE = 3
_QUERIES = 3000
_OUTDOING = 1.5
_CONFIRMATIONS = 12
_SATURATED = 100
"""A lead in logits at which float32 probabilities are exactly 0 and 1."""

NO_GRADIENT = "no usable gradient flows through the model, and no counter got through"
OUTSIDE_TORCH = "part of the model runs outside torch, so its gradient is a guess"
OUTDONE = "queries alone got further than the gradient, so it is probably masked"
UNPROVEN = "the gradient gained little more than noise does, and queries found nothing to check it by"
NO_ROOM = "the budget is too small to check the gradient"


class WhiteBox:
    def __init__(self, meter: Meter, context: Context) -> None:
        self.meter, self.context = meter, context
        self.loop = Loop(meter, strict=False)
        count = len(meter.samples)
        self.trusted = np.zeros(count, bool)
        """Whether a gradient has clearly done better than chance."""
        self.unproven: dict[int, tuple[GradientMeter, float, float]] = {}
        """For an image whose gradient was steady but gained little: that gradient, its clean margin and its gain."""
        self.queried: dict[int, Array | None] = {}
        self.left_torch = self.may_jump = False
        self.fooling: dict[int, GradientMeter] = {}
        """The gradient that first fooled the classifier on each image, whether or not that was rejected."""

    def run(self) -> list[Array | None]:
        stages = [self._first_steps, self._descents, self._evasion_rounds, self._queries]
        for stage in stages:
            if self.loop.standing().any():
                stage()
        if self.left_torch:
            for owner in np.flatnonzero(self.loop.standing()).tolist():
                self.meter.doubts.setdefault(owner, OUTSIDE_TORCH)
        return [
            example if self.queried.get(owner) is None else self.queried[owner]
            for owner, example in enumerate(self.loop.examples())
        ]

    @functools.cached_property
    def own(self) -> GradientMeter:
        """The gradient as the model and its defense's stand-in give it."""
        return GradientMeter(self.meter, self.meter.system.differentiable(True))

    @functools.cached_property
    def evasion(self) -> Evasion:
        return Evasion(self.meter)

    def _first_steps(self) -> None:
        """These break most of what can be broken, so nothing is measured before them."""
        if not self.meter.random:
            with contextlib.suppress(NoGradient):
                self._start(self.own, np.arange(len(self.trusted)))

    def _descents(self) -> None:
        meter = self.meter
        checkable = meter.remaining() >= _FEWEST_QUERIES
        meter.doubts.update(dict.fromkeys(np.flatnonzero(self.loop.standing() & ~checkable).tolist(), NO_ROOM))
        owners = np.flatnonzero(self.loop.standing() & checkable)
        if not len(owners):
            return
        function, replay = meter.system.replayed()
        replayed, own, seen_through = GradientMeter(meter, function), None, None
        with contextlib.suppress(NoGradient):
            own = diagnosis.read(self.own, owners)
        with contextlib.suppress(NoGradient):
            seen_through = diagnosis.read(replayed, owners)
        self.left_torch, self.may_jump = replay.left_torch, replay.selects

        most = np.full(len(owners), diagnosis.most_draws(meter))
        if seen_through:
            masked = (
                ~own.matches(seen_through) & ~(seen_through.flat & ~own.flat) if own else np.ones(len(owners), bool)
            )
            self._note(
                owners[masked & ~seen_through.flat],
                "the model hides or bends its gradient, so a straight-through one was followed",
            )
            with contextlib.suppress(NoGradient):
                draws = self._follow(replayed, owners[masked], seen_through[masked], most[masked])
                # The model's own gradient may still be the better, but is not worth more draws than that took.
                most[masked] = np.where(self.trusted[owners[masked]], draws, most[masked])
        if own:
            rows = self.loop.standing()[owners]
            with contextlib.suppress(NoGradient):
                self._follow(self.own, owners[rows], own[rows], most[rows])

    def _follow(self, gradients: GradientMeter, owners: Array, reading: diagnosis.Reading, most: Array) -> Array:
        """Search along one kind of gradient. Returns the draws that each image took."""
        draws, steady = diagnosis.draws_needed(gradients, owners, reading, most)
        logits = reading.logits.cpu().numpy()
        worth = steady | (~reading.flat & ~self.trusted[owners])
        for count in np.unique(draws[worth]).tolist():
            rows = worth & (draws == count)
            many = diagnosis.averaged(gradients, count)
            if self.meter.random:
                self._note(owners[rows], "the model is random, so gradients were averaged over draws")
            elif count > 1:
                self._note(owners[rows], "the gradient is rough, so it was averaged over a neighbourhood")
            if many.draws > 1 or gradients is not self.own:
                self._start(many, owners[rows])
            pairs = Pairs(self.loop, many, owners[rows], logits[rows])
            self._note(
                owners[rows][pairs.clean.min(1) > _SATURATED],
                "the scores are saturated, so logit margins were descended",
            )
            chance = None if self.meter.random else diagnosis.chance_gain(many, pairs.owners)
            self._search(pairs)
            self._note_fooled(many)
            self._weigh(pairs, steady[rows], chance)
        return draws

    def _start(self, gradients: GradientMeter, owners: Array) -> None:
        make = functools.partial(MarginDescent, _FIRST_STEPS)
        self.loop.run(gradients, make, "first steps", owners, np.full(len(owners), ANY))
        self._settle()
        self._evade(self._note_fooled(gradients), FIRST_ROUNDS)

    def _note_fooled(self, gradients: GradientMeter) -> list[int]:
        """Returns the images on which the classifier has just been fooled for the first time."""
        new = [owner for owner in np.flatnonzero(self.loop.merits < 0).tolist() if owner not in self.fooling]
        self.fooling |= dict.fromkeys(new, gradients)
        return new

    def _evasion_rounds(self) -> None:
        """An image on which the detector has no gradient is left to queries."""
        if self.meter.system.rejects:
            self._evade(sorted(self.fooling), LATER_ROUNDS)
            standing = self.loop.standing()
            self.meter.doubts.update({owner: why for owner, why in self.evasion.doubts().items() if standing[owner]})
            self.trusted &= ~self.evasion.blind

    def _evade(self, fooled: list[int], rounds: Sequence[EvasionRound]) -> None:
        """Attack the detector too, on those of the images where it alone holds."""
        meter, loop, standing = self.meter, self.loop, self.loop.standing()
        if not (meter.system.rejects and (caught := [owner for owner in fooled if standing[owner]])):
            return
        attack = self.evasion
        for gradients in dict.fromkeys(self.fooling[owner] for owner in caught):
            attack.run(gradients, np.array([owner for owner in caught if self.fooling[owner] == gradients]), rounds)
        if meter.random:  # No answer has ended these, so the judge is given the point that evades on average.
            evaded = np.flatnonzero(attack.loop.merits < 0)
            index = to_device(evaded, meter.device)
            loop.points[index], loop.settled[evaded] = attack.loop.points[index], True

    def _search(self, pairs: Pairs) -> None:
        pairs.screen()
        for round_ in ROUNDS:
            self._settle()
            pairs.descend(round_)
        if self.may_jump and pairs.gradients.draws == 1:
            pairs.cross_jumps()
        if self.meter.threat.norm == "linf" and not self.meter.random:
            pairs.search_corners()

    def _settle(self) -> None:
        """On a random system, end the images whose best point fools it every time that it is asked."""
        meter, loop = self.meter, self.loop
        owners = np.flatnonzero(loop.standing() & (loop.merits < 0) & (meter.remaining() >= _CONFIRMATIONS))
        for _ in range(_CONFIRMATIONS * meter.random):
            if len(owners):
                owners = owners[meter.query(owners, loop.points[to_device(owners, meter.device)]).hits]
        loop.settled[owners] = meter.random

    def _weigh(self, pairs: Pairs, steady: Array, chance: Array | None) -> None:
        """Trust a steady gradient where it gained clearly more than a random perturbation does."""
        if chance is None:  # A random system's noise would drown the comparison.
            self.trusted[pairs.owners[steady]] = True
            return
        rows = steady & self.loop.standing()[pairs.owners]
        owners, gained, clean = pairs.owners[rows], pairs.gained[rows].max(1), pairs.clean[rows].min(1)
        good = gained > _ABOVE_CHANCE * chance[rows]
        self.trusted[owners[good]] = True
        for owner, margin, gain in zip(owners[~good].tolist(), clean[~good], gained[~good], strict=True):
            self.unproven.setdefault(owner, (pairs.gradients, margin, gain))

    def _queries(self) -> None:
        """Where no gradient is trusted, attack with the scores. A gradient that they do not outdo is cleared."""
        meter = self.meter
        owners = np.flatnonzero(self.loop.standing() & ~self.trusted)
        if not len(owners):
            return
        with meter.stage(owners, min(_QUERIES, meter.threat.budget), "scores", "queries") as part:
            # One query is kept, to compare what they find with what the gradient did.
            part.limits = np.minimum(part.limits, meter.remaining()[owners] - 1).clip(0)
            found = attack_with_queries(part, self.context)
            findings, part.notes, part.doubts = part.notes, {}, {}
        for index, (owner, example) in enumerate(zip(owners.tolist(), found, strict=True)):
            self._note(owners[index : index + 1], findings.get(index, ""))
            doubt = self._doubt(owner, example) if owner in self.unproven else NO_GRADIENT
            if doubt and (meter.random or owner not in meter.seen):
                self.queried[owner] = example
                meter.doubts.setdefault(owner, doubt)

    def _doubt(self, owner: int, example: Array | None) -> str | None:
        """Set a steady gradient's gain against that of the best point of the queries."""
        meter = self.meter
        gradients, clean, gain = self.unproven[owner]
        if gain <= 0:
            return NO_GRADIENT
        if example is not None and meter.remaining()[owner] > 0:
            reached = diagnosis.margins_at(gradients, np.array([owner]), to_device(example[None], meter.device))[0]
        elif np.isfinite(meter.nearest[owner]):  # A search on labels has no best point, but it found the boundary.
            reached = clean * (1 - meter.threat.eps / meter.nearest[owner])
        else:
            return UNPROVEN
        return OUTDONE if clean - reached > _OUTDOING * gain else None

    def _note(self, owners: Array, finding: str) -> None:
        for owner in owners.tolist():
            said = self.meter.notes.get(owner, "")
            if finding not in said:
                self.meter.notes[owner] = f"{said}; {finding}".removeprefix("; ")
