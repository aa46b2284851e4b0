"""A search file: what to vary, what to optimise and what must hold."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from quintain.core.campaign import Execution, OneOrMore
from quintain.core.plan import Shipped
from quintain.core.spec import Number, Spec
from quintain.core.submission import Submission
from quintain.core.work import Json
from quintain.db.searches import Stage
from quintain.jobs.planning.sweeps import text

MAX_TRIALS = 2000

Where = dict[str, Any]
"""Chooses cells: for each coordinate, a value or a list of values."""

_Whole = Annotated[int, Field(ge=-(2**53), le=2**53)]  # Optuna holds them as floats.


class Range(Spec):
    """The values of one setting."""

    uniform: tuple[Number, Number] | None = None
    loguniform: tuple[Annotated[Number, Field(gt=0)], Number] | None = None
    randint: tuple[_Whole, _Whole] | None = None
    """The upper end is left out, as in Ray Tune."""
    choice: tuple[Any, ...] | None = Field(None, min_length=1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError("needs exactly one of uniform, loguniform, randint and choice.")
        if not self.choice and self.ends[0] >= self.ends[1]:
            raise ValueError(f"its lower end, {self.ends[0]:g}, should be below its upper end.")
        return self

    @property
    def ends(self) -> tuple[float, float]:
        return self.uniform or self.loguniform or self.randint or (math.nan, math.nan)

    @property
    def points(self) -> Sequence[Any]:
        """Every value, or none if it is continuous."""
        return self.choice or (range(*self.randint) if self.randint else ())

    def holds(self, value: Any) -> bool:
        if self.points:
            return value in self.points
        return isinstance(value, int | float) and self.ends[0] <= value <= self.ends[1]


class Measure(Spec):
    metric: str
    where: Where = Field(default_factory=dict)
    """The cells to measure: the worst case over their attacks, averaged over any other coordinate."""

    @property
    def place(self) -> str:
        return ", ".join(f"{key}={text(value)}" for key, value in self.where.items())


class Objective(Measure):
    mode: Literal["min", "max"]

    @property
    def sign(self) -> int:
        """The factor that makes higher better."""
        return 1 if self.mode == "max" else -1


class Constraint(Measure):
    min: Number | None = None
    max: Number | None = None
    max_drop: Number | None = None
    """The most by which the metric may fall below that of the cells in `against`."""
    against: Where = Field(default_factory=lambda: {"defense": "none"})
    """What to change in `where` to find the reference for `max_drop`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if [self.min, self.max, self.max_drop].count(None) != 2:
            raise ValueError("needs exactly one of min, max and max_drop.")
        return self

    @property
    def reference(self) -> Measure | None:
        return None if self.max_drop is None else Measure(metric=self.metric, where=self.where | self.against)

    @property
    def title(self) -> str:
        bound = next(f"{key} {value:g}" for key in ("min", "max", "max_drop") if (value := vars(self)[key]) is not None)
        return f"{self.metric} ({', '.join(filter(None, (self.place, bound)))})"

    def excess(self, value: float) -> float:
        """By how much a measured value, or for `max_drop` a measured drop, breaks the bound."""
        if self.min is not None:
            return max(0.0, self.min - value)
        return max(0.0, value - (self.max_drop or self.max or 0))


class Search(Spec):
    name: str = Field(min_length=1, max_length=150)
    campaign: str | dict[str, Any]
    """A campaign file, relative to this one, or the campaign itself."""
    set: Json = Field(default_factory=dict)
    """Overrides for every trial, as with `--set`."""
    space: dict[str, Range] = Field(min_length=1)
    objective: Annotated[tuple[Objective, ...], OneOrMore] = Field(min_length=1)
    constraints: Annotated[tuple[Constraint, ...], OneOrMore] = ()
    trials: int | None = Field(None, ge=1, le=MAX_TRIALS)
    """By default 20, or the whole of a grid."""
    algorithm: Literal["tpe", "random", "grid"] = "tpe"
    halving: Annotated[int, Field(ge=2)] | Literal[False] = 3
    """About one trial in this many goes on to the next number of samples."""
    parallel: int = Field(2, ge=1, le=64)
    """Trials at once."""
    history: bool = False
    """Start from the trials of earlier searches that asked the same question of the same inputs."""
    baseline: Json = Field(default_factory=dict)
    """Overrides that make the settings with which the winner is compared."""
    seed: int = Field(0, ge=0, lt=2**63)
    priority: int | None = Field(None, ge=-1000, le=1000)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.algorithm == "grid":
            if continuous := [key for key, values in self.space.items() if not values.points]:
                raise ValueError(f"a grid takes choice or randint, but {continuous[0]} is continuous.")
            if self.budget > MAX_TRIALS:
                raise ValueError(f"the grid has more than {MAX_TRIALS:,} points.")
        if len(dict.fromkeys(self.names)) < len(self.names):
            raise ValueError("two objectives are the same.")
        return self

    @property
    def budget(self) -> int:
        if self.algorithm != "grid":
            return self.trials or 20
        points = math.prod(len(values.points) for values in self.space.values())
        return min(points, self.trials or points)

    @property
    def names(self) -> list[str]:
        """What results call each objective."""
        metrics = [each.metric for each in self.objective]
        return [
            each.metric if metrics.count(each.metric) == 1 else f"{each.metric} ({each.place})"
            for each in self.objective
        ]

    @property
    def measures(self) -> dict[str, Measure]:
        """Everything that a trial reads, by its key in the file."""
        found: dict[str, Measure] = {f"objective[{i}].where": each for i, each in enumerate(self.objective)}
        for index, constraint in enumerate(self.constraints):
            found[f"constraints[{index}].where"] = constraint
            if constraint.reference:
                found[f"constraints[{index}].against"] = constraint.reference
        return found

    def signed_objectives(self, stage: Stage) -> list[float]:
        """A stage's objectives, signed so that higher is better."""
        return [each.sign * stage["values"][name] for name, each in zip(self.names, self.objective, strict=True)]

    def excess(self, values: dict[str, float]) -> float:
        return sum(each.excess(values[each.title]) for each in self.constraints)


class SearchConfig(Spec):
    """All that a queued search needs to run, as it is stored."""

    search: Search
    objectives: list[dict[str, str]]
    """The `name` and `mode` of each."""
    campaign: Json
    folder: str = ""
    """What the campaign's paths are relative to."""
    files: Shipped
    submission: Submission = Field(default_factory=Submission)
    size_key: str
    sizes: list[int | None]
    """The number of samples at each stage."""
    inherited: int
    """How many trials came from earlier searches."""
    priority: int
    execution: Execution
