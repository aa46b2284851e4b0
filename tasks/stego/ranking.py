"""Ranking real users, each a folder of images."""

from collections import Counter, defaultdict

import numpy as np
import pyarrow as pa
from pydantic import Field

from quintain.core import seeds
from quintain.core.errors import QuintainError
from quintain.core.files import Fetcher, Files
from quintain.core.spec import Spec
from quintain.core.steps import Array, Context, Output, Ref, Step
from quintain.core.summary import Metric, Summary
from quintain.tasks.images.data.unlabelled import FolderSource, images_under
from quintain.tasks.stego.detector import MOST_IMAGES, Deployed
from quintain.tasks.stego.extractor import read_features
from quintain.tasks.stego.planes import Domain
from quintain.tasks.stego.shards import describe

NO_PROOF = (
    "A rank is no proof. Someone comes first even when everyone is innocent, and a camera or an editor that the "
    "training covers lack can raise a score as much as a hidden message does."
)
_FEWEST_USERS = 2
_FEWEST_PEERS = 5
_FEW_IMAGES = 20


class Suspects(Spec):
    folder: Files
    """It holds a folder of images for each user."""
    detector: str | None = None
    """The label of one of `detectors`; by default the first."""
    named: int = Field(3, ge=1, le=100)
    """How many of each user's images to name."""

    def source(self, fetcher: Fetcher) -> FolderSource:
        source = images_under(fetcher.fetch(self.folder))
        if loose := [name for name in source.names if "/" not in name]:
            raise QuintainError(f"The image {loose[0]} is in no user's folder. Give each user a folder of their own.")
        users = Counter(map(_user_of, source.names))
        if len(users) < _FEWEST_USERS:
            raise QuintainError(f"A ranking needs the folders of at least two users, but there are {len(users)}.")
        user, most = users.most_common(1)[0]
        if most > MOST_IMAGES:
            raise QuintainError(f"'{user}' has {most:,} images, and a user may have at most {MOST_IMAGES:,}.")
        return source


def _user_of(name: str) -> str:
    return name.partition("/")[0]


class Rank(Step, name="stego.rank"):
    deployed: Deployed
    decoded: tuple[Ref, ...]
    vectors: Ref
    domain: Domain
    named: int
    seed: int

    def run(self, context: Context) -> Output:
        deployed, vectors = self.deployed, read_features(context, [self.vectors])
        images = describe(context, self.decoded, ["name", "jpeg"])
        names, left_out = images["name"].to_pylist(), describe(context, self.decoded, ["name"], "left_out")[0]
        bags: dict[str, list[int]] = defaultdict(list)
        for row, name in enumerate(names):
            bags[_user_of(name)].append(row)
        unfit = "flat or tiny" + ", CMYK, or not JPEG files as this detector needs" * (self.domain == "jpeg")
        if len(bags) < (needed := _FEWEST_PEERS if deployed.detector.compares else _FEWEST_USERS):
            raise QuintainError(
                f"{deployed.detector.name} needs {needed} users with usable images, but there are {len(bags)}. "
                f"{len(left_out)} images are {unfit}."
            )

        rng, centre = seeds.stream(self.seed, "rank"), vectors.mean(0)
        profiles, noticed = [], []
        for done, rows in enumerate(bags.values()):
            context.progress(done / len(bags))
            profiles.append(deployed.profiles(context, vectors, np.array([rows]))[0])
            order = (-self._attention(context, vectors[rows], centre)).argsort(kind="stable")
            noticed.append([names[rows[each]].partition("/")[2] for each in order[: self.named]])
        scores = deployed.scores(np.stack(profiles), rng).astype(float)
        probabilities = deployed.detector.probabilities(scores)
        sizes = np.array([len(rows) for rows in bags.values()])
        columns = {
            "sample": np.arange(len(bags)),
            "outcome": ["skipped"] * len(bags),  # Nobody knows who is guilty, so nothing is judged.
            "queries": 0 * sizes,
            "distance": pa.nulls(len(bags), pa.float64()),
            "rank": 1 + np.searchsorted(np.sort(-scores), -scores),  # Equal scores share a rank.
            "user": list(bags),
            "images": sizes,
            "score": scores,
            "noticed": [", ".join(each) for each in noticed],
        }

        warnings = [NO_PROOF]
        if len(left_out):
            warnings.append(f"{len(left_out)} images were left out, first {left_out[0]}. They are {unfit}.")
        if self.domain == "spatial" and (jpegs := images["jpeg"].to_pylist().count(True)):
            warnings.append(f"{jpegs} images are JPEG files, and this detector was not trained on JPEG embedders.")
        if few := int((sizes < _FEW_IMAGES).sum()):
            warnings.append(f"{few} users have under {_FEW_IMAGES} images, so chance moves their scores a long way.")
        if probabilities is not None and len(bags) >= _FEWEST_PEERS and np.median(probabilities) > 0.7:
            warnings.append("Most users look guilty. The training covers are probably too few, or unlike theirs.")
        counts = {"users": len(bags), "images": len(names)}
        found = [Metric(metric=name, value=n, low=None, high=None, n=n) for name, n in counts.items()]
        summary = Summary(metrics=tuple(found), warnings=tuple(warnings))
        return {**summary.output(), "samples": pa.table(columns).sort_by("rank")}

    def _attention(self, context: Context, bag: Array, centre: Array) -> Array:
        """That on each image or, for a detector without any, how suspect the image is alone."""
        if (model := self.deployed.model) and (found := context.forward(model)(bag[None], view="attention")[0]).size:
            return np.asarray(found)
        return self.deployed.evidence(context, bag, bag.mean(0) - centre)
