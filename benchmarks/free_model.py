"""Time whole inline campaigns on a model that costs nothing, so that only the tool is timed.

`query_loop.py` runs this file with each interpreter that it compares, so it uses only the public interface.
Its arguments are the side of the images, the attacks with commas between, and optionally the images and the budget.
It prints JSON: for each attack, the rows sent and the seconds taken.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

EPS = 8 / 255
SIZES = {32: (768, 600), 224: (48, 300)}
"""By the side of the images: how many, and the budget."""

MODEL = """
import torch


class Free(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x[:, :, 0, :16].flatten(1) - 0.5)


def build():
    model = Free(48, 10, bias=False)
    model.weight.data = torch.randn(10, 48, generator=torch.Generator().manual_seed(0)).sign()
    return model.eval()
"""


def prepare(folder: Path, side: int, count: int | None = None) -> tuple[torch.nn.Module, torch.Tensor, torch.Tensor]:
    """A linear model of 16 pixels, and images of noise that it classifies by a margin that no attack can cross."""
    (folder / "model.py").write_text(MODEL)
    exec(MODEL, names := {})
    model, count = names["build"](), count or SIZES[side][0]
    pixels, labels = (
        np.random.default_rng(0).integers(256, size=(count, 3, side, side), dtype=np.uint8),
        np.arange(count) % 10,
    )
    pixels[:, :, 0, :16] = 128 + 64 * model.weight.detach().numpy()[labels].reshape(-1, 3, 16)
    np.savez(folder / "images.npz", x=pixels, y=labels)
    return model, torch.from_numpy(pixels) / 255, torch.from_numpy(labels)


def main() -> None:
    from quintain.jobs import Client

    side, attacks = int(sys.argv[1]), sys.argv[2].split(",")
    images, budget = [int(word) for word in sys.argv[3:]] or SIZES[side]
    found = {}
    with tempfile.TemporaryDirectory() as home:
        prepare(Path(home), side)
        client = Client(home=Path(home, "workspace"), executor="inline")

        def campaign(attack: str, images: int, budget: int) -> dict[str, object]:
            return {
                "family": "blackbox",
                "data": {"test": f"{home}/images.npz", "limit": images},
                "victims": [{"name": "factory", "call": f"{home}/model.py:build"}],
                "threat": {"eps": EPS, "budget": budget},
                "attacks": [attack],
            }

        for attack in attacks:
            client.run(campaign(attack, 2, 2))  # Imports are no tool's time.
            wall, cpu = time.perf_counter(), time.process_time()
            handle = client.run(campaign(attack, images, budget))
            times = {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}
            samples = handle.results(samples=True)
            assert set(samples["outcome"].to_pylist()) == {"failure"}
            found[attack] = {"rows": sum(samples["queries"].to_pylist()), **times}
    print(json.dumps(found))


if __name__ == "__main__":
    main()
