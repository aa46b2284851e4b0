import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.special import log_softmax
from torch import nn

from quintain.core.errors import QuintainError
from quintain.tasks.blackbox.attack import Attack
from quintain.tasks.images.defense import Defense
from quintain.tasks.images.victims.adversarial import AdversarialExamples
from quintain.tasks.images.victims.classifier import Classifier
from quintain.tasks.images.victims.noise import LayerNoise
from quintain.tasks.images.victims.smoothing import jpeg, minimise_variation

RNG = np.random.default_rng(0)
X = RNG.uniform(0.3, 0.7, (16, 3, 8, 8)).astype(np.float32)
SEEDS = RNG.integers(2**63, size=16, dtype=np.uint64)
LOGITS = RNG.normal(0, 4, (500, 10))
TINY = {"name": "small-cnn", "width": 4, "epochs": 3, "threads": 1, "augment": False, "rate": 0.02}
EVERY = ["adv-train", "transform", "ensemble", "rse", "rnd", "aaa", "sat", "score-blind", ["adv-train", "rnd", "sat"]]


def linear(x, row_seeds):
    return 30 * (x[:, 0, 0, :5].astype(float) - 0.5)


def scores(defense, victim=linear, x=X, row_seeds=SEEDS):
    return Defense.parse(defense).wrap(victim, None)(x, row_seeds)


def margin(logits):
    return np.diff(np.sort(logits, axis=1)[:, -2:])[:, 0]


@pytest.mark.parametrize("defense", EVERY, ids=str)
def test_a_row_is_answered_alike_in_any_batch_and_left_unchanged(defense):
    x = X.copy()
    whole = scores(defense, x=x)
    assert np.array_equal(x, X)
    np.testing.assert_allclose(scores(defense, x=X[5:7], row_seeds=SEEDS[5:7]), whole[5:7], atol=1e-9)
    if not Defense.parse(defense).randomises_labels:
        assert np.array_equal(scores(defense, row_seeds=SEEDS + np.uint64(1)).argmax(1), whole.argmax(1))


def test_rnd_adds_its_sigma_and_a_chain_gives_each_member_its_own_noise():
    def noise(defense):
        return scores(defense, lambda x, _: x.reshape(len(x), -1)) - X.reshape(len(X), -1)

    assert noise({"name": "rnd", "sigma": 0.03}).std() == pytest.approx(0.03, rel=0.05)
    assert noise(["rnd", "rnd"]).std() == pytest.approx(0.02 * 2**0.5, rel=0.05)


def test_a_member_that_keeps_labels_changes_none_in_a_chain():
    rnd = {"name": "rnd", "sigma": 0.2}
    labels = scores(rnd).argmax(1)
    assert not np.array_equal(labels, linear(X, None).argmax(1))
    assert all(np.array_equal(scores(chain).argmax(1), labels) for chain in ([rnd, "sat"], ["sat", "aaa", rnd]))


def test_a_chain_acts_in_the_order_given():
    smoothed = Defense.parse("transform").smoothing.apply(torch.tensor(X)).numpy()
    assert np.array_equal(scores(["transform", "rnd"]), scores("rnd", x=smoothed))
    sat = {"name": "sat", "epsilon": 1}
    assert np.array_equal(scores(["aaa", sat]), scores(sat, lambda *_: scores("aaa")))


def test_layer_noise_comes_from_each_rows_seed():
    layers = [nn.Conv2d(3, 3, 1, groups=3, bias=False) for _ in range(2)]
    for layer in layers:
        nn.init.ones_(layer.weight)
    module = nn.Sequential(*layers, nn.Flatten())
    LayerNoise(first=0.4, inner=0.3).modify(module)
    classifier = Classifier(module, "cpu", optimize=True)
    whole = classifier(X, SEEDS)
    assert (whole - X.reshape(16, -1)).std() == pytest.approx(0.5, rel=0.05)
    assert np.array_equal(classifier(X[3:5], SEEDS[3:5]), whole[3:5])


def test_rse_averages_the_probabilities_of_different_passes():
    passes = []

    def victim(x, row_seeds):
        passes.append(np.stack([np.random.default_rng(seed).normal(size=4) for seed in row_seeds]))
        return passes[-1]

    averaged = np.exp(scores({"name": "rse", "passes": 3}, victim))
    assert len(np.unique(passes, axis=0)) == 3
    np.testing.assert_allclose(averaged, np.mean([np.exp(log_softmax(each, axis=1)) for each in passes], axis=0))


