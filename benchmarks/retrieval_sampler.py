"""The respaced sampler beside a plain diffusers loop that calls the denoiser at every level.

    python benchmarks/retrieval_sampler.py DATA/cifar10    # train-*.parquet and test.parquet

Both purify the same DHTA queries from depth 45, in batches of 8 on one thread, as defenses of one campaign. Times
are CPU times. The campaign runs in your workspace, so that its hash model is trained once.
"""

import argparse
import functools
from pathlib import Path

import torch

from quintain.core.metrics import difference
from quintain.jobs import Client
from quintain.tasks.images.purifiers.purifier import Purifier

PRIOR, DEPTH, CALLS = "google/ddpm-cifar10-32", 45, 5


@functools.cache
def pipeline():
    from diffusers import DDPMScheduler, UNet2DModel

    return UNet2DModel.from_pretrained(PRIOR).eval(), DDPMScheduler.from_pretrained(PRIOR)


# The campaign imports this file again as its plug-in, and only that copy may take the name.
class PlainLoop(Purifier, name="" if __name__ == "__main__" else "plain-loop"):
    def prepare(self, planner, data, victim, seed):
        pipeline()  # Loaded now, so that loading is not timed.
        return super().prepare(planner, data, victim, seed)

    def purify(self, loaded, x, noise):
        unet, scheduler = pipeline()
        generator = torch.Generator().manual_seed(0)
        x = scheduler.add_noise(2 * x - 1, noise(x), torch.tensor(DEPTH - 1))
        for index in range(DEPTH - 1, -1, -1):
            x = scheduler.step(unet(x, index).sample, index, x, generator).prev_sample
        return ((x + 1) / 2).clamp(0, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--queries", type=int, default=200)
    given = parser.parse_args()
    folder, respaced = given.data.resolve(), {"prior": PRIOR, "depth": DEPTH, "steps": CALLS}
    campaign = {
        "name": "sampler",
        "family": "retrieval",
        "plugins": [str(Path(__file__).resolve())],
        "data": {"train": f"{folder}/train-*.parquet", "test": f"{folder}/test.parquet", "limit": given.queries},
        "victims": ["dpsh"],
        "threat": {"draws": 1},
        "attacks": [{"name": "dhta", "steps": 200}],
        "defenses": [{"name": "diffpure", **respaced}, "plain-loop"],
    }
    rows = Client(executor="inline").run(campaign).results(samples=True).to_pylist()

    def column(defense: str, name: str) -> list[float]:
        return [row[name] for row in rows if row["defense"] == defense]

    for defense in ("plain-loop", "diffpure"):
        scores, spent = column(defense, "map"), sum(column(defense, "purify_ms"))
        change = difference("map", column("plain-loop", "map"), scores)
        ratio = sum(column("plain-loop", "purify_ms")) / spent
        print(
            f"{defense:10} {spent / len(scores):5.0f} ms an image, {ratio:4.1f}×, MAP {sum(scores) / len(scores):.3f}, "
            f"paired change {change.value:+.3f} [{change.low:+.3f}, {change.high:+.3f}]"
        )


if __name__ == "__main__":
    main()
