"""What a family reports of one cell."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from quintain.core.pictures import PICTURES, Picture
from quintain.core.spec import Spec

if TYPE_CHECKING:
    import pyarrow as pa

Direction = Literal["higher", "lower"] | None


class Metric(Spec):
    """A figure with its 95% interval. It is null when there is nothing to measure."""

    metric: str
    value: float | None
    low: float | None
    high: float | None
    n: int
    unit: Literal["number", "fraction"] = "number"
    """A fraction of 1 is shown as a percentage."""
    better: Direction = None
    """Which way is better for the defender, if either is. A headline that does not say is better when higher."""


class Curve(Spec):
    name: str
    x_label: str
    x: tuple[float, ...]
    y: tuple[float, ...]


class Summary(Spec):
    metrics: tuple[Metric, ...]
    curves: tuple[Curve, ...] = ()
    warnings: tuple[str, ...] = ()
    """What a reader of the metrics should know."""
    doubts: tuple[str, ...] = ()
    """Reasons why they may flatter the defender. See `core.doubts`."""

    def output(self, scores: "pa.Table | None" = None, pictures: Sequence[Picture] = ()) -> dict[str, Any]:
        """This summary as the output of a step.

        `scores` lets two cells be compared sample by sample. It has the integer column `sample`, and a float column
        for each metric that is a mean over samples, null where a sample does not count.
        """
        output: dict[str, Any] = {"summary": self.model_dump_json().encode()}
        if scores is not None:
            output["scores"] = scores
        if pictures:
            output["pictures"] = PICTURES.dump_json(tuple(pictures))
        return output
