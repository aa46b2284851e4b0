"""From a cell's trials to its metrics, curves, warnings and pictures."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from scipy import stats

from quintain.core import seeds
from quintain.core.pictures import Chart, Matrix, Picture, Series
from quintain.core.steps import Array, Context, Output, Ref, Step
from quintain.core.summary import Curve, Metric, Summary
from quintain.tasks.stego.shards import describe
from quintain.tasks.stego.trials.intervals import CoverError
from quintain.tasks.stego.trials.steps import TrialSetup

_SHOWN_TRIALS = 200
_SHOWN_NODES = 40
_FEWEST_BY_TEXTURE = 50
_THRESHOLDS = np.arange(1, 20) / 20


class Summarise(Step, name="stego.summarise"):
    setup: TrialSetup
    batches: tuple[Ref, ...]
    decoded_for_training: tuple[Ref, ...]
    thresholds: tuple[float, ...]
    cost: Ref | None

    def run(self, context: Context) -> Output:
        sampler, deployed, hidden = self.setup.sampler, self.setup.deployed, self.setup.hidden
        samples = pa.concat_tables(context.table(each, "samples") for each in self.batches)
        users = np.concatenate([np.frombuffer(context.data(each, "users")) for each in self.batches])
        users, ranks = users.reshape(-1, sampler.users), samples["rank"].to_numpy()
        sources = self.setup.sources(context)
        given = np.sort(np.concatenate(sources))
        described = describe(context, self.setup.decoded, ["photo", "source", "texture"]).take(given)
        photos, source, texture = (each.to_numpy() for each in described.columns)
        vectors, covers = self.setup.vectors(context)
        evidence = deployed.evidence(context, vectors, vectors[-covers:].mean(0) - vectors[:covers].mean(0))
        seed = seeds.derive(sampler.seed, "bootstrap")
        before, after = evidence[:covers][given], evidence[-covers:][given]
        error = CoverError.estimate(before, after, source if len(sources) > 1 else photos, sampler.images, hidden, seed)

        found = [error.top1(int((ranks == 1).sum()), len(ranks), sampler.users), error.rank(ranks, sampler.users)]
        curves = []
        if (probabilities := deployed.detector.probabilities(users)) is not None:
            guilty, innocent = np.split(probabilities, [int(hidden > 0)], axis=1)
            for threshold in self.thresholds:
                found += at_threshold(error, guilty > threshold, innocent > threshold, f"at_{threshold:g}")
            curves = list(_curves(guilty, innocent))
        if hidden and len(given) >= _FEWEST_BY_TEXTURE:
            curves.append(auc_by_texture(before, after, texture))
        if self.cost:
            found += Summary.model_validate_json(context.data(self.cost, "cost")).metrics

        warnings = []
        if not sampler.distinct:
            warnings.append(
                f"All trials are drawn from {len(given):,} covers of {len(set(photos.tolist())):,} photographs. "
                "The intervals allow for that, and more trials cannot narrow them beyond it."
            )
        if left_out := describe(context, self.decoded_for_training + self.setup.decoded, ["name"], "left_out")[
            0
        ].to_pylist():
            warnings.append(f"Flat or tiny covers were left out: {len(left_out)}, the first being {left_out[0]}.")
        scores = {"sample": samples["sample"], "top1_accuracy": (ranks == 1) * 1.0, "mean_rank": ranks * 1.0}
        summary = Summary(metrics=tuple(found), curves=tuple(curves), warnings=tuple(warnings))
        return summary.output(pa.table(scores), list(self._pictures(context, vectors, covers, users)))

    def _pictures(self, context: Context, vectors: Array, covers: int, users: Array) -> Iterator[Picture]:
        shown = users[:_SHOWN_TRIALS]
        both = {"guilty user": shown[:, 0], "highest innocent user": shown[:, 1:].max(1)}
        series = [Series(name=name, x=tuple(range(len(y))), y=y.round(4).tolist()) for name, y in both.items()]
        yield Chart(kind="points", title="Scores by trial", x_label="trial", y_label="score", series=tuple(series))
        if not (model := self.setup.deployed.model):
            return
        trial, hidden, forward = (
            self.setup.sampler.draw(0, self.setup.sources(context)),
            self.setup.hidden,
            context.forward(model),
        )
        guilty = trial.guilty_bag(covers, hidden)[trial.slots.argsort()]
        bags = vectors[np.stack([guilty, trial.bags[trial.guilty - 1]])]
        if not (attention := forward(bags[:1], view="attention")[0]).size:
            return
        kinds = {"stego": range(hidden), "cover": range(hidden, len(guilty))}
        series = [Series(name=name, x=tuple(x), y=attention[x].tolist()) for name, x in kinds.items() if x]
        title = "Attention on the first guilty user's images"
        yield Chart(kind="bars", title=title, x_label="image", y_label="attention", series=tuple(series))
        nodes = np.unique(np.linspace(0, len(guilty) - 1, _SHOWN_NODES).astype(int))
        whose = (f"the guilty user, whose first {(nodes < hidden).sum()} are stego", "an innocent user")
        for name, adjacency in zip(whose, forward(bags, view="adjacency"), strict=True):
            values = adjacency[np.ix_(nodes, nodes)].astype(float).round(3).tolist()
            yield Matrix(title=f"First adjacency among {len(nodes)} images of {name}", values=values)


def at_threshold(error: CoverError, guilty: Array, innocent: Array, suffix: str) -> list[Metric]:
    """From whether each user was flagged. Precision's interval joins the worst ends of the two rates'."""
    true, false = error.flagged(guilty, innocent)
    flagged = int(guilty.sum() + innocent.sum())

    def precision(true_rate: float | None, false_rate: float | None) -> float | None:
        if true_rate is None or false_rate is None or not flagged:
            return None
        return true_rate * guilty.size / (true_rate * guilty.size + false_rate * innocent.size)

    value, low, high = map(precision, (true.value, true.low, true.high), (false.value, false.high, false.low))
    found = true.replace(metric=f"precision_{suffix}", value=value, low=low, high=high, n=flagged, better="higher")
    return [found, false.replace(metric=f"false_positive_rate_{suffix}", better="lower")]


def auc_by_texture(covers: Array, stegos: Array, texture: Array) -> Curve:
    """How well single images' evidence tells stego from cover, in each tenth of the covers from the flattest up."""
    tenths = np.array_split(texture.argsort(kind="stable"), 10)
    y = [float(stats.mannwhitneyu(stegos[rows], covers[rows]).statistic) / len(rows) ** 2 for rows in tenths]
    x = [float(np.median(texture[rows])) for rows in tenths]
    return Curve(name="image_auc_by_texture", x_label="mean difference of neighbouring pixels", x=tuple(x), y=tuple(y))


def _curves(guilty: Array, innocent: Array) -> Iterator[Curve]:
    true, false = (np.array([(each > x).sum() for x in _THRESHOLDS]) for each in (guilty, innocent))
    y = false / innocent.size
    yield Curve(name="false_positive_rate_by_threshold", x_label="threshold", x=_THRESHOLDS.tolist(), y=y.tolist())
    if guilty.size and (any_flagged := true + false > 0).any():
        x, y = _THRESHOLDS[any_flagged], true[any_flagged] / (true + false)[any_flagged]
        yield Curve(name="precision_by_threshold", x_label="threshold", x=x.tolist(), y=y.tolist())
