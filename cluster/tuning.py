"""Ray Tune, driven by a study that keeps its own records.

A run here only waits for a campaign that the study has queued. It holds no CPU, so it cannot starve that campaign.
"""

import json
import os
import tempfile
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from ray import tune
from ray.tune.search import Searcher

from quintain.cluster.supervisor_actor import HEAD
from quintain.core.work import Json


class Study[Run: Mapping[str, Any], Result](Protocol):
    def propose(self, busy: bool) -> Run | None:
        """The next run, if there is one for now. `busy` says whether others are still going."""

    def record(self, run: Run, result: Result | None) -> None:
        """There is no result if the run's process kept dying."""


def tune_on_cluster[Run: Mapping[str, Any], Result](
    study: Study[Run, Result], evaluate: Callable[[Run], Result], parallel: int, attempts: int
) -> None:
    os.environ.update(TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1", TUNE_DISABLE_SIGINT_HANDLER="1")
    trainable = tune.with_parameters(_Run, evaluate=evaluate)
    settings = tune.TuneConfig(search_alg=_Proposer(study, parallel), num_samples=-1, reuse_actors=True)
    with tempfile.TemporaryDirectory(prefix="quintain-tune-") as scratch:
        run = tune.RunConfig(
            name="search",
            storage_path=scratch,
            verbose=0,
            failure_config=tune.FailureConfig(max_failures=attempts - 1),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        )
        placed = tune.with_resources(trainable, tune.PlacementGroupFactory([{HEAD: 0.001}]))
        tune.Tuner(placed, tune_config=settings, run_config=run).fit()


class _Run(tune.Trainable):
    def setup(self, config: Json, evaluate: Callable[[Json], Json]) -> None:  # type: ignore[override]
        self._evaluate = evaluate

    def reset_config(self, new_config: Json) -> bool:
        return True

    def step(self) -> Json:
        # JSON, because Tune flattens mappings and reads some keys as its own.
        return {"done": True, "found": json.dumps(self._evaluate(json.loads(self.config["run"])))}


class _Proposer(Searcher):
    def __init__(self, study: Study[Any, Any], parallel: int) -> None:
        super().__init__()
        self._study, self._parallel = study, parallel
        self._runs: dict[str, Json] = {}
        self._waiting = False
        """There is nothing to propose until a run ends."""

    def suggest(self, trial_id: str) -> Any:
        if self._waiting or len(self._runs) >= self._parallel:
            return None
        if run := self._study.propose(busy=bool(self._runs)):
            self._runs[trial_id] = run
            return {"run": json.dumps(run)}
        self._waiting = bool(self._runs)
        return None if self._waiting else Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Json | None = None, error: bool = False) -> None:
        found = json.loads(result["found"]) if result and not error else None
        self._waiting = False
        self._study.record(self._runs.pop(trial_id), found)

    def __getstate__(self) -> Json:
        """Tune keeps a copy on disk. It gets nothing: the study has its own records, and knows passwords."""
        return {}

    def save(self, checkpoint_path: str) -> None:
        """See `__getstate__`."""
