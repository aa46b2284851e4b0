"""Time history, compare, query and every page on a workspace of 1,000 campaigns and 10 million per-sample rows.

python benchmarks/history.py [--home FOLDER] [--campaigns 1000] [--db-url URL]

One small campaign is really run. The others are copies of its records, each with its own model, radius, date and
random outcomes: 12 cells, of which 10 have 1,000 rows in four Parquet files. A workspace at --home is built once.
"""

import argparse
import datetime
import hashlib
import os
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pyarrow as pa
from playwright.sync_api import sync_playwright

from quintain.core import metrics
from quintain.db import campaigns, schema
from quintain.jobs import Client

QUINTAIN = str(Path(sys.executable).with_name("quintain"))
SAMPLES, SHARDS, REPEATS = 1000, 4, 5

COMMANDS = [
    ["list", "--limit", "1"],
    ["history"],
    ["history", "--defense", "sat", "--strongest"],
    ["history", "--where", "threat.eps<=8/255", "--where", "victim.width=12", "--tag", "weekly", "--since", "200d"],
    ["history", "--json"],
    ["history", "--csv"],
    ["compare", "nightly~1", "nightly"],
    ["query", "SELECT attack, min(value) FROM metrics WHERE metric = 'robust_accuracy' GROUP BY ALL"],
    ["query", "SELECT attack, avg(queries) FROM samples WHERE campaign = 'c0000000007' GROUP BY ALL"],
]
SLOW = [["query", "SELECT outcome, count(*) FROM samples GROUP BY ALL"], ["collect", "--dry-run"]]
PAGES = [
    *("/", "/campaigns", "/history", "/history?defense=sat&strongest=on", "/leaderboard"),
    *("/campaigns/c0000000007", "/compare?a=c0000000007&b=c0000000008", "/searches", "/campaigns/tuning"),
]


def run_model(client: Client) -> str:
    campaign = {
        "name": "model",
        "family": "blackbox",
        "data": {"train": {"name": "digits"}, "test": {"name": "digits"}, "limit": 32},
        "victims": [{"name": "small-cnn", "width": 8, "epochs": 3, "threads": 1}],
        "threat": {"norm": "linf", "eps": 0.2, "budget": 100},
        "attacks": ["square", {"name": "square", "adaptive": True, "label": "square-adaptive"}, "nes", "rays", "pgd"],
        "defenses": ["none", "sat"],
    }
    search = {
        "name": "tuning",
        "campaign": {**campaign, "attacks": ["square"]},
        "space": {"defenses.sat.high": {"uniform": [1, 8]}},
        "objective": {"metric": "success_rate", "mode": "min", "where": {"defense": "sat"}},
        "trials": 4,
    }
    client.search(search)
    return client.run(campaign).id


def outcomes(client: Client, rng: np.random.Generator, sharded: bool) -> tuple[list[str], str, list[dict]]:
    """One cell's stored shards and scores, and its metrics."""
    sample, clean = np.arange(SAMPLES), rng.random(SAMPLES) < 0.95
    broken = clean & (rng.random(SAMPLES) < rng.uniform(0.2, 0.9))
    queries = rng.integers(1, 1000, SAMPLES)
    outcome = pa.array(["skipped", "failure", "success"]).take(clean.astype(int) + broken)
    table = pa.table({"sample": sample, "outcome": outcome, "queries": queries, "distance": rng.random(SAMPLES, "f")})
    size = SAMPLES // SHARDS
    shards = [client.artifacts.put(table.slice(start, size)) for start in range(0, SAMPLES * sharded, size)]
    scores = {"clean_accuracy": clean, "robust_accuracy": clean & ~broken, "success_rate": broken}
    found = [metrics.rate(name, int(values.sum()), SAMPLES) for name, values in scores.items()]
    found.append(metrics.median("median_queries", queries[broken], (0, 1000)))
    stored = pa.table({"sample": sample, **{name: values.astype(float) for name, values in scores.items()}})
    return shards, client.artifacts.put(stored), [metric.dump() for metric in found]


