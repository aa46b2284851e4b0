"""A batched search whose driver is a task and whose runner is in the host of its model.

The host reads the images itself. Each call then sends it query numbers and budgets, and gets back counts and verdicts.
"""

import contextlib
import copy
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from quintain.core.errors import Lost
from quintain.core.steps import Array, Context, Model
from quintain.tasks.blackbox.attack import Attack, QueryAttack
from quintain.tasks.blackbox.harness.meter import Meter
from quintain.tasks.blackbox.harness.oracle import Oracle
from quintain.tasks.blackbox.harness.search_runner import SearchRunner
from quintain.tasks.blackbox.harness.system import Findings, System
from quintain.tasks.blackbox.steps.samples import load_samples
from quintain.tasks.blackbox.threat import Access, Threat
from quintain.tasks.images.data.split import Split
from quintain.tasks.images.defense import Defense
from quintain.tasks.images.victims.victim import Network

_ABANDONED_SECONDS = 900

_runners: dict[str, tuple[SearchRunner, float]] = {}
"""Each open runner and when it was last called. They are kept apart from the models, which a host may evict."""


class HostedSearch(Model, name="blackbox.search"):
    network: Network
    findings: Findings
    defense: Defense
    edits: bool
    split: Split
    attack: Attack

    def load(self, context: Context) -> "_Server":
        return _Server(self, context)


@contextlib.contextmanager
def hosted_runner(split: Split, seed: int, attack: QueryAttack, meter: Meter) -> Iterator[Any]:
    """Stands in for the `SearchRunner` of a meter whose samples `load_samples` made with this split and seed."""
    system = meter.system
    parts = {"network": system.network, "findings": system.findings, "defense": system.defense, "edits": system.edits}
    client = _Client(system.context.forward(HostedSearch(**parts, split=split, attack=attack)))
    rows = [sample.row for sample in meter.samples]
    client.open(rows, seed, meter.threat.dump(), meter.access, meter.seed, meter.defense_seeds)
    try:
        yield client
    finally:
        with contextlib.suppress(Lost):
            client.close()


class _Client:
    def __init__(self, forward: Callable[..., Array]) -> None:
        self._forward, self._name = forward, uuid.uuid4().hex

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *arguments: _unboxed(self._forward(_boxed(arguments), runner=self._name, method=method))


class _Server:
    """Takes one call, boxed as a batch of one row."""

    nbytes = 0

    def __init__(self, search: HostedSearch, context: Context) -> None:
        self._search, self._context = search, context
        self.notes: list[str] = []

    def batch_size(self, inputs: Array) -> int:
        return 1

    def __call__(self, inputs: Array, seeds: Array | None = None, **arguments: Any) -> Array:
        name, method = arguments["runner"], arguments["method"]
        if method == "open":
            _runners[name] = self._open(*_unboxed(inputs)), time.monotonic()
        elif method == "close":
            _runners.pop(name, None)
        elif name in _runners:
            runner, _ = _runners[name]
            _runners[name] = runner, time.monotonic()
            return _boxed(getattr(runner, method)(*_unboxed(inputs)))
        else:
            raise Lost("its host no longer holds its search")
        return _boxed(None)

    def _open(
        self, rows: list[int], seed: int, limits: dict[str, Any], access: Access, own_seed: int, defense_seeds: Array
    ) -> SearchRunner:
        for name, (_, called) in list(_runners.items()):
            if time.monotonic() - called > _ABANDONED_SECONDS:  # A task that is killed closes nothing.
                del _runners[name]
        search, threat = self._search, Threat.model_validate(limits)
        assert isinstance(search.attack, QueryAttack)
        system = System(self._context, search.network, search.findings, search.defense, search.edits)
        oracle = Oracle(system, load_samples(system, search.split, rows, threat, seed), threat, access)
        return SearchRunner(oracle, search.attack, own_seed, defense_seeds)


def _boxed(value: Any) -> Array:
    box = np.empty(1, object)
    box[0] = value
    return box


def _unboxed(box: Array) -> Any:
    return copy.deepcopy(box[0])  # Ray's arrays are read-only.
