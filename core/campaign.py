"""What a family of methods implements: a campaign spec that expands into cells and steps."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar, Literal, Protocol

from pydantic import BeforeValidator, Field

from quintain.core import registry
from quintain.core.errors import SettingError
from quintain.core.files import Code, Fetcher
from quintain.core.spec import Entry, Number, Spec
from quintain.core.steps import Needs, Ref, Step

Knowledge = Literal["transfer", "oblivious", "adaptive"]

Part = Literal["all", "validation", "test"]
"""Every family's `data.part`. A search tunes on `validation` and reports on `test`, which share no sample."""

WORST_CASE = "worst-case"
"""The `attack` of the cell that holds the per-sample worst case over the others."""

NOTHING = "none"
"""The attack that changes nothing, and the absence of a defense."""

PUBLIC_COORDINATES = {
    **dict.fromkeys(("victim", "attack", "defense", "detector", "embedder"), str),
    **dict.fromkeys(("payload", "share"), float),
}
"""Those that the manual promises as columns in users' SQL, whichever families have run."""

OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str | dict) else value)
"""Lets a list of one entry be written without its brackets."""

Tag = Annotated[str, Field(min_length=1, max_length=200, coerce_numbers_to_str=True)]


class Execution(Spec):
    """How a campaign's steps are placed. None of it changes a cache key."""

    placement: Literal["auto", "beside", "remote"] = "auto"
    """`beside` runs a step in the host that holds its models; `remote` runs it as a task that queries one."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` puts models on GPUs if the cluster has any."""
    resources: dict[str, Number] = Field(default_factory=dict)
    """Ray resources that a node must have, such as `{"accelerator_type:A100": 1}`."""
    workers: int | None = Field(None, ge=1)
    """The most steps to run at once. By default as many as the cluster has room for."""
    deadline: Number = Field(1800, gt=0)
    """Seconds that a step may go without reporting progress before it is ended and retried."""


class Roles(Spec):
    """What a family's coordinates and settings mean. It is stored with each campaign, for the history to read.

    A coordinate without a role, such as a payload or a swept key, is a condition of the evaluation.
    """

    victim: str = "victim"
    attack: str = "attack"
    defense: str | None = "defense"
    """None where the victim is its own defense, as a detector is."""
    protocol: tuple[str, ...] = ("data", "threat")
    """The settings that must agree for two figures to be compared."""
    incidental: tuple[str, ...] = ("data.train", "data.validation", "data.limit")
    """Those among them that may differ all the same: what was trained on, and how many samples were taken."""
    threat: tuple[str, ...] = ("{norm}", "{eps}", "· {budget} queries", "· access {access}", "· target {target}")
    """The threat in a few words, from the keys under any of `protocol`. A part whose key is unset is left out."""


class Cell(Spec):
    """One row group of the result table."""

    coordinates: dict[str, str | float]
    knowledge: Knowledge
    params: dict[str, Any]
    """The resolved settings behind the coordinates."""
    summary: Ref
    """The step whose `summary` output holds the metrics."""
    samples: tuple[Ref, ...] = ()
    """The steps whose `samples` outputs hold the per-sample rows, in order."""


class Planner(Fetcher, Protocol):
    gpu: bool
    """Whether the models will run on GPUs, which want larger shards. How many there are never shapes a plan."""
    seed: int
    """That of the campaign being expanded."""

    def add(self, step: Step, title: str, needs: Needs | None = None) -> Ref:
        """Schedule a step, once however often it is added. Steps run in about the order they are added."""

    def note(self, text: str) -> None:
        """Tell the user of a choice that was made for them."""


class Campaign(Spec):
    """A campaign file. `class Blackbox(Campaign, family="blackbox")` registers a family."""

    kind: ClassVar[str] = "family"
    registered: ClassVar[str]
    headline: ClassVar[str] = "robust_accuracy"
    """The metric that reports lead with."""
    roles: ClassVar[Roles] = Roles()
    size_key: ClassVar[str] = "data.limit"
    """The key that sets the number of samples. A larger value only adds samples, so a search can raise it by stages."""

    name: str = Field(min_length=1, max_length=200)
    """What to call it in lists and in MLflow; by default the file's name."""
    family: str
    tags: Annotated[tuple[Tag, ...], BeforeValidator(lambda tags: [tags] if isinstance(tags, str | int) else tags)] = ()
    """Words to find it by in the history."""
    seed: int = Field(0, ge=0, lt=2**63)
    """The root of every random stream."""
    priority: int = Field(0, ge=-1000, le=1000)
    """Campaigns with a higher priority get free workers first."""
    plugins: Annotated[tuple[Code, ...], OneOrMore] = ()
    """Python files that define methods."""
    execution: Execution = Execution()

    def __init_subclass__(cls, family: str = "", **options: Any) -> None:
        super().__init_subclass__(**options)

    @classmethod
    def __pydantic_init_subclass__(cls, family: str = "", **options: Any) -> None:
        cls.registered = family
        registry.add(cls.kind, family, cls)

    def expand(self, planner: Planner) -> Iterable[Cell]:
        """Check what can be checked now, add the steps and yield the cells."""
        raise NotImplementedError


def is_nothing(coordinate: str | None, coordinates: dict[str, Any], params: dict[str, Any]) -> bool:
    """Whether a cell has no method in some role, or has `none` there under whatever label."""
    method = params.get(coordinate or "")
    return NOTHING in (coordinates.get(coordinate or "", NOTHING), isinstance(method, dict) and method.get("name"))


def share_of[T](rows: Sequence[T], part: Part) -> Sequence[T]:
    """One part of test rows that have no validation data beside them: every other row."""
    return rows if part == "all" else rows[part == "test" :: 2]


def check_labels(key: str, entries: Sequence[Entry], reserved: Sequence[str] = ()) -> None:
    """Refuse two entries of one list that results could not tell apart."""
    seen = set()
    for index, entry in enumerate(entries):
        if entry.title in seen or entry.title.partition("(")[0] in reserved:
            raise SettingError(f"{key}[{index}]", f"the label '{entry.title}' is taken. Set another `label`.")
        seen.add(entry.title)