def build(client: Client, count: int) -> None:
    model = run_model(client)
    [head] = campaigns.rows(client.database, schema.campaigns.select().filter_by(id=model))
    cells = campaigns.rows(client.database, schema.cells.select().filter_by(campaign_id=model))
    steps = {
        row["key"]: row for row in campaigns.rows(client.database, schema.steps.select().filter_by(campaign_id=model))
    }
    rng = np.random.default_rng(0)
    for number in range(count):
        own, age = {"campaign_id": f"c{number:010}"}, datetime.timedelta(hours=8 * (count - number))
        settings = {**head["resolved"][0], "tags": ["weekly"] * (number % 7 == 0)}
        times = {key: head[key] - age for key in ("submitted_at", "finished_at")}
        name = "nightly" if number % 2 else f"study-{number}"
        rows = {schema.campaigns: [{**head, **times, "id": own["campaign_id"], "name": name, "resolved": [settings]}]}
        rows |= {schema.steps: [], schema.cells: [], schema.metrics: []}
        for cell in cells:
            shards, scores, found = outcomes(client, rng, bool(cell["sample_keys"]))
            made = [(steps[cell["sample_keys"][0]], {"samples": shard}) for shard in shards]
            made.append((steps[cell["summary_key"]], {**steps[cell["summary_key"]]["outputs"], "scores": scores}))
            keys = [hashlib.sha256(repr(outputs).encode()).hexdigest() for _, outputs in made]
            for key, (step, outputs) in zip(keys, made, strict=True):
                rows[schema.steps].append({**step, **own, "key": key, "outputs": outputs})
            threat = {**cell["params"]["threat"], "eps": 2 ** (1 + number // 4 % 4) / 255}
            params = {
                **cell["params"],
                "threat": threat,
                "victim": {**cell["params"]["victim"], "width": 4 + number // 5},
            }
            rows[schema.cells].append(
                {**cell, **own, "params": params, "summary_key": keys[-1], "sample_keys": keys[:-1]}
            )
            rows[schema.metrics] += [{**own, "cell": cell["cell"], "position": i, **row} for i, row in enumerate(found)]
        with client.database.write() as connection:
            for table, values in rows.items():
                connection.execute(table.insert(), values)


def time_commands(environment: dict[str, str]) -> None:
    print("| quintain … | seconds | CPU seconds |\n|---|---|---|")
    for words in COMMANDS + SLOW:
        walls, cpus = [], []
        for _ in range(1 if words in SLOW else REPEATS):
            start, before = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            subprocess.run([QUINTAIN, *words], env=environment, check=True, capture_output=True)
            walls.append(time.perf_counter() - start)
            cpus.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
        print(f"| {' '.join(words)} | {statistics.median(walls):.2f} | {statistics.median(cpus):.2f} |", flush=True)


def time_pages(environment: dict[str, str]) -> None:
    print(
        "\n| page | first answer | later | server CPU | loaded in Chromium | charts drawn |\n|---|---|---|---|---|---|"
    )
    server = subprocess.Popen(
        [QUINTAIN, "dashboard", "--port", "0"], env=environment, stderr=subprocess.PIPE, text=True
    )
    try:
        address = re.search(r"http://[\d.:]+", server.stderr.readline())[0]
        fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
        fetch(address + "/static/dashboard.css").read()
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
            page = browser.new_page()
            for path in PAGES:
                walls, before = [], sum(psutil.Process(server.pid).cpu_times()[:2])
                for _ in range(REPEATS):
                    start = time.perf_counter()
                    fetch(address + path).read()
                    walls.append(time.perf_counter() - start)
                cpu = (sum(psutil.Process(server.pid).cpu_times()[:2]) - before) / REPEATS
                start = time.perf_counter()
                page.goto(address + path, wait_until="domcontentloaded")
                loaded = time.perf_counter() - start
                page.wait_for_function("() => !document.querySelector('.chart:not([hidden] *, :has(svg))')")
                drawn = f"{time.perf_counter() - start:.2f}" if page.locator(".chart").count() else ""
                later = statistics.median(walls[1:])
                print(f"| {path} | {walls[0]:.2f} | {later:.2f} | {cpu:.2f} | {loaded:.2f} | {drawn} |", flush=True)
    finally:
        server.terminate()
        server.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--home", help="where to keep the workspace; by default nowhere")
    parser.add_argument("--campaigns", type=int, default=1000)
    parser.add_argument("--db-url", help="an empty database; by default SQLite")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        client = Client(home=given.home or scratch, db_url=given.db_url, executor="inline")
        if not len(client.list(limit=1)):
            with mock.patch.object(os, "fsync"):  # Nothing here needs to outlive a power cut.
                build(client, given.campaigns)
        time_commands(client.settings.environment())
        time_pages(client.settings.environment())


if __name__ == "__main__":
    main()
