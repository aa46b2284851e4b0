"""What a cell looks like: a few broken images, and the victim's outputs before and after a defense changes them."""

import functools
from collections import Counter
from typing import Any

import numpy as np

from quintain.core import seeds, stored_examples
from quintain.core.pictures import PICTURES, Chart, Gallery, Picture, Series, Strip, Tile
from quintain.core.steps import Array, Context, Needs, Output, Ref, Step
from quintain.tasks.blackbox.detection import DetectionDefense
from quintain.tasks.blackbox.harness.rejection import REJECTED
from quintain.tasks.blackbox.harness.system import System
from quintain.tasks.blackbox.setting import Setting
from quintain.tasks.blackbox.steps.defended import DefendedStep
from quintain.tasks.images.data.split import Split
from quintain.tasks.images.defense import Defense, Undefended
from quintain.tasks.querying.outcomes import read_samples

_STRIPS = 8
_FEWEST_POINTS, _MOST_POINTS = 16, 200
_COLOURS = 10
_BATCH = 16


def illustrated(setting: Setting, summary: Ref, shards: tuple[Ref, ...]) -> Ref:
    """The step that stands in for a cell's summary, with pictures added. A search's trials go without."""
    if setting.data.part == "validation":
        return summary
    victim, rows, maps = setting.victim, tuple(setting.rows[:_MOST_POINTS]), []
    common = {"split": setting.test.only(setting.planner, rows), "classes": victim.classes}
    parts = (part for part in setting.defense.parts(Defense) if not isinstance(part, DetectionDefense))
    if len(rows) >= _FEWEST_POINTS and any(part.stage == "output" for part in parts):
        for defense in (Undefended(), setting.defense):
            step = OutputMap(
                network=victim.network, check=setting.check, defense=defense, rows=rows, seed=setting.seed, **common
            )
            needs = Needs(seconds=0.5 + len(rows) * victim.seconds, resident=True)
            maps.append(setting.planner.add(step, f"t-SNE of the outputs behind {defense.title}", needs))
    pictures = Illustrate(summary=summary, shards=shards, maps=maps, split=setting.test, classes=victim.classes)
    return setting.planner.add(pictures, "pictures")


class Illustrate(Step, name="blackbox.illustrate"):
    summary: Ref
    shards: tuple[Ref, ...]
    maps: tuple[Ref, ...]
    split: Split
    classes: tuple[str, ...] | None

    def run(self, context: Context) -> Output:
        strips: list[Strip] = []
        for shard in self.shards:
            if len(strips) < _STRIPS:
                strips += self._strips(context, shard, _STRIPS - len(strips))
        pictures: list[Picture] = []
        if strips:
            pictures.append(Gallery(title="The first images that it broke", strips=tuple(strips)))
        table = read_samples(context, self.shards)
        if len(stages := Counter(table["stage"].drop_null().to_pylist())) > 1:
            pictures.append(_bars("Which stage broke them", stages))
        if table["clean_rejected"].drop_null():
            pictures.append(_bars("What the detector did", Counter(map(_fate, table.to_pylist()))))
        pictures += [chart for ref in self.maps for chart in PICTURES.validate_json(context.data(ref, "pictures"))]
        output = {"summary": context.data(self.summary, "summary"), "scores": context.table(self.summary, "scores")}
        return output | ({"pictures": PICTURES.dump_json(tuple(pictures))} if pictures else {})

    def _strips(self, context: Context, shard: Ref, most: int) -> list[Strip]:
        broken = [row for row in context.table(shard, "samples").to_pylist() if row["outcome"] == "success"][:most]
        if not broken:
            return []
        samples = [row["sample"] for row in broken]
        attacked = stored_examples.by_sample(functools.partial(context.table, shard), samples)
        images, _ = self.split.load(context, samples)
        return [
            Strip(
                label=f"image {row['sample']}, at query {row['queries']}",
                tiles=(
                    Tile.of(image, f"clean: {_name(self.classes, row['label'])}"),
                    Tile.of(attacked[row["sample"]], f"attacked: {_name(self.classes, row['prediction'])}", "bad"),
                    Tile.of_difference(attacked[row["sample"]], image),
                ),
            )
            for row, image in zip(broken, images, strict=True)
        ]


class OutputMap(DefendedStep, name="blackbox.output-map"):
    """t-SNE (van der Maaten and Hinton, 2008) of the probabilities that clean images get, by their true class."""

    classes: tuple[str, ...] | None

    def run(self, context: Context) -> Output:
        from sklearn.manifold import TSNE

        outputs, labels = self._outputs(context)
        if len(labels) < _FEWEST_POINTS or not np.ptp(outputs, axis=0).any():
            return {"pictures": PICTURES.dump_json(())}
        spread = (outputs - outputs.mean(axis=0)) / outputs.std(axis=0).max()  # SAT leaves only tiny differences.
        start = seeds.stream(self.seed, "t-SNE").normal(0, 1e-4, (len(labels), 2))
        embedding = TSNE(perplexity=min(30, len(labels) / 4), max_iter=500, init=start, method="exact")
        points = embedding.fit_transform(spread).astype(float).round(2)

        found, counts = np.unique(labels, return_counts=True)
        named = np.sort(found[np.argsort(-counts, kind="stable")][: _COLOURS - (len(found) > _COLOURS)])
        groups = {_name(self.classes, label): labels == label for label in named.tolist()}
        groups["other classes"] = ~np.isin(labels, named)
        series = [
            Series(name=name, x=points[own, 0].tolist(), y=points[own, 1].tolist())
            for name, own in groups.items()
            if own.any()
        ]
        title = f"t-SNE of the outputs {'before' if isinstance(self.defense, Undefended) else 'after'} the defense"
        return {"pictures": PICTURES.dump_json((Chart(kind="points", title=title, series=tuple(series)),))}

    def _outputs(self, context: Context) -> tuple[Array, Array]:
        system, outputs, labels = self.system(context, System), [], []
        for images, truth, row_seeds in self.batches(context, _BATCH, "map"):
            scores, faults = system.scores(images, row_seeds)
            outputs.append(np.delete(np.exp(scores, dtype=float), list(faults), axis=0))
            labels.append(np.delete(truth, list(faults)))
        return np.concatenate(outputs), np.concatenate(labels)


def _bars(title: str, counts: Counter[str]) -> Chart:
    bars = (Series(name=name, x=[place], y=[count]) for place, (name, count) in enumerate(counts.most_common(), 1))
    return Chart(kind="bars", title=title, y_label="images", series=tuple(bars))


def _fate(row: dict[str, Any]) -> str:
    if row["clean_rejected"]:
        return "clean image rejected"
    if row["outcome"] == "failure":
        return "example rejected" if row["prediction"] == REJECTED else "no example fooled it"
    return "example let through" if row["outcome"] == "success" else str(row["outcome"])


def _name(classes: tuple[str, ...] | None, label: int) -> str:
    return classes[label] if classes and label < len(classes) else str(label)
