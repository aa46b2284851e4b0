"""What a defense costs when nobody attacks."""

import math

import numpy as np
from scipy import special

from quintain.core import metrics
from quintain.core.errors import QuintainError
from quintain.core.steps import Array, Context, Output, Ref
from quintain.core.summary import Metric, Summary
from quintain.tasks.blackbox.harness.system import System
from quintain.tasks.blackbox.steps.defended import DefendedStep
from quintain.tasks.blackbox.steps.summary import Outcomes, chance_warning
from quintain.tasks.images.defense import Undefended, calls_per_query
from quintain.tasks.images.victims.training import Trained
from quintain.tasks.nn.fitting import clock_for
from quintain.tasks.querying.outcomes import read_samples

_FOLDS = 10
_BATCH_VALUES = 2**17
_TIMINGS = 25


class Cost(DefendedStep, name="blackbox.cost"):
    """The summary of the attack `none`. Timings differ between runs, so no other cell holds any."""

    shards: tuple[Ref, ...]

    @property
    def most_queries(self) -> int:
        timed = min(len(self.rows), self._batch_size) * _TIMINGS
        return super().most_queries + timed * (calls_per_query(self.defense) + 1)

    @property
    def _batch_size(self) -> int:
        return max(4, _BATCH_VALUES // math.prod(self.split.frame.shape))

    def run(self, context: Context) -> Output:
        system = self.system(context, System)
        findings = system.findings
        outcomes = Outcomes.of(read_samples(context, self.shards))
        clean = outcomes.clean_accuracy
        if not clean.n:
            raise QuintainError("The defended victim answers none of the images.")

        distance, correct, answered = ClassDistance(), 0, 0
        for x, labels, row_seeds in self.batches(context, self._batch_size, "cost"):
            scores, faults = system.scores(x, row_seeds)
            for row in (row for row in range(len(x)) if row not in faults):
                distance.add(int(labels[row]), np.exp(scores[row]))
                correct += int(scores[row].argmax() == labels[row])
                answered += 1

        found = [clean, *outcomes.clean_rejection]
        if system.random:
            found.append(metrics.rate("one_draw_accuracy", correct, answered, "higher"))
        found += [distance.metric(), *self._timings(context, system)]
        if trained := self.network.parts(Trained):
            seconds = sum(float(context.data(part.weights, "seconds")) for part in trained)
            found.append(metrics.mean("training_seconds", [seconds], "lower"))
        return Summary(metrics=tuple(found), warnings=(*findings.mended, *chance_warning(clean, findings))).output()

    def _timings(self, context: Context, system: System) -> list[Metric]:
        """The time per image, and what the defense adds to its own network's, timed in turns on one batch."""
        x, _, row_seeds = next(self.batches(context, self._batch_size, "cost"))
        bare = System(context, self.network, system.findings, Undefended())
        clock = clock_for(context.device)
        seconds = np.empty((_TIMINGS, 2))
        for turn in range(_TIMINGS):
            context.progress(1)
            for index in (turn % 2, 1 - turn % 2):
                start = clock()
                (system, bare)[index].scores(x, row_seeds)
                seconds[turn, index] = clock() - start
        return [
            metrics.median("inference_ms", (1000 * seconds[:, 0] / len(x)).tolist(), (0, math.inf), "lower"),
            metrics.median("inference_overhead", (seconds[:, 0] / seconds[:, 1] - 1).tolist(), (-1, math.inf), "lower"),
        ]


class ClassDistance:
    """The mean Euclidean distance between the classes' mean outputs, with a jackknife interval.

    The SAT paper (§4.6) gives no formula. This reading has its scale: √2 for a model that is right and sure.
    """

    def __init__(self) -> None:
        self._sums: dict[int, Array] = {}  # label → (folds, outputs)
        self._counts: dict[int, Array] = {}  # label → (folds,)
        self._n = 0

    def add(self, label: int, probabilities: Array) -> None:
        if label not in self._sums:
            self._sums[label], self._counts[label] = np.zeros((_FOLDS, len(probabilities))), np.zeros(_FOLDS)
        # Each class starts at another fold and goes round, so that leaving one out thins the classes evenly.
        fold = int(label + self._counts[label].sum()) % _FOLDS
        self._sums[label][fold] += probabilities
        self._counts[label][fold] += 1
        self._n += 1

    def _over(self, folds: Array) -> float | None:
        from scipy.spatial.distance import pdist

        counts = {label: count[folds].sum() for label, count in self._counts.items()}
        means = [self._sums[label][folds].sum(axis=0) / count for label, count in counts.items() if count]
        return float(pdist(means).mean()) if len(means) > 1 else None

    def metric(self) -> Metric:
        value = self._over(np.ones(_FOLDS, bool))
        partial = [each for fold in range(_FOLDS) if (each := self._over(np.arange(_FOLDS) != fold)) is not None]
        low = high = None
        if value is not None and len(partial) == _FOLDS:
            half = float(special.stdtrit(_FOLDS - 1, 0.975) * np.sqrt((_FOLDS - 1) * np.var(partial)))
            low, high = max(0.0, value - half), value + half
        return Metric(metric="class_distance", value=value, low=low, high=high, n=self._n)
