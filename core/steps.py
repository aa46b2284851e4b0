"""Steps and models: all that the engine schedules and keeps loaded."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Protocol

import pyarrow as pa
from numpy.typing import NDArray

from quintain.core.files import Files
from quintain.core.folders import Folder
from quintain.core.services import Service
from quintain.core.spec import Method, Spec

Array = NDArray[Any]
Output = Mapping[str, pa.Table | bytes]
"""What a step returns, by name. Tables are stored as Parquet.

Two names mean something to the engine. `samples` holds per-sample rows, with the columns `sample`,
`outcome`, `queries` and `distance`; `summary` holds a cell's `Summary`.
"""


class Ref(Spec):
    """The result of an earlier step. A step that holds one runs after that step."""

    key: str


class OptionalRef(Ref):
    """A result that a step can do without: it runs even if that step failed, and is then not cached."""


class Forward(Protocol):
    def __call__(self, inputs: Array, seeds: Array | None = None, **arguments: Any) -> Array:
        """Answer one row per input. `seeds` holds a seed per row, for a model that draws random numbers."""


class Loaded(Forward, Protocol):
    """A model in memory."""

    nbytes: int
    """The size of its weights, for eviction."""
    notes: list[str]
    """What happened on loading that belongs in a result's provenance."""

    def batch_size(self, inputs: Array) -> int:
        """How many rows like these to take at once."""


class Model(Method):
    """A victim, purifier or detector that hosts keep loaded. Its fields are its identity."""

    kind = "model"

    @property
    def service(self) -> Service | None:
        """The server that answers for it, if any. Each step then loads it for itself, and no host keeps it."""
        return None

    def load(self, context: "Context") -> Loaded:
        raise NotImplementedError


class Context(Protocol):
    """What a running step can ask of the engine."""

    device: str

    def fetch(self, files: Files) -> Path:
        """The user's files on this machine."""

    def folder(self, files: Files) -> Folder:
        """Those files, and any that are only listed."""

    def has(self, ref: OptionalRef) -> bool:
        """Whether an earlier step gave a result."""

    def table(self, ref: Ref, name: str, columns: list[str] | None = None) -> pa.Table:
        """A table that an earlier step returned."""

    def data(self, ref: Ref, name: str) -> bytes:
        """Bytes that an earlier step returned."""

    def forward(self, model: Model) -> Callable[..., Array]:
        """A `Forward` for the model, whether it is in this process or in a host."""

    def load(self, model: Model) -> Any:
        """The loaded model itself. Only for a step whose `needs` say `resident`."""

    def progress(self, fraction: float) -> None:
        """Report progress, as often as is convenient. This is also where a cancelled step stops."""

    def checkpoint(self, state: bytes) -> None:
        """Keep state for the next attempt at this step."""

    def restore(self) -> bytes | None:
        """The last checkpoint of an earlier attempt."""


class Needs(Spec):
    """What the scheduler should know of a step. None of it enters the step's key."""

    seconds: float = 0.1
    """A rough estimate of its time on one CPU core."""
    resident: bool = False
    """It must run on a host's device, as training and gradient attacks must."""
    large: bool = False
    """Its models are slow enough that a round trip to a host costs little."""
    batched: bool = False
    """Its own work is done on its models' device, so a task would take none of it off the host."""
    threads: int = 1
    """CPU threads. They come from the plan, not the machine, because they can change a result's last bits."""


class Step(Method):
    """A pure function of its fields. The `Ref`s and `Model`s among them say what it reads and needs."""

    kind: ClassVar[str] = "step"

    @property
    def runs_models(self) -> bool:
        """Whether it has a host load a model, so that the code which speeds up inference belongs in its key."""
        return bool(self.parts(Model))

    @property
    def most_queries(self) -> int | None:
        """The most rows that it can send to its model, if it knows."""
        return None

    def run(self, context: Context) -> Output:
        raise NotImplementedError
