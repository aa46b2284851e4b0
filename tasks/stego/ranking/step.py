"""The step that gives each user a finding, and ranks those who can be judged."""

import functools
from collections import Counter, defaultdict

import numpy as np
import pyarrow as pa

from quintain.core import seeds
from quintain.core.errors import QuintainError
from quintain.core.pictures import Table
from quintain.core.spec import Spec
from quintain.core.steps import Array, Context, Output, Ref, Step
from quintain.core.summary import Metric, Summary
from quintain.tasks.stego.detector import Deployed
from quintain.tasks.stego.extractor import read_features
from quintain.tasks.stego.planes import Domain
from quintain.tasks.stego.ranking.findings import MOST_JUDGED, Finding, examine
from quintain.tasks.stego.ranking.images import StoredImages
from quintain.tasks.stego.ranking.innocent import Scorer
from quintain.tasks.stego.ranking.reference import Reference
from quintain.tasks.stego.ranking.suspects import FEWEST_USERS, user_of
from quintain.tasks.stego.shards import describe

_SHOWN = 200
_FEWEST_PEERS = 5
_FEWEST_PHOTOS = 20

_SAMPLES = pa.schema(
    {
        "sample": pa.int64(),
        "outcome": pa.string(),
        "queries": pa.int64(),
        "distance": pa.float64(),
        "rank": pa.int64(),
        "user": pa.string(),
        "finding": pa.string(),
        "p_value": pa.float64(),
        "images": pa.int64(),
        "judged": pa.int64(),
        "score": pa.float64(),
        "noticed": pa.string(),
        "reason": pa.string(),
    }
)


