"""A whole campaign beside a loop over the fastest peer of each attack, and a sweep of budgets beside its parts.

    python benchmarks/campaign.py DATA/cifar10    # train*.parquet and test.parquet

Quintain is timed as a whole command, with its cluster up and nothing cached. The loop is timed on its attack calls
alone, on all cores, and is given only the images that the model classifies correctly.
"""

import argparse
import itertools
from pathlib import Path

import cifar_cnn
import peers
import torch
from attacks import time_peer
from square import time_quintain
from torch import Tensor, nn

from quintain.tasks.blackbox.threat import Threat

THREAT = Threat(eps=4 / 255, budget=500)
RIVALS = {
    "square": peers.torchattacks_square,
    "nes": peers.foolbox_nes,
    "hopskipjump": peers.art_hopskipjump,
    "pgd": peers.torchattacks_pgd,
}
PGD_STEPS = 20
BUDGETS = [250, 500, 750, 1000]


class Sat(nn.Module):
    def forward(self, logits: Tensor) -> Tensor:
        u = logits.softmax(1)
        return torch.rand(len(u), 1) * u / (2 * torch.maximum(u, 1 - u))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), help="where the trained CNN is kept")
    parser.add_argument("--images", type=int, default=128)
    given = parser.parse_args()
    test, model = given.data / "test.parquet", cifar_cnn.prepare(given.data, given.work).requires_grad_(False)
    base = {
        "family": "blackbox",
        "data": {"test": str(test.resolve()), "limit": given.images},
        "victims": [{"name": "factory", "call": f"{given.work.resolve()}/model.py:build"}],
    }
    attacks = ["square", "nes", "hopskipjump", {"name": "pgd", "steps": PGD_STEPS}]
    ours = time_quintain({**base, "threat": THREAT.dump(), "attacks": attacks, "defenses": ["none", "sat"]})
    success = {(row["attack"], row["defense"]): row for row in ours["metrics"] if row["metric"] == "success_rate"}

    print("| attack | defense | Quintain's success | the peer's | the peer's seconds |\n" + "|---" * 5 + "|")
    x, y = cifar_cnn.read([test], given.images)
    systems, total = {"none": model, "sat": nn.Sequential(model, Sat())}, 0.0
    for (attack, peer), (defense, system) in itertools.product(RIVALS.items(), systems.items()):
        run = time_peer(peer, system, x, y, THREAT.replace(budget=PGD_STEPS) if attack == "pgd" else THREAT)
        total += run["wall"]
        rates = f"{success[attack, defense]['value']:.0%} | {run['hits'] / run['n']:.0%}"
        print(f"| {attack} | {defense} | {rates} | {run['wall']:.1f} |", flush=True)
    print(f"\nThe campaign takes {ours['seconds']:.1f} s and the loop {total:.1f} s: {total / ours['seconds']:.1f}×.")

    def nes(budget: object) -> dict[str, object]:
        return {**base, "threat": {"eps": THREAT.eps, "budget": budget}, "attacks": ["nes"]}

    # A budget of the attack's own keeps each entry out of the sweep.
    entries = [{"name": "nes", "label": str(budget), "threat": {"budget": budget}} for budget in BUDGETS]
    swept, apart = time_quintain(nes({"grid": BUDGETS})), time_quintain({**nes(1000), "attacks": entries})
    same = "the same" if (swept["rows"], swept["hits"]) == (apart["rows"], apart["hits"]) else "other"
    print(f"nes at {BUDGETS}: {swept['seconds']:.1f} s swept, {apart['seconds']:.1f} s apart, with {same} counts.")


if __name__ == "__main__":
    main()
