"""Time `quintain search` beside a plain Tune script that runs the whole evaluation in each trial.

    python benchmarks/search.py SEARCH.yaml

Both start from a running cluster and a trained victim, and use TPE with the file's number of trials, two at a time.
The plain trials run the campaign's own steps, so the ratio shows only what sharing and halving gain. Quintain's time
ends where the plain script's does, with the last trial. Both winners then meet the test data.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

from quintain.cluster import local
from quintain.core.metrics import difference
from quintain.core.plan import PlanRequest
from quintain.core.work import Assignment, StepResult
from quintain.db import queue
from quintain.jobs import Client
from quintain.jobs.runtime.worker_config import WorkerConfig
from quintain.jobs.search import measuring
from quintain.jobs.search.submission import prepare
from quintain.jobs.search.trial_runner import TrialRunner


def plain_trial(config, settings, search, trained):
    """Load the models, then run every step that the objective needs but training."""
    worker = WorkerConfig.of(settings)(0)
    runner = TrialRunner(settings, search, "", worker.plan)
    plan = measuring.narrowed(runner.plan(config, "validation"), runner.search)
    outputs, summaries = dict(trained), {}
    for step in (step for step in plan.steps if step.key not in trained):
        reads = {key: outputs[key] for key in step.reads}
        work = Assignment(step.key, step.spec, reads, step.models, step.needs, plan.execution, [])
        result = worker.run(work, lambda _: None, None)
        assert isinstance(result, StepResult), result
        outputs[step.key], summaries[step.key] = result.outputs, result.summary
    cells = [{**cell, **summaries[cell["summary_key"]], "state": "done", "scores": {}} for cell in plan.cells]
    return {"value": measuring.values_of(runner.search, cells)[runner.search.names[0]]}


def plain_search(runner, trained):
    with tempfile.TemporaryDirectory(prefix="quintain-", dir="/tmp") as scratch:
        local.isolate(Path(scratch, "token"))
        local.start(scratch, 2)
        import ray
        from ray import tune
        from ray.tune.search.optuna import OptunaSearch

        space = {
            key: tune.choice(ends) if kind == "choice" else getattr(tune, kind)(*ends)
            for key, values in runner.search.space.items()
            for kind, ends in values
            if ends
        }
        trial = tune.with_parameters(plain_trial, settings=runner.settings, search=runner.id, trained=trained)
        settings = tune.TuneConfig(
            metric="value",
            mode=runner.search.objective[0].mode,
            search_alg=OptunaSearch(seed=0),
            num_samples=runner.search.budget,
            max_concurrent_trials=2,
        )
        run = tune.RunConfig(storage_path=scratch, verbose=0)
        start = time.perf_counter()
        best = tune.Tuner(trial, param_space=space, tune_config=settings, run_config=run).fit().get_best_result()
        seconds = time.perf_counter() - start
        ray.shutdown()
    return seconds, best.config


def log_times(client, search):
    """When the search was submitted, and when each stage of a trial ended."""
    lines = client.logs(search).to_pylist()
    return lines[0]["time"], [line["time"] for line in lines if line["message"].startswith("trial ")]


def train(client, file):
    """Run only the training steps of the search's campaign. Returns their outputs by key."""
    _, config, _ = prepare(file, {}, client._plan, client.database)
    plan = client._executor.plan(PlanRequest(document=config.campaign, files=config.files)).plan
    steps = [step for step in plan.steps if step.title.startswith("train")]
    client._enqueue(plan.replace(steps=steps, cells=[]), client._executor).wait()
    return {key: found.outputs for key, found in queue.cached(client.database, [step.key for step in steps]).items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--home", type=Path, help="a new workspace to keep; by default a temporary one")
    given = parser.parse_args()
    for name in [name for name in os.environ if name.startswith(("QUINTAIN", "MLFLOW_TRACKING"))]:
        del os.environ[name]

    with tempfile.TemporaryDirectory() as scratch:
        client = Client(home=given.home or scratch, workers=2)
        client.cluster.up()
        try:
            trained = train(client, given.file)
            start = time.perf_counter()
            handle = client.search(given.file)
            whole = time.perf_counter() - start
            # One at a time, a search draws the same trials again, so the second finds them all in the cache.
            repeats = [client.search(given.file, {"parallel": 1}) for _ in range(2)]
            again, ends = log_times(client, repeats[1].id)
        finally:
            client.cluster.down()
        found, (submitted, first_ends) = handle.findings(), log_times(client, handle.id)
        seconds = (first_ends[-1] - submitted).total_seconds()
        runner = TrialRunner(client.settings, handle.id, "")
        plain_seconds, plain_best = plain_search(runner, trained)

        here = Client(home=client.settings.home, executor="inline")
        rival = here.run(found["campaign"], {**plain_best, "data.part": "test"}).id
        objective = runner.search.objective[0]
        ours, theirs = (
            measuring.read(runner.finish(campaign), objective, objective.mode == "max")
            for campaign in (found["test"]["winner"], rival)
        )
    gap = difference("", list(theirs.by_sample.values()), list(ours.by_sample.values()))
    print(f"| tool | seconds | winner | test {objective.metric} |\n|---|---|---|---|")
    print(f"| quintain | {seconds:.0f} | {json.dumps(found['best']['params'])} | {ours.value:.3f} |")
    print(f"| plain Tune | {plain_seconds:.0f} | {json.dumps(plain_best)} | {theirs.value:.3f} |")
    print(f"\n{plain_seconds / seconds:.1f}× as fast; {whole:.0f} s with the checks and the test.")
    print(f"Quintain's winner − Tune's: {gap.value:+.3f} [{gap.low:+.3f}, {gap.high:+.3f}], n={gap.n}.")
    print(f"Again, from the cache: {(ends[-1] - again).total_seconds() / runner.search.budget:.2f} s a trial.")
    print(found["verdict"])


if __name__ == "__main__":
    main()
