import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from quintain.core import registry
from quintain.tasks.blackbox import conformance
from quintain.tasks.blackbox.attack import Attack, ScoreAttack
from quintain.tasks.blackbox.attacks.square import Square
from quintain.tasks.blackbox.harness.batch import Edit, Runs
from quintain.tasks.blackbox.threat import Threat

PLUGIN = Path(__file__).parents[3] / "examples" / "plugin"
COPY = {"architecture": {"name": "small-cnn", "width": 16, "epochs": 5}, "rounds": 2}
VARIANTS = {
    "autozoom": [{}, {"decoder": "autoencoder"}],
    "nes": [{}, {"partial": True}],
    "pgd": [{}, {"eot": 3, "bpda": True, "restarts": 2}],
    "simba": [{}, {"basis": "pixel"}],
    "square": [{}, {"repeats": 2, "confirm": 5, "loss": "scale-free"}],
    "substitute": [{**COPY, "method": method} for method in ("fgsm", "mi-fgsm", "cw")],
}
# `art` and `transfer` depend on their attack, a suite only names others, and `none` is the clean baseline.
ATTACKS = [
    {"name": cls.registered, **settings}
    for cls in registry.everything("attack")
    if cls.__module__.startswith("quintain.") and cls.registered not in ("art", "transfer", "standard", "none")
    for settings in VARIANTS.get(cls.registered, [{}])
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "entry", ATTACKS, ids=lambda entry: "-".join(str(v) for v in entry.values() if type(v) is not dict)
)
def test_every_attack_conforms(entry):
    assert conformance.violations(Attack.parse(entry), budget=600) == {}


def test_the_art_adapter_conforms(monkeypatch):
    attack = Attack.parse({"name": "art", "attack": "ProjectedGradientDescent", "settings": {"num_random_init": 1}})
    monkeypatch.setattr(type(attack), "norms", ("linf", "l2"))
    assert conformance.violations(attack, budget=30) == {}


class Untargeted(ScoreAttack):
    can_target = False


class Spendthrift(Untargeted):
    def craft(self, meter, context):
        meter.ask(np.zeros(2, int), np.stack([meter.samples[0].image] * 2))
        return super().craft(meter, context)

    def search_batch(self, batch):
        return Square().search_batch(batch)


class Overreaching(Untargeted):
    def search(self, sample):
        yield sample.image[None]
        return np.clip(sample.image + 2 * sample.threat.eps, 0, 1)


class Unclipped(Untargeted):
    def search(self, sample):
        yield sample.image[None] + sample.threat.eps


class InPlace(Untargeted):
    def search(self, sample):
        sample.image[0] = 0
        yield sample.image[None]


class Unlocking(Untargeted):
    def search(self, sample):
        sample.image.flags.writeable = True
        sample.image[0] = 0
        yield sample.image[None]


class GlobalRandom(Untargeted):
    def search(self, sample):
        yield sample.threat.project(sample.image[None] + np.random.randn(*sample.image.shape), sample.image)


class Crashing(Untargeted):
    def search(self, sample):
        yield sample.image[None] * (1 // (sample.threat.budget - 1) + 1 > 0)


class UnclippedEdit(Untargeted):
    def search_batch(self, batch):
        yield Edit(Runs(batch, batch.full(0)[:, None]), batch.full(1.5)[:, None, None])


class UnclippedProposal(Untargeted):
    def search_batch(self, batch):
        yield batch.images * torch.nan


class Smuggling(Untargeted):
    def search_batch(self, batch):
        batch.best += 5
        yield Edit(Runs(batch, batch.full(0)[:, None]), batch.full(0.5)[:, None, None])


class Uphill(Untargeted):
    def search_batch(self, batch):
        return Square().search_batch(batch)

    def measure(self, scores, goals, targeted):
        return -super().measure(scores, goals, targeted)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("broken", "rule"),
    [
        (Spendthrift, "budget"),
        (Overreaching, "constraint"),
        (Unclipped, "valid queries"),
        (UnclippedEdit, "valid queries"),
        (UnclippedProposal, "valid queries"),
        (Smuggling, "input untouched"),
        (InPlace, "input untouched"),
        (Unlocking, "input untouched"),
        (GlobalRandom, "same seed"),
        (Crashing, "no errors"),
        (Uphill, "beats noise"),
    ],
)
def test_a_broken_attack_fails_its_rule(broken, rule):
    found = conformance.violations(broken.model_construct(), budget=200)
    assert found.keys() - {"beats noise"} == {rule} - {"beats noise"}
    assert rule in found


def test_the_example_plugin_conforms(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["conformance", str(PLUGIN / "sign_hunter.py")])
    monkeypatch.setitem(registry._methods, "attack", {})
    with pytest.raises(SystemExit) as end:
        conformance.main()
    assert (capsys.readouterr().out, end.value.code) == ("sign-hunter: conforms\n", 0)


def test_the_example_plugin_runs_in_a_campaign_and_adapts(evaluate):
    attacks = ["sign-hunter", {"name": "sign-hunter", "adaptive": True, "label": "adaptive"}]
    threat = Threat(eps=0.04, budget=200).dump()
    _, metrics = evaluate(plugins=[str(PLUGIN / "sign_hunter.py")], attacks=attacks, defenses=["sat"], threat=threat)
    plain, adaptive = (metrics[label, "sat", "success_rate"] for label in ("sign-hunter", "adaptive"))
    assert adaptive["value"] > plain["high"]
