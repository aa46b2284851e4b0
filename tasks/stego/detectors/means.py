"""Detectors that need only the mean of each user's vectors. They have no weights for a host to keep."""

from typing import Literal

import numpy as np
from pydantic import Field
from scipy import special
from scipy.cluster import hierarchy
from scipy.spatial import distance

from quintain.core.steps import Array
from quintain.tasks.stego.detector import Detector


class MeanScore(Detector, name="mean-score"):
    """The mean of a per-image classifier's probabilities.

    With SRNet's features this is the paper's SRNet-AVG, except that `screen` replaces the network's last layer.
    """

    inputs: Literal["probability", "logit"] = "probability"
    """What is averaged."""

    def scores(self, profiles: Array, rng: np.random.Generator) -> Array:
        return profiles[:, 0]

    def probabilities(self, scores: Array) -> Array | None:
        return scores if self.inputs == "probability" else np.asarray(special.expit(scores))


def discrepancies(means: Array) -> Array:
    """The maximum mean discrepancy between every two users. Under the linear kernel it is ‖μx − μy‖."""
    centred = (means - means.mean(0)).astype(np.float64)
    products = centred @ centred.T
    norms = products.diagonal()
    return np.asarray(np.sqrt(np.maximum(norms[:, None] + norms - 2 * products, 0)))


class MmdCluster(Detector, name="mmd-cluster"):
    """Clusters users by linear MMD into two groups, and accuses a random member of the smaller.

    Ker and Pevný, "A New Paradigm for Steganalysis via Clustering", 2011. To rank everyone else, the larger group
    is split again in the same way. Features are whitened by default; that paper only standardises them.
    """

    compares = True

    linkage: Literal["single", "complete", "average", "centroid", "ward"] = "single"

    def scores(self, profiles: Array, rng: np.random.Generator) -> Array:
        merges = hierarchy.linkage(distance.squareform(discrepancies(profiles), checks=False), self.linkage)
        groups = [[user] for user in range(len(profiles))]
        scores = np.zeros(len(profiles))
        for height, pair in enumerate(merges[:, :2].astype(int).tolist(), 1):
            smaller, larger = sorted((groups[each] for each in pair[:: 1 if rng.random() < 0.5 else -1]), key=len)
            scores[smaller] = height
            groups.append(smaller + larger)
        return scores


class Lof(Detector, name="lof"):
    """The local outlier factor of each user, under linear MMD.

    Ker and Pevný, "Identifying a Steganographer in Realistic and Heterogeneous Data Sets", 2012.
    """

    compares = True

    neighbours: int = Field(10, ge=1)
    """At most half of the other users are taken, since with all of them an outlier looks no different."""

    def scores(self, profiles: Array, rng: np.random.Generator) -> Array:
        distances = discrepancies(profiles)
        np.fill_diagonal(distances, np.inf)
        nearest = distances.argsort(1)[:, : min(self.neighbours, max(1, (len(profiles) - 1) // 2))]
        apart = np.take_along_axis(distances, nearest, 1)
        density = 1 / (np.maximum(apart[:, -1][nearest], apart).mean(1) + 1e-10)
        return np.asarray(density[nearest].mean(1) / density)
