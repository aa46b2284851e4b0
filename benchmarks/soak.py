"""Submit from many processes at once while killing and cancelling at random, then check that nothing is lost.

    python benchmarks/soak.py [--seed 0] [--submitters 20] [--faults 50] [--db-url URL]

The seed fixes the campaigns and every random draw, though not what is running when a fault lands.
Only processes of the cluster that this script started are killed.
"""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import sqlalchemy as sa
import trivial_family

from quintain.db import mirror, schema
from quintain.db.campaigns import rows as rows_of
from quintain.jobs import Client

FAULTS = {"task": 12, "host": 12, "supervisor": 8, "cancel": 14, "raylet": 2, "everything": 2}
TITLES = {"task": "ray::run_task", "host": "ray::Host", "supervisor": "ray::SupervisorActor", "raylet": "raylet"}


def strike(client: Client, fault: str, rng: random.Random, cancelled: set[str]) -> bool:
    """Cause one fault. False if there was nothing of that kind to hit."""
    if fault == "cancel":
        active = [row["id"] for row in client.list(active=True).to_pylist()]
        if active:
            cancelled.add(client.cancel(rng.choice(active))["id"])
        return bool(active)
    if not (pid := client.cluster.status()["pid"]):
        return False
    with contextlib.suppress(psutil.Error):
        daemon = psutil.Process(pid)
        family = daemon.children(recursive=True)
        found = [p for p in family if fault in TITLES and Path((p.cmdline() or [""])[0]).name.startswith(TITLES[fault])]
        for process in [daemon, *family] if fault == "everything" else rng.sample(found, min(1, len(found))):
            with contextlib.suppress(psutil.Error):
                process.kill()
        return fault == "everything" or bool(found)
    return False


def check(client: Client, campaign: str, document: dict[str, int]) -> None:
    numbers = list(range(document["first"], document["first"] + document["count"]))
    assert client.status(campaign)["state"] == "done", client.logs(campaign).to_pylist()[-5:]
    rows = client.results(campaign, samples=True)
    assert rows["sample"].to_pylist() == numbers, "rows were lost or doubled"
    assert rows["distance"].to_pylist() == [2 * trivial_family.value(number) for number in numbers]
    assert sum(client.results(campaign)["n"].to_pylist()) == len(numbers)


def soak(client: Client, seed: int, submitters: int, faults: int) -> None:
    rng, home = random.Random(seed), client.settings.home
    documents = [
        {
            "family": "trivial",
            "plugins": [trivial_family.__file__],
            "first": rng.randrange(0, 900, 10),  # Ranges overlap, so campaigns share steps.
            "count": rng.randrange(20, 80, 10),
            "per_cell": 10,
            "seconds": 0.5,
            "priority": rng.choice([0, 0, 0, 1]),
            "execution": {"placement": rng.choice(["beside", "remote"])},
        }
        for _ in range(submitters)
    ]
    processes = []
    for index, document in enumerate(documents):
        (home / f"{index}.yaml").write_text(json.dumps(document))
        command = [str(Path(sys.executable).with_name("quintain")), "submit", str(home / f"{index}.yaml")]
        processes.append(
            subprocess.Popen(command, env=client.settings.environment(), stdout=subprocess.PIPE, text=True)
        )

    cancelled: set[str] = set()
    landed: Counter[str] = Counter()
    while landed.total() < faults:  # A fault that finds nothing to hit does not count.
        [fault] = rng.choices(list(FAULTS), list(FAULTS.values()))
        time.sleep(rng.uniform(0.5, 4))
        deadline = time.monotonic() + 15
        while not (hit := strike(client, fault, rng, cancelled)) and time.monotonic() < deadline:
            client.cluster.ensure()
            time.sleep(0.2)
        landed[fault] += hit
        client.cluster.ensure()
        if cancelled and rng.random() < 0.3:
            client.resume(cancelled.pop())

    campaigns = [process.communicate()[0].strip() for process in processes]
    assert all(process.returncode == 0 for process in processes), "a submission failed"
    client.cluster.up()
    for campaign in cancelled:
        client.resume(campaign)
    exhausted = 0
    for campaign, document in zip(campaigns, documents, strict=True):
        if client.wait(campaign)["state"] == "failed":  # Retries are bounded, and the kills may all hit one step.
            tried = sa.select(schema.steps.c.attempts).filter_by(campaign_id=campaign, state="failed")
            assert {row["attempts"] for row in rows_of(client.database, tried)} - {0} == {client.settings.attempts}
            exhausted += 1
            client.resume(campaign).wait()
        check(client, campaign, document)

    while mirror.backlog(client.database)[0]:
        time.sleep(0.5)
    tracking = mirror.import_mlflow().MlflowClient(client.settings.mlflow_uri)
    runs = tracking.search_runs([tracking.get_experiment_by_name("quintain/trivial").experiment_id], max_results=50_000)
    cells = sum(len(client.cells(campaign)) for campaign in campaigns)
    assert Counter(run.info.status for run in runs) == {"FINISHED": cells + len(campaigns)}, "MLflow's runs differ"
    rows = sum(document["count"] for document in documents)
    print(
        f"{len(campaigns)} campaigns, {rows} rows and {len(runs)} MLflow runs intact "
        f"after {landed.total()} faults: {dict(landed)}. {exhausted} used up a step's attempts and were resumed."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in (("seed", 0), ("submitters", 20), ("faults", 50)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--db-url", help="an empty database; by default SQLite")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        client = Client(home=home, db_url=given.db_url, mlflow_uri=f"sqlite:///{home}/mlflow.db")
        assert not client.settings.ray_address, "The soak kills processes, so it runs only on a cluster of its own."
        client.cluster.up()
        try:
            soak(client, given.seed, given.submitters, given.faults)
        finally:
            client.cluster.down()


if __name__ == "__main__":
    main()
