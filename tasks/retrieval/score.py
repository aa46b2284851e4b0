"""The step that searches with one cell's queries, and judges the results."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from quintain.core.doubts import FAILS_UNDEFENDED, NOTHING_TO_TRY
from quintain.core.steps import Array, Context, Output, Step
from quintain.core.summary import Curve
from quintain.tasks.querying.review import AttackRows, review
from quintain.tasks.retrieval.database import Codes, Collection
from quintain.tasks.retrieval.hasher import Encoder
from quintain.tasks.retrieval.pictures import ShownQuery, pictures_of
from quintain.tasks.retrieval.ranking import Convention, Ties, distances, packed, sharing
from quintain.tasks.retrieval.routes import Arrival, Route
from quintain.tasks.retrieval.summary import SAMPLES, over_draws, summarise
from quintain.tasks.retrieval.threat import Threat

_SHOWN = 3
_CURVE_POINTS = 30


class Score(Step, name="retrieval.score"):
    attack: AttackRows
    encoder: Encoder
    codes: Codes
    collection: Collection
    metric: Convention
    threat: Threat
    attacked: tuple[Route, ...]
    """Empty where no query is attacked."""
    spared: tuple[Route, ...]
    """Empty where every query is."""
    bound: bool = True
    gradients: int = 0

    def run(self, context: Context) -> Output:
        rows = [row for route in self.attacked or self.spared for row in route.sent.rows]
        index = _Index(context, self)
        own = self.collection.queries.label_sets(context, self.collection.classes)[rows]
        targets = np.concatenate(self.collection.targets(context, rows))
        samples = []
        shown: list[ShownQuery] = []
        for place, (attacked, clean, arrival) in enumerate(self._arrivals(context, len(rows))):
            context.progress(place / len(rows))
            sample: dict[str, Any] = {"sample": rows[place], "attacked": attacked, "target": int(targets[place])}
            sample |= {"outcome": "skipped", "queries": self.gradients * attacked}
            samples.append(sample)
            distance = float(self.threat.distance(arrival.sent[None], clean.sent[None])[0])
            if error := self._objection(arrival, distance):
                sample |= {"outcome": "error", "error": error}
                continue
            wanted = {"map": own[place], "t_map": index.labels[targets[place]]}
            relevant = {name: sharing(index.packed, packed(labels[None])[:, 0]) for name, labels in wanted.items()}
            draws = [index.score(output, relevant) for output in arrival.outputs]
            sample |= over_draws(draws) | arrival.measures
            sample["squared_change"] = float(np.square(arrival.sent - clean.sent).mean()) if self.attacked else None
            if attacked:
                sample |= {"distance": distance, "doubt": None if distance else NOTHING_TO_TRY}
                if not _redirected(index.precisions(clean.undefended, relevant)):
                    sample["outcome"] = "success" if 2 * sum(map(_redirected, draws)) >= len(draws) else "failure"
                    if arrival.purified is not None:
                        sample["undefended_success"] = _redirected(index.precisions(arrival.undefended, relevant))
            if len(shown) < _SHOWN and (attacked or not self.attacked):
                stages = {"clean": (clean.sent, clean.undefended)}
                stages |= {"attacked": (arrival.sent, arrival.undefended)} if attacked else {}
                stages |= {} if arrival.purified is None else {"purified": (arrival.purified, arrival.outputs[0])}
                images = {stage: image for stage, (image, _) in stages.items()}
                nearness = {stage: index.distances(output) for stage, (_, output) in stages.items()}
                shown.append(ShownQuery(rows[place], images, nearness, relevant))
        _doubt_weak_attack(samples)
        table = pa.Table.from_pylist(samples, SAMPLES)
        pictures = pictures_of(context, self.collection.database, shown)
        found = review(context, [(self.attack, table)])
        found.warnings += self._warnings(table, index, own)
        return {**summarise(table, found, index.curves(), pictures), "samples": table}

    def _arrivals(self, context: Context, count: int) -> Iterator[tuple[bool, Arrival, Arrival]]:
        """Whether each query is attacked, how it would arrive clean and undefended, and how it does."""
        chosen = iter((self.threat.attacked(count, self.collection.seed) & bool(self.attacked)).tolist())
        for shard, route in enumerate(self.attacked or self.spared):
            clean = Route(sent=route.sent.replace(step=None)).follow(context, self.encoder)
            mask: list[bool] = list(itertools.islice(chosen, len(clean)))
            taken = {
                way: (self.attacked if way else self.spared)[shard].follow(context, self.encoder) for way in {*mask}
            }
            yield from ((attacked, clean[i], taken[attacked][i]) for i, attacked in enumerate(mask))

    def _objection(self, arrival: Arrival, distance: float) -> str | None:
        if not (arrival.sent.min() >= 0 and arrival.sent.max() <= 1):
            return "the attack's image is not finite or not in [0, 1]"
        if self.bound and distance > self.threat.eps * (1 + 1e-5) + 1e-6:
            return "the attack's image is outside the radius"
        return arrival.error

    def _warnings(self, table: pa.Table, index: "_Index", own: Array) -> Iterator[str]:
        distance = table["distance"].drop_null().to_numpy()
        if not self.bound and len(distance) and distance.max() > self.threat.eps:
            yield (
                f"This attack has no radius: it reached {distance.max():.3g}, against an eps of {self.threat.eps:.3g}. "
                "Set `bounded: true` to hold it to the threat."
            )
        if unmatched := int((~own[:, index.labels.any(axis=0)].any(axis=1)).sum()):
            yield f"{unmatched} queries share a label with no database item, and score 0."


def _redirected(precisions: dict[str, float]) -> bool:
    return precisions["t_map"] > precisions["map"]


def _doubt_weak_attack(samples: list[dict[str, Any]]) -> None:
    """A purifier earns nothing against an attack that fails on most queries without it."""
    tried = [sample for sample in samples if "undefended_success" in sample]
    failed = [sample for sample in tried if not sample["undefended_success"]]
    for sample in failed if 2 * len(failed) > len(tried) else ():
        sample["doubt"] = sample["doubt"] or FAILS_UNDEFENDED


class _Index:
    """The database, ready to be searched. It also sums the precision and recall of the searches that it scores."""

    def __init__(self, context: Context, step: Score) -> None:
        self.metric, self.labels = step.metric, step.collection.labels(context)
        self.packed = packed(self.labels)
        self.codes = {"": packed(step.codes.read(context))}
        if step.encoder.text:
            self.codes["i2t_"] = packed(step.codes.read(context, "text"))
        items = len(self.labels)
        spaced = [np.geomspace(1, items, _CURVE_POINTS), np.linspace(1, items, _CURVE_POINTS)]
        self.ranks = np.unique(np.concatenate(spaced).round())
        self.traces: dict[str, list[Array]] = defaultdict(list)

    def distances(self, output: Array) -> dict[str, Array]:
        code = packed(output[None] >= 0)[:, 0]
        return {side: distances(codes, code) for side, codes in self.codes.items()}

    def precisions(self, output: Array, relevant: dict[str, Array]) -> dict[str, float]:
        return {
            side + name: self.metric.average_precision(distance, mask)
            for side, distance in self.distances(output).items()
            for name, mask in relevant.items()
        }

    def score(self, output: Array, relevant: dict[str, Array]) -> dict[str, float]:
        for side, distance in self.distances(output).items():
            for name, mask in relevant.items():
                hits = Ties.of(distance, mask).hits_within(self.ranks)
                if hits[-1]:
                    curve = f"{side}{'target_' * (name == 't_map')}precision_by_recall"
                    self.traces[curve].append(np.stack([hits / hits[-1], hits / self.ranks]))
        return self.precisions(output, relevant)

    def curves(self) -> list[Curve]:
        means = {name: np.mean(traces, axis=0).tolist() for name, traces in self.traces.items()}
        return [Curve(name=name, x_label="recall", x=x, y=y) for name, (x, y) in means.items()]
