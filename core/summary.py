"""What a family reports of one cell."""

from quintain.core.spec import Spec


class Metric(Spec):
    """A figure with its 95% interval. It is null when there is nothing to measure."""

    metric: str
    value: float | None
    low: float | None
    high: float | None
    n: int


class Curve(Spec):
    name: str
    x_label: str
    x: tuple[float, ...]
    y: tuple[float, ...]


class Summary(Spec):
    metrics: tuple[Metric, ...]
    curves: tuple[Curve, ...] = ()
    warnings: tuple[str, ...] = ()
    """Reasons to distrust the metrics."""

    def output(self) -> dict[str, bytes]:
        """This summary as the output of a step."""
        return {"summary": self.model_dump_json().encode()}
