"""Ray Tune and its ASHA, driven by a study that keeps its own records.

A trial here only waits for the campaign that it has queued. It holds no CPU, so it cannot starve that campaign.
"""

import json
import math
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from quintain.cluster.resident import HEAD
from quintain.core.work import Json

Evaluate = Callable[[Json, int], tuple[float, Json]]
"""From a trial and the index of a stage to a score and a result. Higher is better, and NaN ends the trial."""


class Study(Protocol):
    def propose(self) -> Json | None:
        """The next trial, with its `number`, or None if there is no more."""

    def record(self, number: int, index: int, result: Json, last: bool) -> None:
        """Hear of a stage's result, and whether the trial ends with it."""


@dataclass(frozen=True)
class Outline:
    stages: int
    factor: int
    parallel: int
    attempts: int
    past: Sequence[Sequence[float]]
    """The score at each stage of the trials that ended earlier, against which new ones are ranked."""


class _Named(NamedTuple):
    """All that ASHA asks of a trial."""

    trial_id: str


def _scheduler(outline: Outline) -> Any:
    last = outline.factor ** (outline.stages - 1)
    scheduler: Any = ASHAScheduler("rung", "score", "max", max_t=last, reduction_factor=outline.factor)
    for number, scores in enumerate(outline.past):
        trial = _Named(f"past-{number}")
        scheduler.on_trial_add(None, trial)
        for index, score in enumerate(scores):
            scheduler.on_trial_result(None, trial, {"rung": outline.factor**index, "score": score})
    return scheduler


def tune_here(study: Study, evaluate: Evaluate, outline: Outline) -> None:
    """One trial at a time in this process, with no cluster."""
    scheduler = _scheduler(outline)
    while trial := study.propose():
        named = _Named(str(trial["number"]))
        scheduler.on_trial_add(None, named)
        for index in range(outline.stages):
            score, result = evaluate(trial, index)
            report = {"rung": outline.factor**index, "score": score}
            last = math.isnan(score) or scheduler.on_trial_result(None, named, report) == scheduler.STOP
            study.record(trial["number"], index, result, last)
            if last:
                break


def tune_on_cluster(study: Study, evaluate: Evaluate, outline: Outline) -> None:
    os.environ.update(TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1", TUNE_DISABLE_SIGINT_HANDLER="1")
    trainable = tune.with_parameters(_Trial, evaluate=evaluate, factor=outline.factor)
    settings = tune.TuneConfig(
        search_alg=_Proposer(study, outline.parallel),
        scheduler=_scheduler(outline),
        num_samples=-1,
        reuse_actors=True,
    )
    with tempfile.TemporaryDirectory(prefix="quintain-tune-") as scratch:
        run = tune.RunConfig(
            name="search",
            storage_path=scratch,
            verbose=0,
            failure_config=tune.FailureConfig(max_failures=outline.attempts - 1),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        )
        placed = tune.with_resources(trainable, tune.PlacementGroupFactory([{HEAD: 0.001}]))
        tune.Tuner(placed, tune_config=settings, run_config=run).fit()


class _Trial(tune.Trainable):
    def setup(self, config: Json, evaluate: Evaluate, factor: int) -> None:  # type: ignore[override]
        self._evaluate, self._factor = evaluate, factor

    def reset_config(self, new_config: Json) -> bool:
        return True

    def step(self) -> Json:
        # JSON, because Tune flattens mappings and reads some keys as its own.
        score, result = self._evaluate(json.loads(self.config["trial"]), self.iteration)
        stage = json.dumps([self.iteration, result])
        return {"rung": self._factor**self.iteration, "score": score, "done": math.isnan(score), "stage": stage}


class _Proposer(Searcher):
    def __init__(self, study: Study, parallel: int) -> None:
        super().__init__("score", "max")
        self._study, self._parallel = study, parallel
        self._numbers: dict[str, int] = {}

    def suggest(self, trial_id: str) -> Any:
        if len(self._numbers) >= self._parallel:
            return None
        if not (trial := self._study.propose()):
            return Searcher.FINISHED
        self._numbers[trial_id] = trial["number"]
        return {"trial": json.dumps(trial)}

    def on_trial_result(self, trial_id: str, result: Json) -> None:
        index, found = json.loads(result["stage"])
        self._study.record(self._numbers[trial_id], index, found, last=False)

    def on_trial_complete(self, trial_id: str, result: Json | None = None, error: bool = False) -> None:
        index, found = json.loads(result["stage"]) if result and not error else (0, {"error": "It kept dying."})
        self._study.record(self._numbers.pop(trial_id), index, found, last=True)

    def __getstate__(self) -> Json:
        """Tune keeps a copy on disk. It gets nothing: the study has its own records, and knows passwords."""
        return {}

    def save(self, checkpoint_path: str) -> None:
        """See `__getstate__`."""
