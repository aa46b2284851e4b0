"""Train a victim on an idle machine, then beside busy processes, and compare the CPU time.

python benchmarks/busy.py TRAIN.parquet [--busy 6] [--epochs 1]
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time

from quintain import Client


def train(client: Client, data: str, epochs: int, seed: int) -> tuple[float, float]:
    """The CPU seconds and the seconds of a campaign that does little but train."""
    campaign = {
        "family": "blackbox",
        "seed": seed,
        "data": {"train": data, "test": data, "limit": 8},
        "victims": [{"name": "small-cnn", "epochs": epochs}],
        "threat": {"eps": "4/255", "budget": 1},
        "attacks": ["square"],
    }
    cpu, start = time.process_time(), time.perf_counter()
    assert client.run(campaign).status()["state"] == "done"
    return time.process_time() - cpu, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="labelled images")
    parser.add_argument("--busy", type=int, default=6)
    parser.add_argument("--epochs", type=int, default=1)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, contextlib.ExitStack() as stack:
        client = Client(home=home, executor="inline")
        train(client, given.data, 1, seed=0)  # It pays for the imports.
        idle = train(client, given.data, given.epochs, seed=1)
        for _ in range(given.busy):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
        busy = train(client, given.data, given.epochs, seed=2)
    print("| Machine | CPU seconds | Seconds |\n|---|---|---|")
    for name, (cpu, seconds) in {"idle": idle, f"{given.busy} busy processes": busy}.items():
        print(f"| {name} | {cpu:.1f} ({cpu / idle[0]:.2f}×) | {seconds:.1f} |")


if __name__ == "__main__":
    main()
