"""The attacks of ART, Foolbox and torchattacks, each set to spend about `budget` queries on an image.

Each takes the model, the images that it classifies correctly, their labels and the threat, and returns images.
"""

import itertools
from typing import Any

import foolbox
import numpy as np
import torch
import torchattacks
from art.attacks import evasion
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn

from quintain.tasks.blackbox.threat import Threat

BATCH = 64
P_INIT = 0.3
PROBES = 30


class _Single(nn.Module):
    """Under NumPy 2, some of ART's attacks hand the model doubles."""

    def forward(self, x: Tensor) -> Tensor:
        return x.float()


def _art(kind: Any, model: nn.Module, x: Tensor, y: Tensor, **settings: Any) -> Tensor:
    model = nn.Sequential(_Single(), model)
    wrapped = PyTorchClassifier(model, nn.CrossEntropyLoss(), tuple(x.shape[1:]), 10, clip_values=(0, 1))
    found = kind(wrapped, verbose=False, **settings).generate(x.numpy().copy(), np.eye(10, dtype=np.float32)[y])
    return torch.from_numpy(found).float()


def _batched(attack: Any, x: Tensor, y: Tensor) -> Tensor:
    return torch.cat([attack(*part) for part in zip(x.split(BATCH), y.split(BATCH), strict=True)]).detach()


def _foolbox(attack: Any, model: nn.Module, x: Tensor, y: Tensor, eps: float | None) -> Tensor:
    wrapped = foolbox.PyTorchModel(model, (0, 1))
    return _batched(lambda x, y: attack(wrapped, x, y, epsilons=eps)[0], x, y)


def _order(threat: Threat) -> Any:
    return np.inf if threat.norm == "linf" else 2


def torchattacks_square(model: nn.Module, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    attack = torchattacks.Square(model, threat.norm.capitalize(), threat.eps, threat.budget, p_init=P_INIT)
    with torch.no_grad():
        return _batched(attack, x, y)


def art_square(model: nn.Module, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    # An iteration asks about every image once, and about each unbroken one twice more.
    settings = {"norm": _order(threat), "eps": threat.eps, "max_iter": threat.budget // 3, "p_init": P_INIT}
    return _art(evasion.SquareAttack, model, x, y, batch_size=BATCH, **settings)


def _jumps(budget: int) -> int:
    """HopSkipJump's iterations, if each also takes 25 queries to bisect and step."""
    spent = itertools.accumulate(PROBES * t**0.5 + 25 for t in itertools.count(1))
    return next(t for t, total in enumerate(spent, 1) if total >= 0.95 * budget)


def art_hopskipjump(model: nn.Module, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    settings = {"norm": _order(threat), "max_iter": _jumps(threat.budget), "init_eval": PROBES}
    return _art(evasion.HopSkipJump, model, x, y, batch_size=BATCH, **settings)


def foolbox_hopskipjump(model: nn.Module, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    # Its default start fails outright for the class that noise is given, so it starts from other images.
    start = foolbox.attacks.DatasetAttack()
    start.feed(foolbox.PyTorchModel(model, (0, 1)), x[:BATCH])
    attack = foolbox.attacks.HopSkipJumpAttack(start, _jumps(threat.budget), PROBES, constraint=threat.norm)
    with torch.no_grad():
        return _foolbox(attack, model, x, y, None)


def art_zoo(model: nn.Module, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    steps = round(threat.budget / 257)
    # Each step adds all the earlier updates again, so this rate just fills the L2 ball.
    rate = threat.eps / (128 * sum(times**2 for times in range(1, steps + 1))) ** 0.5
    settings = {"learning_rate": 0.97 * rate, "max_iter": steps, "initial_const": 100, "abort_early": False}
    return _art(evasion.ZooAttack, model, x, y, use_resize=False, use_importance=False, batch_size=1, **settings)


def art_simba(basis: str, model: nn.Module, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    # Orthogonal steps of this length stay inside the L2 ball, even if it keeps every one.
    steps = threat.budget // 2
    settings = {"attack": basis, "max_iter": steps, "epsilon": threat.eps / steps**0.5, "freq_dim": 16}
    return _art(evasion.SimBA, nn.Sequential(model, nn.Softmax(1)), x, y, **settings)


def foolbox_nes(model: nn.Module, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    kind = foolbox.gradient_estimators.es_gradient_estimator(
        foolbox.attacks.LinfPGD, samples=20, sigma=0.01, bounds=(0, 1), clip=True
    )
    attack = kind(rel_stepsize=0.25, steps=threat.budget // 21)
    # Its estimator sums the loss over the batch, so it breaks nothing unless it has one image at a time.
    with torch.no_grad():
        return torch.cat(
            [_foolbox(attack, model, *one, threat.eps) for one in zip(x[:, None], y[:, None], strict=True)]
        )


def torchattacks_one_pixel(model: nn.Module, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    return torchattacks.OnePixel(model, int(threat.eps), steps=threat.budget // 31 - 1, popsize=30)(x, y)


def art_one_pixel(model: nn.Module, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    # Its population is fixed at about 400, and each generation costs that many queries.
    settings = {"th": int(threat.eps), "es": 1, "max_iter": max(1, round(threat.budget / 390) - 1)}
    return _art(evasion.PixelAttack, nn.Sequential(model, nn.Softmax(1)), x, y, **settings)


def torchattacks_pgd(model: nn.Module, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    kind = torchattacks.PGD if threat.norm == "linf" else torchattacks.PGDL2
    return _batched(kind(model, threat.eps, threat.eps / 4, threat.budget), x, y)


def foolbox_pgd(model: nn.Module, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    kind = foolbox.attacks.LinfPGD if threat.norm == "linf" else foolbox.attacks.L2PGD
    return _foolbox(kind(rel_stepsize=0.25, steps=threat.budget), model, x, y, threat.eps)


def art_pgd(model: nn.Module, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    settings = {"norm": _order(threat), "eps": threat.eps, "eps_step": threat.eps / 4, "max_iter": threat.budget}
    return _art(evasion.ProjectedGradientDescent, model, x, y, num_random_init=1, batch_size=BATCH, **settings)
