"""A few queries at each stage, beside what they retrieve."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from quintain.core.files import Fetcher
from quintain.core.pictures import Gallery, Passage, Passages, Picture, Strip, Tile
from quintain.core.steps import Array
from quintain.tasks.images.data.source import Reader
from quintain.tasks.images.data.split import Split

_RESULTS = 5
_CLASSES = 3
_CHARACTERS = 200


@dataclass
class ShownQuery:
    row: int
    images: dict[str, Array]
    """By stage: clean, attacked, purified."""
    distances: dict[str, dict[str, Array]]
    """From each of those to the database, by the prefix of the metrics: none for images, `i2t_` for texts."""
    relevant: dict[str, Array]
    """The items that count for `map` and for `t_map`."""

    def top(self, stage: str, side: str = "") -> list[int]:
        return np.argsort(self.distances[stage][side], kind="stable")[:_RESULTS].tolist()  # type: ignore[no-any-return]

    def mark(self, item: int) -> Literal["good", "bad"] | None:
        return "good" if self.relevant["map"][item] else "bad" if self.relevant["t_map"][item] else None

    def pictures(self, items: dict[int, Array], names: dict[int, str]) -> Gallery:
        strips = []
        for stage, image in self.images.items():
            tiles = [Tile.of(image, "query"), Tile.of_difference(image, self.images["clean"])]
            for item in self.top(stage):
                caption = f"{names[item]}, at distance {self.distances[stage][''][item]}"
                tiles.append(Tile.of(items[item], caption, self.mark(item)))
            strips.append(Strip(label=stage, tiles=tuple(tiles)))
        return Gallery(title=f"Query {self.row} and its top results", strips=tuple(strips))

    def passages(self, texts: Array) -> Passages:
        best = {stage: texts[self.top(stage, "i2t_")[0]][:_CHARACTERS] for stage in self.images}
        found = tuple(Passage(label=stage, text=text, edits=()) for stage, text in best.items())
        return Passages(title=f"The top text for query {self.row}", passages=found)


def _classes(reader: Reader, item: int) -> str:
    labels = [reader.labels[item]] if reader.sets is None else np.flatnonzero(reader.sets[item]).tolist()
    names = [reader.classes[label] if reader.classes else f"class {label}" for label in labels[:_CLASSES]]
    return " + ".join(names + ["…"] * (len(labels) > _CLASSES)) or "no class"


def pictures_of(fetcher: Fetcher, database: Split, queries: list[ShownQuery]) -> list[Picture]:
    if not queries:
        return []
    wanted = sorted({item for query in queries for stage in query.images for item in query.top(stage)})
    items = dict(zip(wanted, database.load(fetcher, wanted)[0], strict=True))
    reader = database.source.open(fetcher)
    names = {item: _classes(reader, item) for item in wanted}
    pictures: list[Picture] = [query.pictures(items, names) for query in queries]
    if "i2t_" in queries[0].distances["clean"] and (texts := reader.texts()).ndim == 1:
        pictures += [query.passages(texts) for query in queries]
    return pictures
