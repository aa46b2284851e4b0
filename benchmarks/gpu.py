"""Time the attacks on a GPU, beside torchattacks and the bare model.

    python benchmarks/gpu.py [--victims resnet50] [--attacks square pgd] [--optimize bf16]

Each victim is a network with random weights, added faintly to the free model, so that no image can be broken and every
tool spends its whole budget. Quintain is timed on a whole inline campaign, and torchattacks on its attack call alone.
"""

import argparse
import runpy
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cifar_cnn
import free_model
import torch
from torch import Tensor, nn

from quintain import Client

ATTACKS = ["square", "nes", "rays", "simba", "hopskipjump", "pgd"]
PGD_STEPS = 20
VICTIMS = {
    # The network, the side of its images, how many, and the budget.
    "free-32": ("None", 32, 4096, 600),
    "free-224": ("None", 224, 512, 300),
    "cnn": ("architecture()", 32, 4096, 300),
    "resnet50": ("torchvision.models.resnet50(num_classes=10)", 224, 128, 200),
}
VICTIM = """
import torchvision

class Both(torch.nn.Module):
    def __init__(self, free, network):
        super().__init__()
        self.free, self.network = free, network

    def forward(self, x):
        return self.free(x) + 1e-3 * self.network(x).tanh()

def victim():
    torch.manual_seed(0)
    network = {network}
    return Both(build(), network).eval() if network else build()
"""


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def bare_rate(model: nn.Module, x: Tensor) -> float:
    """The best rows a second in float32, over two layouts."""
    rates = []
    for layout in (torch.contiguous_format, torch.channels_last):
        model, x = model.to(memory_format=layout), x.contiguous(memory_format=layout)
        with torch.no_grad():
            model(x)
            rates.append(5 * len(x) / seconds(lambda model=model, x=x: [model(x) for _ in range(5)]))
    model.to(memory_format=torch.contiguous_format)
    return max(rates)


def peer_rate(name: str, model: nn.Module, x: Tensor, y: Tensor, budget: int) -> float:
    """torchattacks' rows a second, with all the images in one batch."""
    import torchattacks

    def attack(rows: int) -> Any:
        if name == "pgd":
            return torchattacks.PGD(model, eps=free_model.EPS, steps=rows)
        return torchattacks.Square(model, eps=free_model.EPS, n_queries=rows, p_init=0.3)

    rows = PGD_STEPS if name == "pgd" else budget // 2
    attack(2)(x, y)
    return rows * len(x) / seconds(lambda: attack(rows)(x, y))


def own_rate(client: Client, campaign: dict[str, Any]) -> float:
    client.run(campaign | {"seed": 1, "threat": campaign["threat"] | {"budget": 3}}, wait_for_mlflow=False)  # Warms up.
    start = time.perf_counter()
    handle = client.run(campaign, wait_for_mlflow=False)
    taken, samples = time.perf_counter() - start, handle.results(samples=True)
    assert set(samples["outcome"].to_pylist()) == {"failure"}
    return sum(samples["queries"].to_pylist()) / taken


def measure(victim: str, attacks: list[str], optimize: Any, folder: Path) -> None:
    network, side, images, budget = VICTIMS[victim]
    _, x, y = free_model.prepare(folder, side, images)
    (folder / "model.py").write_text(cifar_cnn.MODEL + free_model.MODEL + VICTIM.format(network=network))
    model, x, y = runpy.run_path(str(folder / "model.py"))["victim"]().cuda(), x.cuda(), y.cuda()
    client = Client(home=folder / "workspace", executor="inline")
    torch.backends.cudnn.allow_tf32 = False
    bare = bare_rate(model, x)
    for name in attacks:
        campaign = {
            "family": "blackbox",
            "data": {"test": f"{folder}/images.npz"},
            "victims": [{"name": "factory", "call": f"{folder}/model.py:victim", "optimize": optimize}],
            "threat": {"eps": free_model.EPS, "budget": budget},
            "attacks": [{"name": name} | ({"steps": PGD_STEPS} if name == "pgd" else {})],
        }
        rate, ratios = own_rate(client, campaign), ["", ""]
        for tf32 in (True, False) if name in ("square", "pgd") else ():
            torch.backends.cudnn.allow_tf32 = tf32
            ratios[tf32] = f"{rate / peer_rate(name, model, x, y, budget):.1f}"
        share = "" if name == "pgd" or network == "None" else f"{rate / bare:.0%}"
        print(f"| {victim} | `{name}` | {rate:,.0f} | {share} | {' | '.join(ratios)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--victims", nargs="+", choices=VICTIMS, default=list(VICTIMS))
    parser.add_argument("--attacks", nargs="+", choices=ATTACKS, default=ATTACKS)
    parser.add_argument("--optimize", nargs="+", default=True, help="the victim's `optimize`")
    given = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print(
        "| Victim | Attack | Rows a second | Of bare | × torchattacks | × torchattacks with TF32 |\n" + "|---" * 6 + "|"
    )
    for victim in given.victims:
        with tempfile.TemporaryDirectory() as folder:
            measure(victim, given.attacks, given.optimize, Path(folder))


if __name__ == "__main__":
    main()
