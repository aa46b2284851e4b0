"""What passes between the supervisor, a pool and a worker. Steps and models are in it as JSON."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

from quintain.core.submission import Submission

if TYPE_CHECKING:  # Commands that only read the database do without them.
    from quintain.core.campaign import Execution
    from quintain.core.plan import PlanReply, PlanRequest
    from quintain.core.steps import Needs

Json = dict[str, Any]
Outputs = dict[str, str]
"""A step's artifacts, by output name."""


@dataclass(frozen=True)
class Assignment:
    key: str
    spec: Json
    reads: dict[str, Outputs]
    """The outputs of each step it reads."""
    models: tuple[str, ...]
    """The keys of the models it names."""
    needs: "Needs"
    execution: "Execution"
    plugins: list[Json]
    submission: Submission = field(default_factory=Submission)
    backlog: int = 1
    """How many steps with these needs its campaign could start now, itself among them."""


@dataclass(frozen=True)
class StepResult:
    """A finished step. Its artifacts are already stored."""

    outputs: Outputs
    seconds: float
    provenance: Json = field(default_factory=dict)
    summary: Json | None = None
    uncacheable: bool = False
    """Some sample ended in error, or its key lacks something that it used, so no other campaign may reuse it."""
    log: tuple[str, ...] = ()
    """Lines for the campaign's log, which has each once."""


@dataclass(frozen=True)
class Failure:
    kind: Literal["mistake", "crash", "hung", "lost", "stopped", "damaged"]
    message: str
    artifact: str = ""
    """The one that is damaged."""


Event = tuple[str, StepResult | Failure | float]
"""A step's key, with its end or its progress."""


class Remote(Protocol):
    """A host's models, as a stateless task reaches them. A `reference` is JSON from which to load one."""

    def forward(self, reference: str, inputs: Any, seeds: Any, arguments: Json) -> Any: ...

    def describe(self, references: list[str]) -> Json:
        """The host's device and what it noted of these models, for provenance."""


class Runner(Remote, Protocol):
    """The code that runs in a host or a task."""

    device: str

    def run(self, assignment: Assignment, report: Callable[[float], None], host: Remote | None) -> StepResult | Failure:
        """Run a step. `report` takes its progress, and raises `Interrupted` to stop it."""

    def plan(self, request: "PlanRequest") -> "PlanReply": ...

    def warm(self, fully: bool) -> None:
        """Import the methods and, if `fully`, the libraries that they would otherwise import on first use."""


class WorkerPool(Protocol):
    """Somewhere to run steps."""

    def start(self, assignment: Assignment) -> bool:
        """Start a step if there is room. If not, the next `poll` seeks room for it and its backlog."""

    def stop(self, key: str, force: bool = False) -> None:
        """End a step. Its end is still reported by `poll`."""

    def poll(self, timeout: float) -> list[Event]:
        """Wait for news, at most `timeout` seconds."""

    def refusal(self, execution: "Execution") -> str | None:
        """Why no node could ever run a step placed like this."""

    def describe(self) -> Json:
        """Nodes and hosts, for `cluster status`."""
