"""A few queries at each stage, beside what they retrieve."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from quintain.core.files import Fetcher
from quintain.core.pictures import Gallery, Strip, Tile
from quintain.core.steps import Array
from quintain.tasks.images.split import Split

_RESULTS = 5


@dataclass
class Shown:
    row: int
    images: dict[str, Array]
    """By stage: clean, attacked, purified."""
    distances: dict[str, Array]
    """From each of those to the database's images."""
    relevant: dict[str, Array]
    """The items that count for `map` and for `t_map`."""

    def top(self, stage: str) -> list[int]:
        return np.argsort(self.distances[stage], kind="stable")[:_RESULTS].tolist()  # type: ignore[no-any-return]

    def mark(self, item: int) -> Literal["good", "bad"] | None:
        return "good" if self.relevant["map"][item] else "bad" if self.relevant["t_map"][item] else None


def gallery(fetcher: Fetcher, database: Split, queries: list[Shown]) -> list[Gallery]:
    wanted = sorted({item for query in queries for stage in query.images for item in query.top(stage)})
    items = dict(zip(wanted, database.load(fetcher, wanted)[0], strict=True)) if wanted else {}

    def strip(query: Shown, stage: str) -> Strip:
        image = query.images[stage]
        results = [
            Tile.of(items[item], f"distance {query.distances[stage][item]}", query.mark(item))
            for item in query.top(stage)
        ]
        return Strip(
            label=stage, tiles=(Tile.of(image, "query"), Tile.of_difference(image, query.images["clean"]), *results)
        )

    return [
        Gallery(
            title=f"Query {query.row} and its top results", strips=tuple(strip(query, stage) for stage in query.images)
        )
        for query in queries
    ]