def test_total_variation_shrinks_a_step_by_the_known_amount():
    # For plateaus of n pixels each side of an edge, the exact solution moves each by weight / n.
    step = torch.tensor([0.2] * 4 + [0.8] * 4).expand(1, 1, 8, 8)
    expected = torch.tensor([0.225] * 4 + [0.775] * 4).expand(1, 1, 8, 8)
    torch.testing.assert_close(minimise_variation(step, 0.1, 300), expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(minimise_variation(step.mT, 0.1, 300), expected.mT, atol=1e-3, rtol=0)


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_jpeg_is_what_a_saved_file_holds(mode):
    image = Image.fromarray(np.uint8(X[0].transpose(1, 2, 0) * 255)).convert(mode)
    image.save(file := io.BytesIO(), "JPEG", quality=40)
    before, after = (
        torch.tensor(np.atleast_3d(each)).permute(2, 0, 1)[None] / 255 for each in (image, Image.open(file))
    )
    assert torch.equal(jpeg(before, 40), after)


def test_bpda_goes_forwards_through_the_transformation_and_backwards_around_it():
    defense, x = Defense.parse("transform"), torch.tensor(X, requires_grad=True)
    shown = defense.differentiable(lambda x: x, None)(x)
    assert np.array_equal(shown.detach(), scores("transform", lambda x, _: x))
    assert torch.equal(torch.autograd.grad(shown.sum(), x)[0], torch.ones_like(x))


def test_adversarial_examples_reach_a_linear_models_worst_corner():
    module, x = nn.Sequential(nn.Flatten(), nn.Linear(192, 2)), torch.tensor(X)
    mixed = AdversarialExamples(eps=0.05, steps=5, share=0.5).batch(module, x, torch.zeros(16, dtype=torch.long))
    corner = 0.05 * (module[1].weight[1] - module[1].weight[0]).sign().view(3, 8, 8)
    torch.testing.assert_close(mixed, torch.cat([x[:8] + corner, x[8:]]))
    assert module.training


def test_aaa_reverses_the_margin_and_keeps_the_label():
    misled = Defense.parse("aaa").mislead(torch.tensor(LOGITS)).numpy()
    real = margin(LOGITS)
    assert np.array_equal(misled.argmax(1), LOGITS.argmax(1))
    assert np.median(np.abs(margin(misled) - (6 * (2 * (real // 6) + 1) - real))) < 0.1


@pytest.mark.slow
def test_aaa_follows_torchs_adam():
    z = torch.tensor(LOGITS[:50], requires_grad=True)
    top, real = z.detach().softmax(1).max(1), torch.tensor(margin(LOGITS[:50]))
    own = nn.functional.one_hot(top.indices, 10).bool()
    target, optimiser = 6 * (2 * (real // 6) + 1) - real, torch.optim.Adam([z], 0.1)
    for step in range(4):
        loss = (z[own] - z.masked_fill(own, -np.inf).amax(1) - target).abs().sum()
        optimiser.zero_grad()
        (loss + 5 * bool(step) * (z.softmax(1)[own] - top.values).abs().sum()).backward()
        optimiser.step()
    misled = Defense.parse({"name": "aaa", "iterations": 4}).mislead(torch.tensor(LOGITS[:50])).numpy()
    np.testing.assert_allclose(log_softmax(misled, axis=1), z.detach().log_softmax(1), atol=1e-6)


@pytest.mark.parametrize("defense", EVERY, ids=str)
def test_every_defense_has_an_adaptive_attack_and_a_plain_one_is_oblivious(defense):
    defense = Defense.parse(defense)
    assert defense.countered_by(defense.adapt(Attack.parse("pgd")))
    assert not defense.countered_by(Attack.parse("square"))


def test_only_an_attack_that_meets_every_member_is_adaptive():
    def adaptive(defense, attack):
        return Defense.parse(defense).countered_by(Attack.parse(attack))

    assert adaptive(["adv-train", "sat"], {"name": "square", "loss": "scale-free"})
    assert not adaptive(["rnd", "sat"], {"name": "square", "loss": "scale-free"})
    assert not adaptive(["aaa", "sat"], {"name": "square", "loss": "scale-free"})
    assert not adaptive("rnd", {"name": "pgd", "bpda": True})
    assert not adaptive("transform", "pgd")


@pytest.mark.slow
def test_aaa_slows_a_score_attack_and_leaves_a_label_only_one_unchanged(evaluate, monkeypatch):
    monkeypatch.setattr(type(Defense.parse("aaa")), "keeps_labels", False)  # Otherwise the rows would be shared.
    threat = {"eps": 0.08, "budget": 100}
    rows, found = evaluate(attacks=["square", "rays"], defenses=["none", "aaa"], threat=threat, shard=64)
    assert found["square", "aaa", "success_rate"]["value"] < found["square", "none", "success_rate"]["low"]
    plain, defended = (
        [(row["outcome"], row["queries"]) for row in rows if (row["attack"], row["defense"]) == ("rays", defense)]
        for defense in ("none", "aaa")
    )
    assert plain == defended and found["rays", "aaa", "success_rate"]["knowledge"] == "adaptive"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attack", "defense", "shared"),
    [("rays", "sat", True), ("rays", ["aaa", "sat"], True), ("rays", ["rnd", "sat"], False), ("square", "sat", False)],
)
def test_a_label_only_attack_runs_once_for_all_defenses_that_keep_labels(client, campaign, attack, defense, shared):
    file = campaign(attacks=[attack], defenses=["none", defense], threat={"eps": 0.08, "budget": 5})
    plain, defended = client.cells(client.run(file).id)
    assert (plain["sample_keys"] == defended["sample_keys"]) == shared


@pytest.mark.parametrize("defense", ["adv-train", "rse", ["rse", "sat"], "ensemble"], ids=str)
def test_a_defense_that_trains_refuses_a_pretrained_victim(client, campaign, defense):
    with pytest.raises(QuintainError, match="factory comes with its weights"):
        client.plan(campaign(defenses=[defense]))


def test_an_ensemble_averages_probabilities_whatever_form_they_come_in(evaluate, victim):
    sure = victim("build = lambda: nn.Sequential(plain(), nn.Softmax(1))")
    blank = victim("build = lambda: nn.Sequential(plain(), nn.Threshold(1e9, 0))")
    _, found = evaluate(attacks=["none"], defenses=["none", {"name": "ensemble", "members": [sure, blank]}])
    alone, together = (found["none", defense, "class_distance"]["value"] for defense in ("none", "ensemble"))
    assert together == pytest.approx(2 / 3 * alone, rel=1e-4)


@pytest.mark.slow
def test_trained_defenses_learn_and_report_their_cost(client, campaign, evaluate):
    ensemble = {"name": "ensemble", "members": [TINY]}
    defenses = ["none", {"name": "adv-train", "eps": 0.01, "steps": 2}, "transform", ensemble, "sat"]
    keys = {
        "victims": [TINY],
        "attacks": ["none"],
        "defenses": [*defenses, {"name": "rse", "first": 0.05, "passes": 2}],
    }
    _, found = evaluate(**keys)
    value = {key[1:]: row["value"] for key, row in found.items()}
    names = ["none", "adv-train", "transform", "ensemble", "rse"]
    assert all(found["none", name, "clean_accuracy"]["low"] > 0.25 for name in names)
    assert len({value[name, "class_distance"] for name in names}) == len(names)
    assert value["ensemble", "training_seconds"] > value["sat", "training_seconds"] == value["none", "training_seconds"]
    assert value["sat", "clean_accuracy"] == value["none", "clean_accuracy"]
    assert value["sat", "class_distance"] < value["none", "class_distance"] / 4
    assert [name for name, metric in value if metric == "one_draw_accuracy"] == ["rse"]


def test_timings_stay_out_of_other_cells(evaluate):
    _, found = evaluate(attacks=["none", "square"], threat={"eps": 0.04, "budget": 5})
    assert {attack for attack, _, _ in found} == {"none", "square"}
    assert {attack for attack, _, metric in found if metric == "inference_ms"} == {"none"}


EXAMPLES = sorted(Path(__file__).parents[3].glob("examples/sat/*/*.yaml"))


@pytest.mark.slow
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_the_papers_campaigns_plan(client, toy, path):
    data = {"data.train": str(toy / "train.parquet"), "data.test": str(toy / "test.parquet"), "data.limit": 2}
    attacks = {cell["attack"] for cell in client.plan(path, data)["cells"]} - {"worst-case"}
    assert len(attacks) == {"table5": 1, "figure6": 9, "adaptive": 9, "control": 9}.get(path.stem, 3)
