"""The `train` section of a stego campaign, and the steps that lead from training covers to detectors."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import BeforeValidator, Field

from quintain.core.spec import Number, Spec
from quintain.core.steps import Needs, Ref
from quintain.tasks.stego.classifier import UNSUPERVISED, Encode, Encoder, ImageClassifier, TrainClassifier
from quintain.tasks.stego.covers import ImageSet
from quintain.tasks.stego.detector import Deployed, Detector, DetectorData
from quintain.tasks.stego.embedder import Embedder
from quintain.tasks.stego.extractor import Extractor, Pairs
from quintain.tasks.stego.scale import FitScale

NumberOrMore = BeforeValidator(lambda value: [value] if isinstance(value, int | float | str) else value)


class Training(Spec):
    embedder: Embedder = Field("s-uniward")  # type: ignore[assignment]
    payloads: Annotated[tuple[Annotated[Number, Field(gt=0, lt=1)], ...], NumberOrMore] = Field(
        (0.1, 0.2, 0.4), min_length=1
    )
    """Each guilty training user has one of them."""
    shares: Annotated[tuple[Annotated[Number, Field(gt=0, le=1)], ...], NumberOrMore] = Field((1,), min_length=1)
    """Likewise. In the paper all their images are stego, so attention never has to select. For ranking real
    users the default is 0.2, 0.5 and 1."""
    matched: bool = False
    """Train the per-image classifier and the detectors anew for each payload under test, on it alone."""


class TrainingPlan:
    """Adds the steps that train an extractor, per-image classifiers and detectors, each only if it is asked for."""

    def __init__(
        self,
        images: ImageSet,
        training: Training,
        extractor: Extractor,
        screen: ImageClassifier,
        tested: Sequence[float],
        seed: int,
    ) -> None:
        self.images, self.planner = images, images.planner
        self.training, self.screen, self.seed = training, screen, seed
        self.payloads = tuple(sorted(set(training.payloads)))
        self.stegos = images.stegos(training.embedder, [*self.payloads, *(tested if training.matched else ())], seed)
        pairs = Pairs(
            images.covers, tuple(self.stegos[each] for each in self.payloads), images.pixels * len(images.shards)
        )
        self.extractor = extractor.trained(self.planner, pairs, seed)
        self.covers = images.features(self.extractor, images.covers)
        self.scale = self.planner.add(FitScale(covers=self.covers, roots=extractor.frequencies), "scale features")
        self._known: dict[tuple[str, tuple[float, ...]], tuple[Deployed, Encoder]] = {}

    def detector(self, detector: Detector, payload: float = 0) -> tuple[Deployed, Encoder]:
        """The detector that meets a payload, and what makes its inputs."""
        key = detector.title, (payload,) if self.training.matched and payload else self.payloads
        if key not in self._known:
            self._known[key] = self._train(detector, key[1])
        return self._known[key]

    def encode(self, encoder: Encoder, features: tuple[Ref, ...]) -> Ref:
        return self.planner.add(Encode(encoder=encoder, features=features), f"{encoder.inputs} features")

    def _train(self, detector: Detector, payloads: tuple[float, ...]) -> tuple[Deployed, Encoder]:
        encoder = Encoder(inputs=detector.inputs, scale=self.scale)
        if detector.inputs in UNSUPERVISED and not detector.learns:
            return Deployed(detector=detector), encoder
        stegos = tuple(self.images.features(self.extractor, self.stegos[payload]) for payload in payloads)
        if detector.inputs not in UNSUPERVISED:
            step = TrainClassifier(
                screen=self.screen,
                scale=self.scale,
                covers=self.covers,
                stegos=stegos,
                payloads=payloads,
                seed=self.seed,
            )
            needs = Needs(seconds=2e-5 * self.screen.epochs * self.images.files, resident=True)
            weights = self.planner.add(step, "train the per-image classifier", needs)
            encoder = encoder.replace(screen=self.screen, weights=weights)
        if not detector.learns:
            return Deployed(detector=detector), encoder
        if encoder.weights and detector.inputs == "screened":
            vectors: tuple[Ref, ...] = (encoder.weights,)
        else:
            vectors = tuple(self.encode(encoder, features) for features in (self.covers, *stegos))
        data = DetectorData(vectors=vectors, payloads=len(payloads), shares=self.training.shares, seed=self.seed)
        return Deployed(detector=detector, model=detector.train(self.planner, data)), encoder
