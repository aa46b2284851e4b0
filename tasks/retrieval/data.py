"""The `data` section of a retrieval campaign."""

from collections.abc import Callable, Iterable
from typing import Any

from pydantic import field_validator

from quintain.core.campaign import Planner
from quintain.core.errors import SettingError, blame
from quintain.tasks.images.data.classes import classes_to_learn, plain
from quintain.tasks.images.data.section import ImageData
from quintain.tasks.images.data.source import Source
from quintain.tasks.images.data.split import Frame, Split


class RetrievalData(ImageData):
    multi_label = True

    database: Source | None = None
    """The items to search among. By default `train`. `test` holds the queries."""

    @field_validator("database")
    @classmethod
    def _take_training_part(cls, source: Any) -> Any:
        return source if source is None or source.part else source.model_copy(update={"part": "train"})

    def source(self, part: str) -> Source:
        return super().source("train" if part == "database" and self.train and not self.database else part)

    def classes_of(self, planner: Planner, own: tuple[str, ...] | None, outputs: Callable[[], int]) -> None:
        """A backbone loses its classifier, so its outputs need match no labels."""

    def part_for(self, planner: Planner, part: str, frame: Frame, rows: Iterable[int] | None = None) -> Split:
        """A part whose labels are numbered as every other's are."""
        return self.split(planner, part, frame, self._names(planner), rows)

    def class_count(self, planner: Planner, frame: Frame) -> int:
        parts = ["database", "test"] + ["train"] * bool(self.train)
        counts = [self.part_for(planner, part, frame, ()).class_count(planner) for part in parts]
        readers = {part: self.reader(planner, part) for part in parts}
        widths = {
            part: len(r.sets.T) for part, r in readers.items() if r.sets is not None and r.flagged and not r.classes
        }
        if len(set(widths.values())) > 1:
            found = ", ".join(f"{width} in {part}" for part, width in widths.items())
            raise SettingError("data", f"its parts have different numbers of label columns: {found}.")
        return max(*counts, len(self._names(planner) or ()))

    def _names(self, planner: Planner) -> tuple[str, ...] | None:
        """The training classes in their order, then any that only the database or the queries have."""
        if listed := self.listed_classes(planner):
            return listed
        names: dict[str, str] = {}
        for part in ["train"] * bool(self.train) + ["database", "test"]:
            with blame(f"data.{part}"):
                for name in classes_to_learn(self.reader(planner, part)) or ():
                    names.setdefault(plain(name), name)
        return tuple(names.values()) or None
