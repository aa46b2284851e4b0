"""Trials: each user gets a bag of covers, one of them hides something, and a detector ranks them all."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import safetensors.numpy

from quintain.core import seeds
from quintain.core.errors import QuintainError
from quintain.core.spec import Spec
from quintain.core.steps import Array, Context, Output, Ref, Step
from quintain.tasks.stego.detector import Deployed
from quintain.tasks.stego.extractor import read_features
from quintain.tasks.stego.shards import describe


class Trial(NamedTuple):
    bags: Array
    """(users, images) cover numbers."""
    guilty: int
    slots: Array
    """The order in which the guilty user's images are given a payload."""
    ties: Array
    """Decides between users of equal score."""

    def guilty_bag(self, covers: int, hidden: int) -> Array:
        """Row numbers, where the stego versions follow the covers."""
        return np.asarray(self.bags[self.guilty] + covers * (self.slots < hidden))


class BagSampler(Spec):
    """It knows nothing of detector, embedder or payload, so all cells have the same trials."""

    users: int
    images: int
    distinct: bool
    skip_flattest: float = 0
    seed: int

    def draw(self, number: int, sources: Sequence[Array]) -> Trial:
        """From the cover numbers of each source. Users share a source only if there are too few."""
        covers = sum(map(len, sources))
        if covers < (needed := self.users * self.images if self.distinct else 2):
            raise QuintainError(f"A trial needs {needed:,} covers, but only {covers:,} are usable.")
        rng = seeds.stream(self.seed, "trial", number)
        # Drawing each bag without replacement from a small pool would make innocent users too alike.
        if len(sources) == 1:
            bags = rng.choice(sources[0], (self.users, self.images), replace=not self.distinct)
        else:
            own = np.resize(rng.permutation(len(sources)), self.users)
            bags = np.stack([rng.choice(sources[each], self.images) for each in own.tolist()])
        return Trial(bags, int(rng.integers(self.users)), rng.permutation(self.images), rng.permutation(self.users))


class TrialSetup(Spec):
    """All that one cell's trials share."""

    deployed: Deployed
    sampler: BagSampler
    decoded: tuple[Ref, ...]
    covers: Ref
    stegos: Ref | None = None
    hidden: int = 0
    """How many of the guilty user's images carry a payload."""

    def sources(self, context: Context) -> list[Array]:
        """The numbers of each source's covers that users may be given."""
        source, texture = (each.to_numpy() for each in describe(context, self.decoded, ["source", "texture"]).columns)
        given = np.sort(texture.argsort(kind="stable")[int(self.sampler.skip_flattest * len(texture)) :])
        return [given[source[given] == each] for each in np.unique(source[given])]

    def vectors(self, context: Context) -> tuple[Array, int]:
        """Those of the covers and then of their stego versions, and the number of covers."""
        refs = [self.covers, self.stegos] if self.stegos else [self.covers]
        vectors = read_features(context, refs)
        return vectors, len(vectors) // len(refs)


class InnocentProfiles(Step, name="stego.crowd"):
    """Every user's profile while all are innocent. A cell then puts only its guilty users through the network."""

    setup: TrialSetup
    start: int
    stop: int

    def run(self, context: Context) -> Output:
        vectors, sources, profiles = self.setup.vectors(context)[0], self.setup.sources(context), []
        for number in range(self.start, self.stop):
            context.progress((number - self.start) / (self.stop - self.start))
            bags = self.setup.sampler.draw(number, sources).bags
            profiles.append(self.setup.deployed.profiles(context, vectors, bags))
        return {"profiles": safetensors.numpy.save({"profiles": np.stack(profiles)})}


class RunTrials(Step, name="stego.trials"):
    """Returns a row of `samples` for each trial, and the scores of its `users` with the guilty one's first."""

    setup: TrialSetup
    innocents: Ref | None
    start: int
    stop: int

    def run(self, context: Context) -> Output:
        deployed, sampler, numbers = self.setup.deployed, self.setup.sampler, range(self.start, self.stop)
        vectors, covers = self.setup.vectors(context)
        sources = self.setup.sources(context)
        trials = [sampler.draw(number, sources) for number in numbers]
        bags = np.stack([trial.guilty_bag(covers, self.setup.hidden) for trial in trials])
        guilty = deployed.profiles(context, vectors, bags)
        innocents = (
            safetensors.numpy.load(context.data(self.innocents, "profiles"))["profiles"] if self.innocents else None
        )
        ranks, rows = [], []
        for index, (number, trial) in enumerate(zip(numbers, trials, strict=True)):
            context.progress(index / len(trials))
            profiles = deployed.profiles(context, vectors, trial.bags) if innocents is None else innocents[index].copy()
            if self.setup.hidden:
                profiles[trial.guilty] = guilty[index]
            scores = deployed.scores(profiles, seeds.stream(sampler.seed, "detector", number))
            ranks.append(1 + np.lexsort([trial.ties, -scores]).tolist().index(trial.guilty))
            rows.append(np.roll(scores, -trial.guilty))
        users = np.array(rows, np.float64)
        samples = {
            "sample": np.array(numbers),
            "outcome": ["failure" if rank == 1 else "success" for rank in ranks],  # The steganographer's, as attacker.
            "queries": np.zeros(len(ranks), np.int64),
            "distance": pa.nulls(len(ranks), pa.float64()),
            "rank": ranks,
            "guilty_score": users[:, 0],
            "best_innocent_score": users[:, 1:].max(1),
        }
        return {"samples": pa.table(samples), "users": users.tobytes()}
