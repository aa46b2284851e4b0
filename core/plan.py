"""A plan: the steps and cells that the planner makes of a campaign file, and that the queue stores."""

from collections.abc import Container, Iterable
from typing import Any

from pydantic import Field
from typing_extensions import TypedDict

from quintain.core.campaign import Execution, Knowledge, Roles, is_nothing
from quintain.core.doubts import NO_ADAPTIVE_ATTACK
from quintain.core.files import Files
from quintain.core.services import Service
from quintain.core.spec import Spec
from quintain.core.steps import Needs
from quintain.core.submission import Submission

Shipped = dict[str, dict[str, str]]
"""For each `role:path` that a campaign names, the fields of its `Files`, or an `error`."""


class PlannedStep(Spec):
    key: str
    title: str
    spec: dict[str, Any]
    reads: tuple[str, ...] = ()
    """The keys of the steps that it reads. They come before it in the plan."""
    optional: tuple[str, ...] = ()
    """Those among them that it can do without."""
    models: tuple[str, ...] = ()
    """The keys of the models that it names."""
    needs: Needs = Needs()
    service: Service | None = None
    """The server that it sends requests to."""
    queries: int | None = None
    """The most of those, short of retries, if that is known."""


class PlannedCell(TypedDict):
    """A row of the table `cells`, before it has a result."""

    coordinates: dict[str, Any]
    knowledge: Knowledge
    params: dict[str, Any]
    summary_key: str
    sample_keys: list[str]


class Job(Spec):
    """What the queue stores of a campaign and of a search alike."""

    name: str
    headline: str
    priority: int
    document: dict[str, Any]
    """The file as it was written, after overrides."""
    provenance: dict[str, Any]
    notes: tuple[str, ...] = ()
    """Choices that were made for the user."""


class Plan(Job):
    family: str
    size_key: str
    roles: Roles = Roles()
    resolved: tuple[dict[str, Any], ...]
    """Every setting, for each point of a sweep."""
    steps: tuple[PlannedStep, ...]
    cells: tuple[PlannedCell, ...]

    @property
    def execution(self) -> Execution:
        return Execution(**self.resolved[0]["execution"])

    @property
    def submission(self) -> Submission:
        return Submission(**self.provenance.get("submission", {}))

    def seconds(self, done: Container[str]) -> float:
        """An estimate of the time that the other steps take on one CPU core."""
        return sum(step.needs.seconds for step in self.steps if step.key not in done)

    def doubts(self, cell: PlannedCell) -> list[str]:
        """Those that a cell has before it runs."""
        attacked, defended = (
            not is_nothing(role, cell["coordinates"], cell["params"])
            for role in (self.roles.attack, self.roles.defense)
        )
        return [NO_ADAPTIVE_ATTACK] if attacked and defended and cell["knowledge"] != "adaptive" else []

    def only(self, cells: Iterable[PlannedCell]) -> "Plan":
        """The plan of some of its cells, without the steps that only the others need."""
        cells = tuple(cells)
        needed = {key for cell in cells for key in (cell["summary_key"], *cell["sample_keys"])}
        for step in reversed(self.steps):
            if step.key in needed:
                needed.update(step.reads)
        return self.replace(cells=cells, steps=[step for step in self.steps if step.key in needed])


class PlanRequest(Spec):
    document: dict[str, Any]
    files: Shipped = Field(default_factory=dict)
    submission: Submission = Field(default_factory=Submission)
    watch: bool = False
    """The planner is on the submitter's machine, and is to learn there what the user's code depends on."""
    gpu: bool = False
    """Whether there is any GPU to run on."""


class WantedImages(Spec):
    files: Files
    rows: tuple[int, ...]
    """Their places among the folder's listed files."""


class PlanReply(Spec):
    """A plan, the files to ship before asking again, or what is wrong."""

    plan: Plan | None = None
    wanted: tuple[str, ...] = ()
    images: tuple[WantedImages, ...] = ()
    error: str | None = None
    watched: Shipped = Field(default_factory=dict)
    """The user's Python files again, with all that they were seen to depend on."""
