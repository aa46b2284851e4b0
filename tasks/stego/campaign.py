"""The stego family's campaign file, and its expansion into cells and steps."""

import functools
import itertools
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field

from quintain.core.campaign import Campaign, Cell, OneOrMore, Planner, Roles, check_labels
from quintain.core.errors import SettingError, suggest
from quintain.core.spec import Number, Spec
from quintain.core.steps import Needs, Ref
from quintain.tasks.stego.classifier import ImageClassifier
from quintain.tasks.stego.covers import CoverData, ImageSet
from quintain.tasks.stego.detector import MOST_IMAGES, Detector
from quintain.tasks.stego.embedder import Embedder
from quintain.tasks.stego.extractor import Extractor
from quintain.tasks.stego.ranking.planning import RankingPlan
from quintain.tasks.stego.ranking.suspects import Suspects
from quintain.tasks.stego.training import NumberOrMore, Training, TrainingPlan
from quintain.tasks.stego.trials.cost import Cost
from quintain.tasks.stego.trials.steps import BagSampler, InnocentProfiles, RunTrials, TrialSetup
from quintain.tasks.stego.trials.summary import Summarise

_SHARD = 50
_MOST_DRAWN = 10**6
REAL_SHARES = (0.2, 0.5, 1)
"""Attention that was trained on wholly stego bags may settle on a mixed bag's covers, and miss the rest."""


class Trials(Spec):
    count: int = Field(100, ge=1, le=100_000)
    users: int = Field(100, ge=2, le=5000)
    """One of them is guilty."""
    images: Annotated[tuple[Annotated[int, Field(ge=1, le=MOST_IMAGES)], ...], NumberOrMore] = Field(
        (200,), min_length=1
    )
    """For each user. A list sweeps it."""
    distinct: bool = False
    """Draw no cover twice in a trial, as the paper does. That takes users × images covers."""
    skip_flattest: Number = Field(0, ge=0, le=0.9)
    """Give nobody the flattest covers, in which a payload shows most: this share of them."""


