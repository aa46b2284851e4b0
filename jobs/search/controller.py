"""One running search: it proposes runs to Tune, records what comes back, and ends with the test."""

import contextlib
import dataclasses
import time

from quintain.core.errors import QuintainError
from quintain.core.work import Json
from quintain.db import searches
from quintain.db.database import Unavailable
from quintain.jobs.search import halving, proposals
from quintain.jobs.search.conclusion import conclude
from quintain.jobs.search.trial_runner import Halted, Refused, TrialRunner


class SearchController:
    """Its memory is a copy of the table `trials`, of which it is the only writer. A run is one stage of one trial."""

    def __init__(self, bench: TrialRunner) -> None:
        self.bench, self.search = bench, bench.search
        self.trials = searches.trials_of(bench.database, bench.id)
        self._unfinished = [trial for trial in self.trials if trial["state"] == "running"]
        self._total, self._rungs = self.search.budget + bench.brief["inherited"], len(bench.brief["sizes"])
        self._stop: Exception | None = None
        self._began, self._scored_before = time.monotonic(), self._scored

    @property
    def _scored(self) -> int:
        return sum(bool(trial["stages"] or trial["error"]) for trial in self.trials)

    def run(self) -> None:
        bench = self.bench
        searches.begin(bench.database, bench.id, f"searching; {self._scored} trials have results already")
        try:
            self._try_all()
            if self._stop:
                raise self._stop
            findings = conclude(bench, self.trials)
        except Unavailable:
            raise
        except QuintainError as error:
            searches.end(bench.database, bench.id, "failed", str(error))
        else:
            searches.end(bench.database, bench.id, "done", findings["verdict"], findings)

    def _try_all(self) -> None:
        if self.bench.ask:
            while run := self.propose(busy=False):
                self.record(run, self.bench.measure(run))
            return
        from quintain.cluster.tuning import tune_on_cluster

        unconnected = dataclasses.replace(self.bench)  # So that it can travel to Tune's actors.
        tune_on_cluster(self, unconnected.measure, self.search.parallel, self.bench.settings.attempts)

    def propose(self, busy: bool) -> Json | None:
        if self._stop:
            return None
        try:
            self.bench.check()
            if self._unfinished:
                return self._start(self._unfinished.pop(0))
            if promoted := halving.promotable(self.search, self.trials, self._rungs):
                return self._start(promoted)
            if run := self._start_new():
                return run
            late = None if busy else halving.straggler(self.search, self.trials, self._rungs)
            return late and self._start(late)
        except (Halted, QuintainError) as error:  # Tune would wrap it, and leave the other runs unrecorded.
            self._stop = error
            return None

    def _start_new(self) -> Json | None:
        if len(self.trials) < self._total:
            for params in proposals.candidates(self.search, self.trials):
                with contextlib.suppress(Refused):  # Such as SAT's low above its high. It costs no trial.
                    return self._start({"number": len(self.trials), "params": params, "stages": [], "error": None})
        self._total = len(self.trials)
        return None

    def _start(self, trial: Json) -> Json:
        run = self.bench.start_stage(trial)
        trial["state"] = "running"
        self.trials[trial["number"] : trial["number"] + 1] = [trial]
        self._save(trial)
        return run

    def record(self, run: Json, result: Json) -> None:
        trial = self.trials[run["number"]]
        if result.get("halted") or result.get("fatal"):  # The trial stays unfinished, like the search.
            self._stop = self._stop or (Halted() if result.get("halted") else QuintainError(result["error"]))
            return
        if "stage" in result:
            trial["stages"].append(result["stage"])
            trial["state"] = "complete" if len(trial["stages"]) == self._rungs else "stopped"
        else:
            trial.update(state="failed", error=result["error"])
        self._save(trial)

    def _save(self, trial: Json) -> None:
        done, steps = self._scored, self._total + 2  # The winner and the baseline are tested last.
        pace = (time.monotonic() - self._began) / (done - self._scored_before) if done > self._scored_before else None
        progress = {"steps": steps, "steps_done": done, "progress": done / steps, "eta": pace and pace * (steps - done)}
        searches.save(self.bench.database, self.bench.id, trial, progress)


def conduct(bench: TrialRunner) -> None:
    """Run a search until it ends or is halted."""
    with contextlib.suppress(Halted):
        bench.check()
        SearchController(bench).run()
