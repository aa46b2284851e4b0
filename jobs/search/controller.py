"""One running search: it proposes runs to Tune, records what comes back, and ends with the test."""

import contextlib
import dataclasses
import time

from quintain.core.errors import QuintainError
from quintain.db import searches
from quintain.db.campaigns import Progress
from quintain.db.outages import Unavailable, retrying
from quintain.db.searches import Trial
from quintain.jobs.search import halving, proposals
from quintain.jobs.search.conclusion import conclude
from quintain.jobs.search.trial_runner import Halted, Measurement, Refused, Run, TrialRunner


class SearchController:
    """Its memory is a copy of the table `trials`, of which it is the only writer. A run is one stage of one trial."""

    def __init__(self, runner: TrialRunner) -> None:
        self.runner, self.search = runner, runner.search
        self.trials = searches.trials_of(runner.database, runner.id)
        self._unfinished = [trial for trial in self.trials if trial.state == "running"]
        self._total, self._rungs = self.search.budget + runner.config.inherited, len(runner.config.sizes)
        self._stop: Exception | None = None
        self._began, self._scored_before = time.monotonic(), self._scored

    @property
    def _scored(self) -> int:
        return sum(bool(trial.stages or trial.error) for trial in self.trials)

    def run(self) -> None:
        runner = self.runner
        searches.begin(runner.database, runner.id, f"searching; {self._scored} trials have results already")
        try:
            self._try_all()
            if self._stop:
                raise self._stop
            findings = conclude(runner, self.trials)
        except Unavailable:
            raise
        except QuintainError as error:
            searches.end(runner.database, runner.id, "failed", str(error))
        else:
            searches.end(runner.database, runner.id, "done", findings["verdict"], findings)

    def _try_all(self) -> None:
        if self.runner.planner:
            while run := self.propose(busy=False):
                self.record(run, self.runner.measure(run))
            return
        from quintain.cluster.tuning import tune_on_cluster

        unconnected = dataclasses.replace(self.runner)  # So that it can travel to Tune's actors.
        tune_on_cluster(self, unconnected.measure, self.search.parallel, self.runner.settings.attempts)

    def propose(self, busy: bool) -> Run | None:
        if self._stop:
            return None
        try:
            self.runner.check()
            if self._unfinished:
                return self._start(self._unfinished.pop(0))
            if promoted := halving.promotable(self.search, self.trials, self._rungs):
                return self._start(promoted)
            if run := self._start_new():
                return run
            late = None if busy else halving.late_promotion(self.search, self.trials, self._rungs)
            return self._start(late) if late else None
        except (Halted, QuintainError) as error:  # Tune would wrap it, and leave the other runs unrecorded.
            self._stop = error
            return None

    def _start_new(self) -> Run | None:
        if len(self.trials) < self._total:
            for params in proposals.candidates(self.search, self.trials):
                with contextlib.suppress(Refused):  # Such as SAT's low above its high. It costs no trial.
                    return self._start(Trial(len(self.trials), params))
        self._total = len(self.trials)
        return None

    def _start(self, trial: Trial) -> Run:
        run = self.runner.start_stage(trial)
        trial.state = "running"
        self.trials[trial.number : trial.number + 1] = [trial]
        self._save(trial)
        return run

    def record(self, run: Run, result: Measurement | None) -> None:
        result = result or {"error": "Its process kept dying."}
        trial = self.trials[run["number"]]
        if result.get("halted") or result.get("fatal"):  # The trial stays unfinished, like the search.
            self._stop = self._stop or (Halted() if result.get("halted") else QuintainError(result["error"]))
            return
        if "stage" in result:
            trial.stages.append(result["stage"])
            trial.state = "complete" if len(trial.stages) == self._rungs else "stopped"
        else:
            trial.state, trial.error = "failed", result["error"]
        self._save(trial)

    def _save(self, trial: Trial) -> None:
        done, steps = self._scored, self._total + 2  # The winner and the baseline are tested last.
        pace = (time.monotonic() - self._began) / (done - self._scored_before) if done > self._scored_before else None
        progress = Progress(steps=steps, steps_done=done, progress=done / steps, eta=pace and pace * (steps - done))
        retrying(lambda: searches.save(self.runner.database, self.runner.id, trial, progress))


def run_search(runner: TrialRunner) -> None:
    """Run a search until it ends or is halted. After an outage it goes on from its records."""

    def run() -> None:
        runner.check()
        SearchController(runner).run()

    with contextlib.suppress(Halted):
        retrying(run)
