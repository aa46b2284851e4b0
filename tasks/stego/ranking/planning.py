"""Adding the steps of a ranking to a plan."""

from quintain.core.errors import blame
from quintain.core.steps import Needs, Ref
from quintain.tasks.stego.classifier import Encoder, ImageClassifier, TrainClassifier
from quintain.tasks.stego.covers import CoverData, ImageSet
from quintain.tasks.stego.detector import Detector
from quintain.tasks.stego.detectors.means import MeanScore
from quintain.tasks.stego.ranking.images import StoredImages
from quintain.tasks.stego.ranking.processing import PROCESSES, FindCompression, Process
from quintain.tasks.stego.ranking.step import Calibration, Rank
from quintain.tasks.stego.ranking.suspects import Suspects
from quintain.tasks.stego.shards import Decode, ImageShard
from quintain.tasks.stego.training import TrainingPlan

_PROCESSING_CLASSIFIER = ImageClassifier(epochs=15, emphasis=0)


class RankingPlan:
    def __init__(self, training: TrainingPlan, data: CoverData, detector: Detector) -> None:
        self.training, self.planner, self.data, self.detector = training, training.planner, data, detector
        self.domain = training.training.embedder.domain
        # A score that depends on the other users has no distribution for one innocent user.
        self.calibrated, self.encoder = training.detector(MeanScore(inputs="logit") if detector.compares else detector)
        self.processing = self._processing_classifier() if self.domain == "spatial" else None

    def calibration(self) -> Calibration:
        training = self.training
        held_out = self.data.image_set(self.planner, "held-out", self.domain, training.seed)
        return Calibration(
            deployed=self.calibrated,
            decoded=held_out.shards,
            covers=self.measure(held_out, held_out.covers),
            stegos=self.measure(held_out, self._embedded(held_out)),
            domain=self.domain,
            seed=training.seed,
        )

    def measure(self, images: ImageSet, shards: tuple[ImageShard, ...]) -> StoredImages:
        training = self.training
        features = images.features(training.extractor, shards)
        title = f"look for JPEG compression in {images.title}"
        return StoredImages(
            vectors=training.encode(self.encoder, features),
            whitened=training.encode(Encoder(inputs="whitened", scale=training.scale), features),
            processing=self.processing and training.encode(self.processing, features),
            compression=tuple(self.planner.add(FindCompression(covers=shard), title) for shard in images.shards),
        )

    def measure_users(self, images: ImageSet) -> StoredImages:
        features = images.features(self.training.extractor, self._embedded(images, where_possible=True))
        return self.measure(images, images.covers).replace(reembedded=self.training.encode(self.encoder, features))

    def rank(self, suspects: Suspects) -> Ref:
        with blame("suspects.folder"):
            source = suspects.source(self.planner)
            decode = Decode(files=suspects.folder, rows=(), domain=self.domain, tile=self.data.tile, as_found=True)
            images = ImageSet.of(self.planner, "suspects' images", source, range(len(source.names)), decode)
        deployed, encoder = self.training.detector(self.detector)
        step = Rank(
            calibration=self.calibration(),
            decoded=images.shards,
            images=self.measure_users(images),
            deployed=deployed,
            vectors=self.training.encode(encoder, images.features(self.training.extractor, images.covers)),
            named=suspects.named,
            false_alarms=suspects.false_alarms,
        )
        seconds = 1 + 2000 * self.detector.seconds * images.files / 10
        return self.planner.add(step, f"rank users with {self.detector.title}", Needs(seconds=seconds))

    def _embedded(self, images: ImageSet, where_possible: bool = False) -> tuple[ImageShard, ...]:
        training, top = self.training, max(self.training.payloads)
        return images.stegos(training.training.embedder, [top], training.seed, where_possible)[top]

    def _processing_classifier(self) -> Encoder:
        """It tells processed versions of the training covers from the covers and their stego versions."""
        training, images = self.training, self.training.images
        steps = {shard: Process(covers=shard, seed=training.seed) for shard in images.shards}
        changes = {shard: self.planner.add(step, f"process {images.title}") for shard, step in steps.items()}
        processed = [
            images.features(
                training.extractor,
                [ImageShard(covers=shard, changes=changes[shard], payload=number) for shard in steps],
            )
            for number in range(1, 1 + PROCESSES)
        ]
        step = TrainClassifier(
            screen=_PROCESSING_CLASSIFIER,
            scale=training.scale,
            covers=training.covers + images.features(training.extractor, training.stegos[max(training.payloads)]),
            stegos=tuple(2 * each for each in processed),
            payloads=(1,) * PROCESSES,
            seed=training.seed,
        )
        needs = Needs(seconds=4e-5 * _PROCESSING_CLASSIFIER.epochs * images.files, resident=True)
        weights = self.planner.add(step, "train the classifier of innocent processing", needs)
        return Encoder(inputs="logit", scale=training.scale, screen=_PROCESSING_CLASSIFIER, weights=weights)