class Calibration(Spec):
    """A detector that scores each user alone, and covers that did not train it."""

    deployed: Deployed
    decoded: tuple[Ref, ...]
    covers: StoredImages
    stegos: StoredImages
    domain: Domain
    seed: int

    def scorer(self, context: Context) -> Scorer:
        def score(vectors: Array, bags: Array) -> Array:
            context.progress(0)
            parts = np.array_split(bags, -(-bags.size * vectors.shape[1] // 2**24))
            profiles = np.concatenate([self.deployed.profiles(context, vectors, part) for part in parts if len(part)])
            return self.deployed.scores(profiles, seeds.stream(self.seed, "rank")).astype(float)

        return score

    def references(self, context: Context) -> list[Reference]:
        """One for each source."""
        covers, stegos, score = self.covers.load(context), self.stegos.load(context), self.scorer(context)
        photos, sources = (each.to_numpy() for each in describe(context, self.decoded, ["photo", "source"]).columns)
        groups = [np.flatnonzero(sources == each) for each in np.unique(sources)]
        if not (groups := [rows for rows in groups if len(set(photos[rows])) >= _FEWEST_PHOTOS]):
            raise QuintainError(
                f"A ranking is calibrated on the validation and test covers, and needs {_FEWEST_PHOTOS} photographs "
                "of one source among them. Add covers, or give `data.split` less for training."
            )
        return [Reference(covers[rows], stegos[rows], photos[rows], self.domain, score, self.seed) for rows in groups]


class Rank(Step, name="stego.rank"):
    calibration: Calibration
    decoded: tuple[Ref, ...]
    images: StoredImages
    deployed: Deployed
    """The detector that ranks. It is the calibrated one, unless it compares users."""
    vectors: Ref
    named: int
    false_alarms: float

    def run(self, context: Context) -> Output:
        detector, seed = self.deployed.detector, self.calibration.seed
        names = describe(context, self.decoded, ["name"])[0].to_pylist()
        left_out = describe(context, self.decoded, ["name"], "left_out")[0]
        bags: dict[str, list[int]] = defaultdict(list)
        for row, name in enumerate(names):
            bags[user_of(name)].append(row)
        unfit = "flat or tiny" + ", CMYK, or not JPEG files as this detector needs" * (
            self.calibration.domain == "jpeg"
        )
        if len(bags) < (needed := _FEWEST_PEERS if detector.compares else FEWEST_USERS):
            raise QuintainError(
                f"{detector.name} needs {needed} users with usable images, but there are {len(bags)}. "
                f"{len(left_out)} images are {unfit}."
            )

        images, vectors = self.images.load(context), read_features(context, [self.vectors])
        references, score = self.calibration.references(context), self.calibration.scorer(context)
        findings = []
        for user, own in bags.items():
            distinct = np.array(own)[np.unique(images.whitened[own], axis=0, return_index=True)[1]]
            rows = np.sort(seeds.stream(seed, "judged", user).permutation(distinct)[:MOST_JUDGED])
            findings.append(examine(images, rows, references, score, len(bags), self.false_alarms))

        attention = functools.partial(self._attention, context, centre=vectors.mean(0))
        samples = []
        for number, (user, found, place) in enumerate(
            zip(bags, findings, self._places(context, vectors, findings), strict=True)
        ):
            rows = np.empty(0, int) if found.rows is None else found.rows
            noticed = rows[(-attention(vectors[rows])).argsort(kind="stable")[: self.named]] if len(rows) else rows
            samples.append(
                {"sample": number, "outcome": "skipped", "queries": 0}  # Nobody knows the truth to judge it by.
                | {"user": user, "finding": found.finding, "p_value": found.p_value, "reason": found.reason}
                | {"images": len(bags[user]), "judged": len(rows), **place}
                | {"noticed": ", ".join(names[row].partition("/")[2] for row in noticed)}
            )

        said = Counter(each.finding for each in findings)
        warnings = [
            f"A rank is no proof. Only `suspect` is evidence: at most {self.false_alarms:.1%} of folders of innocent "
            "users whose images are like the covers have such a finding."
        ]
        if self.calibration.domain == "jpeg":
            warnings = [
                "A rank is no proof. A detector of JPEG embedders calls nobody suspect, since it cannot keep to a "
                "rate of false alarms. Users who score above chance are unfamiliar, and their `reason` says so."
            ]
        if said["unfamiliar"]:
            warnings.append(
                f"Users who are `unfamiliar` ({said['unfamiliar']} here) are neither cleared nor suspected. To judge "
                "them, add innocent images like theirs to the covers, as a `data.source` of their own."
            )
        if len(left_out):
            warnings.append(f"{len(left_out)} images were left out, first {left_out[0]}. They are {unfit}.")
        counts = {
            "users": len(bags),
            "images": len(names),
            "suspects": said["suspect"],
            "unfamiliar": said["unfamiliar"],
        }
        metrics = [Metric(metric=name, value=n, low=None, high=None, n=n) for name, n in counts.items()]
        summary = Summary(metrics=tuple(metrics), warnings=tuple(warnings))
        table = pa.Table.from_pylist(samples, _SAMPLES).sort_by("rank")
        shown = table.select(["rank", "user", "finding", "p_value", "images", "reason"])[:_SHOWN].to_pylist()
        title = "What was found of each user" + f", for the first {_SHOWN}" * (len(table) > _SHOWN)
        return {**summary.output(pictures=[Table(title=title, rows=shown)]), "samples": table}

    def _places(self, context: Context, vectors: Array, findings: list[Finding]) -> list[dict[str, float | None]]:
        """Each user's rank and score. Suspects come first and those unlike the covers last; equals share a rank."""
        bags = {user: each.rows for user, each in enumerate(findings) if each.rows is not None}
        scores = {user: findings[user].score for user in bags}
        order = {user: findings[user].deviations for user in bags}
        peers = [user for user in bags if findings[user].familiar]
        if self.deployed.detector.compares and len(peers) >= _FEWEST_PEERS:
            profiles = np.concatenate([self.deployed.profiles(context, vectors, bags[user][None]) for user in peers])
            compared = self.deployed.scores(profiles, seeds.stream(self.calibration.seed, "rank"))
            order |= dict(zip(peers, compared.tolist(), strict=True))
            scores = {user: order[user] for user in peers}
        keys = {user: (findings[user].finding == "suspect", findings[user].familiar, order[user]) for user in bags}
        ranks = {user: 1 + sum(other > key for other in keys.values()) for user, key in keys.items()}
        return [{"rank": ranks.get(user), "score": scores.get(user)} for user in range(len(findings))]

    def _attention(self, context: Context, bag: Array, centre: Array) -> Array:
        """That on each image or, for a detector without any, how suspect the image is alone."""
        if (model := self.deployed.model) and (found := context.forward(model)(bag[None], view="attention")[0]).size:
            return np.asarray(found)
        return self.deployed.evidence(context, bag, bag.mean(0) - centre)
