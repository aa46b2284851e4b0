"""The step that searches with one cell's queries, and judges the results."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from quintain.core.doubts import FAILS_UNDEFENDED, NOTHING_TO_TRY
from quintain.core.spec import Spec
from quintain.core.steps import Array, Context, Output, Step
from quintain.core.summary import Curve
from quintain.tasks.images.diffusion.filters import ssim
from quintain.tasks.querying.review import AttackRows, review
from quintain.tasks.retrieval.database import Codes, Collection
from quintain.tasks.retrieval.hasher import Encoder
from quintain.tasks.retrieval.pictures import ShownQuery, pictures_of
from quintain.tasks.retrieval.ranking import Convention, Ties, distances, packed, sharing
from quintain.tasks.retrieval.shards import Queries
from quintain.tasks.retrieval.summary import SAMPLES, summarise
from quintain.tasks.retrieval.threat import Threat

_SHOWN = 3
_CURVE_POINTS = 30


class Route(Spec):
    """A shard's way to the hash model."""

    sent: Queries
    """Attacked, if the cell has an attack."""
    seen: Queries
    """Those purified, if it has a purifier."""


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
        for place, (sample, stages, outputs) in enumerate(self._queries(context, len(rows))):
            context.progress(place / len(rows))
            wanted = {"map": own[place], "t_map": index.labels[targets[place]]}
            sample["target"] = int(targets[place])
            if not sample.get("error"):
                relevant = {name: sharing(index.packed, packed(labels[None])[:, 0]) for name, labels in wanted.items()}
                sample |= index.score(outputs["seen"], relevant)
                if sample["attacked"]:
                    before = index.precisions(outputs["clean"], relevant)
                    if before["t_map"] <= before["map"]:
                        sample["outcome"] = "success" if sample["t_map"] > sample["map"] else "failure"
                        if "sent" in outputs:
                            bare = index.precisions(outputs["sent"], relevant)
                            sample["undefended_success"] = bare["t_map"] > bare["map"]
                if len(shown) < _SHOWN and (sample["attacked"] or not self.attacked):
                    shown.append(ShownQuery(rows[place], stages, self._found(context, index, stages), relevant))
            samples.append(sample)
        _doubt_weak_attack(samples)
        table = pa.Table.from_pylist(samples, SAMPLES)
        pictures = pictures_of(context, self.collection.database, shown)
        found = review(context, [(self.attack, table)])
        found.warnings += self._warnings(table, index, own)
        return {**summarise(table, found, index.curves(), pictures), "samples": table}

    def _queries(
        self, context: Context, count: int
    ) -> Iterator[tuple[dict[str, Any], dict[str, Array], dict[str, Array]]]:
        """Each query's row so far, its image at each stage that it has, and the model's output at each."""
        chosen = self.threat.attacked(count, self.collection.seed) & bool(self.attacked)
        forward, start = context.forward(self.encoder.network), 0
        for shard, route in enumerate(self.attacked or self.spared):
            clean = route.sent.replace(step=None).images(context)
            mask, start = chosen[start : start + len(clean)], start + len(clean)
            sent, seen, seconds = clean.copy(), clean.copy(), np.full(len(clean), np.nan)
            for routes, where in ((self.attacked, mask), (self.spared, ~mask)):
                if where.any():
                    taken = routes[shard]
                    sent[where], seen[where] = taken.sent.images(context)[where], taken.seen.images(context)[where]
                    if taken.seen != taken.sent and taken.seen.step:
                        seconds[where] = context.table(taken.seen.step, "examples", ["seconds"])[0].to_numpy()[where]
            outputs = {"clean": forward(clean, output="raw"), "seen": forward(np.nan_to_num(seen), output="raw")}
            if self.attacked and route.seen != route.sent:
                outputs["sent"] = forward(np.nan_to_num(sent), output="raw")
            distance, likeness = self.threat.distance(sent, clean), ssim(torch.tensor(seen), torch.tensor(clean))
            for i, row in enumerate(route.sent.rows):
                sample = {"sample": row, "outcome": "skipped", "attacked": bool(mask[i])}
                sample["queries"] = self.gradients * int(mask[i])
                if error := self._objection(sent[i], seen[i], float(distance[i]), outputs["seen"][i]):
                    yield sample | {"outcome": "error", "error": error}, {}, {}
                    continue
                left = float(np.square(seen[i] - clean[i]).mean())
                measures: dict[str, Any] = {
                    "distance": float(distance[i]) if mask[i] else None,
                    "doubt": NOTHING_TO_TRY if mask[i] and not distance[i] else None,
                    "squared_change": float(np.square(sent[i] - clean[i]).mean()) if self.attacked else None,
                    "psnr": -10 * np.log10(left) if left else None,
                    "ssim": float(likeness[i]) if left else None,
                    "purify_ms": None if np.isnan(seconds[i]) else 1000 * seconds[i],
                }
                stages = {"clean": clean[i]} | ({"attacked": sent[i]} if mask[i] else {})
                stages |= {} if np.isnan(seconds[i]) else {"purified": seen[i]}
                yield sample | measures, stages, {stage: output[i] for stage, output in outputs.items()}

    def _objection(self, sent: Array, seen: Array, distance: float, output: Array) -> str | None:
        if not (sent.min() >= 0 and sent.max() <= 1):
            return "the attack's image is not finite or not in [0, 1]"
        if self.bound and distance > self.threat.eps * (1 + 1e-5) + 1e-6:
            return "the attack's image is outside the radius"
        if not np.isfinite(seen).all():
            return "the purified image is not finite"
        return None if np.isfinite(output).all() else "the hash model's output is not finite"

    def _found(self, context: Context, index: "_Index", stages: dict[str, Array]) -> dict[str, dict[str, Array]]:
        outputs = context.forward(self.encoder.network)(np.stack(list(stages.values())), output="raw")
        return {stage: index.distances(output) for stage, output in zip(stages, outputs, strict=True)}

    def _warnings(self, table: pa.Table, index: "_Index", own: Array) -> Iterator[str]:
        distance = table["distance"].drop_null().to_numpy()
        if not self.bound and len(distance) and distance.max() > self.threat.eps:
            yield (
                f"This attack has no radius: it reached {distance.max():.3g}, against an eps of {self.threat.eps:.3g}. "
                "Set `bounded: true` to hold it to the threat."
            )
        if unmatched := int((~own[:, index.labels.any(axis=0)].any(axis=1)).sum()):
            yield f"{unmatched} queries share a label with no database item, and score 0."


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
