"""What a short job costs beyond its attack: `evaluate` in a new workspace, and the client inline and on a warm cluster.

python benchmarks/small_jobs.py FOLDER, which holds `models.py` with `cifar_a_mix`, and `cifar-200.npz`.
"""

import argparse
import importlib
import itertools
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

REPEATS = 7


def beyond_attack(client, campaign, seconds):
    """The time that was not spent in the steps that attack and judge."""
    attacking = "SELECT sum(seconds) AS seconds FROM steps WHERE campaign = ? AND title LIKE '%, images %'"
    attack = client.query(attacking, [campaign])["seconds"][0].as_py()
    return attack, seconds - attack


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def row(name, pairs):
    attack, rest = map(statistics.median, zip(*pairs, strict=True))
    print(f"| {name} | {attack:.2f} | {rest:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.absolute()
    for name in [name for name in os.environ if name.startswith(("QUINTAIN", "MLFLOW_TRACKING"))]:
        del os.environ[name]
    sys.path.insert(0, str(folder))
    model, data = importlib.import_module("models").cifar_a_mix(), np.load(folder / "cifar-200.npz")
    x, y = torch.tensor(data["x"]).permute(0, 3, 1, 2) / 255, torch.tensor(data["y"])
    campaign = {
        "family": "blackbox",
        "data": {"test": str(folder / "cifar-200.npz"), "limit": 32},
        "victims": {"name": "factory", "call": f"{folder}/models.py:cifar_a_mix"},
        "threat": {"eps": "2/255", "budget": 100},
        "attacks": "square",
    }

    print("| Job | Attack, s | All else, s |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as home:
        evaluate, seconds = timed(lambda: importlib.import_module("quintain").evaluate)
        row("`from quintain import evaluate`", [(0, seconds)])
        from quintain import Client
        from quintain.jobs.runtime.mirroring import catch_up

        os.environ["QUINTAIN_HOME"] = home
        for name in ("first call, in a new workspace", "second call"):
            result, seconds = timed(lambda: evaluate(model, x, y, eps=2 / 255, progress=False))
            client = Client()
            row(f"`evaluate` on 200 images, {name}", [beyond_attack(client, result.id, seconds)])
            catch_up(client.database, client.settings)

        seeds = itertools.count(1)  # So that no attack comes from the cache.

        def measure(name, client):
            client.run(campaign)
            for wait in (True, False):
                pairs = []
                for _ in range(REPEATS):
                    changes = {"seed": next(seeds)}
                    handle, seconds = timed(lambda: client.run(campaign, changes, wait_for_mlflow=wait))  # noqa: B023
                    pairs.append(beyond_attack(client, handle.id, seconds))
                    catch_up(client.database, client.settings)
                row(f"`Client.run` on 32 images, {name}{'' if wait else ', not waiting for MLflow'}", pairs)

        measure("inline", Client(executor="inline"))
        client.cluster.up()
        try:
            measure("on a warm cluster", client)
        finally:
            client.cluster.down()


if __name__ == "__main__":
    main()
