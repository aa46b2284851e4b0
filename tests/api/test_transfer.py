import copy

import pytest
import torch
from torch import nn

import quintain
from quintain.core.errors import QuintainError

EPS = 0.03


def variant(model, seed):
    other = copy.deepcopy(model)
    other[1].weight.data += torch.randn(4, 192, generator=torch.Generator().manual_seed(seed)) / 8
    other[1].bias.data = -0.5 * other[1].weight.data.sum(1)
    return other


def run(model, data, attack, **keys):
    return quintain.evaluate(model, *data, eps=EPS, attacks=[attack], progress=False, **keys)


@pytest.mark.parametrize("name", ["pgd", "square"])
def test_examples_are_crafted_at_full_strength(model, data, name):
    def overshoot(result):
        logits = model(result.adversarial).detach()
        return logits.amax(1) - logits.gather(1, data[1][:, None])[:, 0]

    first, full = (run(model, data, {"name": name, **keys}, budget=300) for keys in ({}, {"surrogate": model}))
    broken = torch.tensor([outcome == "success" for outcome in first.samples["outcome"].to_pylist()])
    assert broken.sum() > 5 and overshoot(full)[broken].median() > 2 * overshoot(first)[broken].median()
    assert set(full.samples["queries"].to_pylist()) == {0}


def test_an_image_that_the_surrogate_gets_wrong_is_attacked_too(model, data, exact):
    wrong = copy.deepcopy(model)
    wrong[1].bias.data[0] -= 100
    x, y = (each[data[1] == 0] for each in data)
    result = run(model, (x, y), {"name": "pgd", "surrogate": wrong}, access="label")
    assert exact(model, x, y, EPS).double().mean() <= result.robust_accuracy.value < result.clean_accuracy.value


def test_surrogates_together_transfer_better_than_one(model, data):
    one, many = (
        run(model, data, {"name": "pgd", "surrogate": [variant(model, seed) for seed in range(count)]})
        for count in (1, 6)
    )
    labels = data[1]
    losses = [nn.functional.cross_entropy(model(result.adversarial), labels) for result in (one, many)]
    assert losses[1] > losses[0] and one.success_rate.value > 0


def test_a_surrogate_without_a_gradient_is_a_doubt(model, data):
    result = run(model, data, {"name": "pgd", "surrogate": lambda x: model((x * 255).round() / 255)})
    assert "the surrogate's gradient was zero" in result.samples["doubt"].to_pylist()


@pytest.mark.slow
def test_examples_are_crafted_once_and_judged_on_each_victim(campaign, client, victim):
    grey = victim("build = lambda: nn.Sequential(nn.Conv2d(1, 4, 8), nn.Flatten())")
    victims = [{**campaign()["victims"][0], "label": "a"}, victim("build = lambda: nn.Sequential(plain())", label="b")]
    attacks = [{"name": "pgd", "surrogate": [{"name": "small-cnn", "width": 4, "epochs": 2, "threads": 1}, grey]}]
    handle = client.run(campaign(victims=victims, attacks=attacks, defenses=["none", "rnd"]))
    rows = [row for row in handle.results().to_pylist() if row["metric"] == "success_rate"]
    assert len(rows) == 4 and all(row["value"] > 0 for row in rows)
    assert {(row["attack"], row["knowledge"]) for row in rows} == {("pgd", "transfer")}
    plan = client.plan(
        campaign(victims=[victim("build = lambda: nn.Sequential(nn.Identity(), plain())")], attacks=attacks)
    )
    assert plan["cached_steps"] == 3  # The surrogate's training, its check, and the crafting.


def test_an_attack_on_labels_takes_no_surrogate(model, data):
    with pytest.raises(QuintainError, match="rays takes no surrogate"):
        run(model, data, {"name": "rays", "surrogate": model})