class Stego(Campaign, family="stego"):
    """Finding the one user who hides messages in images: detectors × embedders × payloads × shares."""

    headline = "top1_accuracy"
    size_key = "trials.count"
    roles = Roles(
        victim="detector",
        attack="embedder",
        defense=None,
        protocol=("data", "trials"),
        incidental=(*Roles().incidental, "trials.count"),
        threat=("{users} users", "of {images} images"),
    )

    data: CoverData
    features: Extractor = Field("spam")  # type: ignore[assignment]
    train: Training = Field({})  # type: ignore[assignment]
    screen: ImageClassifier = ImageClassifier()
    """The per-image classifier."""
    detectors: Annotated[tuple[Detector, ...], OneOrMore] = Field(min_length=1)
    embedders: Annotated[tuple[Embedder, ...], OneOrMore] = ()
    """What the guilty user embeds with; by default that of `train`."""
    payloads: Annotated[tuple[Annotated[Number, Field(ge=0, lt=1)], ...], NumberOrMore] = ()
    """Bits per pixel, or per non-zero AC coefficient; by default those of `train`. At 0 nothing is hidden."""
    shares: Annotated[tuple[Annotated[Number, Field(ge=0, le=1)], ...], NumberOrMore] = Field((1,), min_length=1)
    """How much of the guilty user's bag is stego."""
    trials: Trials = Trials()
    thresholds: Annotated[tuple[Annotated[Number, Field(gt=0, lt=1)], ...], NumberOrMore] = (0.5,)
    """The probabilities of guilt at which precision and the false-positive rate are reported."""
    cost: bool = False
    """Also report each detector's parameters, FLOPs and time."""
    suspects: Suspects | None = None
    """Rank these real users, in place of any trials. `quintain rank` sets it."""

    def expand(self, planner: Planner) -> Iterator[Cell]:
        self._check()
        embedders, payloads = self.embedders or (self.train.embedder,), self.payloads or self.train.payloads
        domain = self.train.embedder.domain
        covers = self.data.image_set(planner, "train", domain, self.seed)
        training = self.train
        if self.suspects and "shares" not in training.model_fields_set:
            training = training.replace(shares=REAL_SHARES)
        plan = TrainingPlan(covers, training, self.features, self.screen, payloads, self.seed)
        if self.suspects:
            yield self._ranking(plan, self.suspects)
            return
        tested = self.data.image_set(
            planner, "validation" if self.data.part == "validation" else "test", domain, self.seed
        )
        if self.trials.distinct and not self.data.tile and tested.files < self.trials.users * max(self.trials.images):
            raise SettingError("trials.distinct", f"needs users × images covers, but there are {tested.files:,}.")
        stegos = {each.title: tested.stegos(each, payloads, self.seed) for each in embedders}

        @functools.cache
        def vectors(encoder: Any, embedder: str = "", payload: float = 0) -> Ref:
            shards = stegos[embedder][payload] if payload else tested.covers
            return plan.encode(encoder, tested.features(plan.extractor, shards))

        axes = (dict.fromkeys(axis) for axis in (payloads, self.shares, self.trials.images))
        for detector, embedder, payload, share, images in itertools.product(self.detectors, embedders, *axes):
            deployed, encoder = plan.detector(detector, payload)
            sampler = BagSampler(**self.trials.model_dump(exclude={"count", "images"}), images=images, seed=self.seed)
            setup = innocent = TrialSetup(
                deployed=deployed, sampler=sampler, decoded=tested.shards, covers=vectors(encoder)
            )
            if payload and share:
                hidden = max(1, round(share * images))
                setup = setup.replace(stegos=vectors(encoder, embedder.title, payload), hidden=hidden)
            title = f"{detector.title} against {embedder.title} at {payload:g}, share {share:g}"
            summary, batches = self._trials(covers, tested, setup, innocent, title)
            place = {"detector": detector.title, "embedder": embedder.title, "payload": payload, "share": share}
            yield Cell(
                coordinates=place | ({"images": images} if len(self.trials.images) > 1 else {}),
                knowledge="oblivious",
                params={**self._params(detector), "embedder": embedder.dump(), "trials": sampler.dump()},
                summary=summary,
                samples=batches,
            )

    def _check(self) -> None:
        check_labels("detectors", self.detectors)
        check_labels("embedders", self.embedders)
        trained = self.train.embedder
        for index, embedder in enumerate(self.embedders):
            if embedder.domain != trained.domain:
                problem = f"{embedder.name} is a {embedder.domain} embedder, but `train.embedder`, {trained.name}, "
                raise SettingError(f"embedders[{index}]", f"{problem}is a {trained.domain} one.")
        if self.features.jpeg_only and trained.domain != "jpeg":
            raise SettingError("features", f"{self.features.name} reads JPEG coefficients, so it needs JPEG embedders.")
        if self.trials.distinct and self.data.source:
            raise SettingError("trials.distinct", "cannot be combined with `data.source`.")
        if self.trials.users * max(self.trials.images) > _MOST_DRAWN:
            raise SettingError("trials", f"users × images may be at most {_MOST_DRAWN:,}.")
        for (index, detector), images in itertools.product(enumerate(self.detectors), self.trials.images):
            if objection := detector.objection(images):
                raise SettingError(f"detectors[{index}]", objection)

    def _params(self, detector: Detector) -> dict[str, Any]:
        parts = {"detector": detector, "features": self.features, "train": self.train, "screen": self.screen}
        return {**{key: part.dump() for key, part in parts.items()}, "seed": self.seed}

    def _trials(
        self, training: ImageSet, tested: ImageSet, setup: TrialSetup, innocent: TrialSetup, title: str
    ) -> tuple[Ref, tuple[Ref, ...]]:
        planner, detector = tested.planner, setup.deployed.detector
        per_user, batches = detector.seconds * setup.sampler.images, []
        for start in range(0, self.trials.count, _SHARD):
            stop = min(start + _SHARD, self.trials.count)
            users, innocents = (stop - start) * setup.sampler.users, None
            if setup.deployed.model:
                step = InnocentProfiles(setup=innocent, start=start, stop=stop)
                innocents = planner.add(step, f"{detector.title} on innocent users", Needs(seconds=users * per_user))
                users = stop - start
            trials = RunTrials(setup=setup, innocents=innocents, start=start, stop=stop)
            batches.append(planner.add(trials, f"{title}, trials {start + 1}-{stop}", Needs(seconds=users * per_user)))
        cost = None
        if self.cost:
            cost = planner.add(Cost(setup=innocent), f"cost of {detector.title}", Needs(resident=True))
        thresholds = tuple(dict.fromkeys(self.thresholds))
        summary = Summarise(
            setup=setup,
            batches=tuple(batches),
            decoded_for_training=training.shards,
            thresholds=thresholds,
            cost=cost,
        )
        return planner.add(summary, f"summarise {title}"), tuple(batches)

    def _ranking(self, plan: TrainingPlan, suspects: Suspects) -> Cell:
        known = {d.title: d for d in self.detectors}
        title = suspects.detector or self.detectors[0].title
        if title not in known:
            raise SettingError("suspects.detector", f"no detector is called '{title}'. {suggest(title, known)}")
        if objection := known[title].objection(None):
            raise SettingError("suspects.detector", objection)
        ref = RankingPlan(plan, self.data, known[title]).rank(suspects)
        params = {**self._params(known[title]), "train": plan.training.dump()}
        return Cell(coordinates={"detector": title}, knowledge="oblivious", params=params, summary=ref, samples=(ref,))
