"""Push trivial steps through the supervisor of a local cluster, and measure what each costs it.

python benchmarks/supervisor.py [--steps 1000 10000] [--db-url URL]
"""

import argparse
import tempfile
import time
from pathlib import Path

import psutil

from quintain.jobs import Client

SHARD_SECONDS = 30


def measure(steps: int, first: int, db_url: str | None) -> str:
    with tempfile.TemporaryDirectory() as home:
        client = Client(home=home, db_url=db_url)
        campaign = {"family": "trivial", "plugins": [str(Path(__file__).with_name("trivial_family.py"))]}
        client.cluster.up()
        try:
            client.run({**campaign, "first": first - 50, "count": 50})
            family = psutil.Process(client.cluster.status()["pid"]).children(recursive=True)
            [supervisor] = [process for process in family if process.name().startswith("ray::Supervisor")]
            idle = supervisor.memory_info().rss
            peak, cpu, start = [idle], sum(supervisor.cpu_times()[:2]), time.perf_counter()
            handle = client.run(
                {**campaign, "first": first, "count": steps}, watch=lambda _: peak.append(supervisor.memory_info().rss)
            )
            seconds, cpu = time.perf_counter() - start, sum(supervisor.cpu_times()[:2]) - cpu
            status = handle.status()
        finally:
            client.cluster.down()
    assert status["state"] == "done"
    each = cpu / status["steps"]
    return (
        f"| {status['steps']:,} | {seconds:.1f} | {status['steps'] / seconds:.0f} | {1000 * each:.1f} "
        f"| {(max(peak) - idle) / 2**20:.0f} | {SHARD_SECONDS / each:,.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--db-url", help="an empty database; by default SQLite")
    given = parser.parse_args()
    print(f"| steps | seconds | steps/s | supervisor CPU ms/step | MiB added | {SHARD_SECONDS}-s shards per core |")
    print("|---|---|---|---|---|---|")
    for index, steps in enumerate(given.steps, 1):
        print(measure(steps, index * 10**7, given.db_url), flush=True)


if __name__ == "__main__":
    main()
