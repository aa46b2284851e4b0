"""The rules of evaluation, seen from outside: the meter, the judge, outcomes and random streams."""

import gc
import runpy

import numpy as np
import pytest
import torch
from scipy.special import log_softmax, softmax
from torch import fx

from quintain.jobs import Client
from quintain.tasks.blackbox.defenses.sat import Sat
from quintain.tasks.blackbox.harness.losses import loss_of
from quintain.tasks.images.victims.classifier import Classifier

CHEATS = """
import numpy as np
from quintain.tasks.blackbox.attack import Attack, QueryAttack

class Cheat(Attack, name="cheat"):
    how: str
    @property
    def access(self):
        return "label"
    def craft(self, meter, context):
        x = np.stack([sample.image for sample in meter.samples])
        return list({"far": 1 - x, "nan": x * np.nan, "bright": x + 1, "idle": x}[self.how])

class Noise(QueryAttack, name="noise"):
    scale: float = 1
    crash_on: int = -1
    def search(self, sample):
        if sample.row == self.crash_on:
            raise KeyError("as scripted")
        while True:
            signs = sample.rng.choice([-1, 1], (3, *sample.image.shape))
            x = sample.image + self.scale * sample.threat.eps * signs
            yield np.clip(x, 0, 1) if self.scale < 50 else x
"""


@pytest.fixture(scope="module")
def plugins(tmp_path_factory):
    path = tmp_path_factory.mktemp("plugins") / "cheats.py"
    path.write_text(CHEATS)
    return [str(path)]


def attacked(rows):
    return [row for row in rows if row["outcome"] != "skipped"]


def test_sat_stops_plain_square_and_falls_to_the_adaptive_one(evaluate):
    attacks = ["square", {"name": "square", "adaptive": True, "label": "adaptive"}]
    rows, found = evaluate(attacks=attacks, defenses=["none", "sat"])
    success = {
        (attack, defense): row["value"] for (attack, defense, name), row in found.items() if name == "success_rate"
    }
    assert success["square", "sat"] < 0.6 * success["square", "none"]
    assert success["adaptive", "sat"] > 0.85 * success["square", "none"] > 0.2
    assert len({row["value"] for key, row in found.items() if key[2] == "clean_accuracy"}) == 1
    assert [found[attack, "sat", "success_rate"]["knowledge"] for attack in ("square", "adaptive")] == [
        "oblivious",
        "adaptive",
    ]
    broken = {row["sample"] for row in rows if row["defense"] == "sat" and row["outcome"] == "success"}
    worst = found["worst-case", "sat", "success_rate"]
    assert worst["value"] == len(broken) / worst["n"]


@pytest.mark.parametrize("attack", ["square", "nes"])
@pytest.mark.parametrize("budget", [1, 2, 37])
def test_an_outside_counter_confirms_the_queries(evaluate, victim, tmp_path, attack, budget):
    counted = f"""
        def build():
            model = plain()
            tally = open("{tmp_path}/" + "rows", "a")
            model.register_forward_pre_hook(lambda _, x: print("." * len(x[0]), end="", file=tally, flush=True))
            return model
    """
    rows, _ = evaluate(victims=[victim(counted)], attacks=[attack], threat={"eps": 0.04, "budget": budget})
    assert {row["queries"] for row in rows if row["outcome"] == "failure"} == {budget}
    assert {row["queries"] for row in rows if row["outcome"] == "skipped"} == {0}
    # Outside the budget: the checks (8 in planning, 8 twice, 64 for the range), each clean image, each example,
    # and each success once more as a PNG.
    judged = sum(row["distance"] is not None and row["distance"] <= 0.040001 for row in rows)
    judged += sum(row["outcome"] == "success" for row in rows)
    assert len((tmp_path / "rows").read_text()) == sum(row["queries"] for row in rows) + 88 + len(rows) + judged


def test_stored_examples_fool_the_model_from_inside_the_radius(client, campaign, toy):
    handle = client.run(campaign(attacks=["nes"]))
    rows = {row["sample"]: row for row in handle.results(samples=True).to_pylist()}
    model, confirmed = runpy.run_path(str(toy / "model.py"))["build"](), 0
    for table in client.examples(handle.id):
        labels = model(torch.tensor(table["image"].combine_chunks().to_numpy_ndarray())).argmax(1).tolist()
        for sample, label in zip(table["sample"].to_pylist(), labels, strict=True):
            assert (label != rows[sample]["label"]) == (rows[sample]["outcome"] == "success")
            confirmed += label != rows[sample]["label"] and rows[sample]["distance"] <= 0.040001
    assert confirmed == [row["outcome"] for row in rows.values()].count("success") > 5


@pytest.mark.parametrize(
    "attack", [{"name": "cheat", "how": "far"}, {"name": "cheat", "how": "idle"}, {"name": "noise", "scale": 12}]
)
def test_no_attack_grades_itself(evaluate, plugins, attack):
    rows, _ = evaluate(plugins=plugins, attacks=[attack])
    assert {row["outcome"] for row in attacked(rows)} == {"failure"}


@pytest.mark.parametrize(
    "attack", [{"name": "cheat", "how": "nan"}, {"name": "cheat", "how": "bright"}, {"name": "noise", "scale": 99}]
)
def test_invalid_images_are_errors_and_a_cell_of_errors_has_failed(client, campaign, plugins, attack):
    handle = client.run(campaign(plugins=plugins, attacks=[attack]))
    assert {row["outcome"] for row in attacked(handle.results(samples=True).to_pylist())} == {"error"}
    assert handle.status()["state"] == "failed"
    assert "not in [0, 1]" in client.cells(handle.id)[0]["error"]


def test_a_crashing_search_costs_only_its_own_sample(evaluate, plugins):
    whole, _ = evaluate(plugins=plugins, attacks=["noise"])
    doomed = attacked(whole)[0]["sample"]
    rows, found = evaluate(plugins=plugins, attacks=[{"name": "noise", "crash_on": doomed}])
    assert [row["sample"] for row, before in zip(rows, whole, strict=True) if row != before] == [doomed]
    assert (rows[doomed]["outcome"], found["noise", "none", "robust_accuracy"]["n"]) == ("error", 63)


@pytest.mark.parametrize("fault", ["return torch.where(odd[:, None], torch.nan, y)", "assert not odd.any(); return y"])
def test_a_models_nan_or_crash_is_neither_robustness_nor_success(evaluate, victim, fault):
    fragile = f"""
        class Fragile(nn.Sequential):
            def forward(self, x):
                y, odd = super().forward(x), x[:, 0, 0, 0] > 0.6
                {fault}
        def build():
            return Fragile(plain())
    """
    rows, found = evaluate(victims=[victim(fragile)])
    sound = [(row, before) for row, before in zip(rows, evaluate()[0], strict=True) if row["outcome"] != "error"]
    assert 5 < len(sound) < 60
    assert all((row["outcome"] == "skipped") == (before["outcome"] == "skipped") for row, before in sound)
    assert {row["outcome"] for row, _ in sound} == {"success", "failure", "skipped"}
    assert found["square", "none", "robust_accuracy"]["n"] == len(sound)


def test_a_random_model_is_judged_by_fresh_draws_and_reproducibly(evaluate, victim, plugins):
    flicker = """
        class Flicker(nn.Sequential):
            def forward(self, x):
                y = super().forward(x)
                return torch.where(torch.rand(len(x), 1) < 0.1, -y, y)
        def build():
            return Flicker(plain())
    """
    keys = {"plugins": plugins, "attacks": [{"name": "noise", "scale": 0}]}
    rows, found = evaluate(victims=[victim(flicker)], **keys)
    assert found["noise", "none", "ever_seen_rate"]["value"] == 1
    assert found["noise", "none", "control_rate"]["value"] == 1  # It has as many chances as the attack.
    assert found["noise", "none", "success_rate"]["value"] == 0
    assert evaluate(victims=[victim(flicker + "    # Another file, so another key.")], **keys)[0] == rows


def test_an_attack_that_asks_for_no_label_has_no_ever_seen_rate(evaluate):
    _, found = evaluate(attacks=["pgd"], defenses=["rnd"], threat={"eps": 0.1, "budget": 5, "draws": 3})
    assert found["pgd", "rnd", "success_rate"]["value"] > 0.5
    assert not {"ever_seen_rate", "control_rate"} & {metric for *_, metric in found}


@pytest.mark.slow
def test_streams_belong_to_samples_and_roles(evaluate, plugins):
    def bare(rows):
        return [{key: value for key, value in row.items() if key != "defense"} for row in rows]

    label_only = {"plugins": plugins, "attacks": ["noise"], "threat": {"eps": 0.1, "budget": 50}}
    assert bare(evaluate(**label_only, defenses=["sat"])[0]) == bare(evaluate(**label_only)[0])
    assert evaluate(**label_only, shard=5)[0] == evaluate(**label_only)[0] != evaluate(**label_only, seed=1)[0]


def sat(logits, **settings):
    row_seeds = np.arange(len(logits), dtype=np.uint64)
    return log_softmax(Sat(**settings).wrap(lambda *_: logits, None)(logits, row_seeds), axis=1)


def test_sats_formula():
    logits = np.log([[0.7, 0.2, 0.1]])
    assert np.exp(sat(logits, epsilon=2)) == pytest.approx(softmax([[1, 0.2 / 0.8, 0.1 / 0.9]], axis=1))
    assert np.exp(sat(logits, epsilon=2, sensitivity="global")) == pytest.approx(softmax([[0.7, 0.2, 0.1]], axis=1))


@pytest.mark.parametrize("high", [1, 1e-12])
def test_sat_never_changes_a_label(high):
    rng = np.random.default_rng(0)
    logits = (
        (rng.normal(size=(200_000, 5)) * 10.0 ** rng.integers(-9, 3, (200_000, 1))).astype(np.float32).astype(float)
    )
    assert (sat(logits, high=high).argmax(axis=1) == logits.argmax(axis=1)).all()


def test_the_scale_free_loss_cancels_sats_epsilon():
    scores, goals = torch.tensor(sat(np.tile([2.0, 1.5, -1.0, 0.0], (100, 1)))), torch.zeros(100, dtype=int)
    assert np.ptp(loss_of("margin", scores, goals, False).numpy()) > 0.1
    assert np.ptp(loss_of("scale-free", scores, goals, False).numpy()) < 1e-9


@pytest.mark.slow
def test_an_evicted_model_is_freed_at_once(campaign, victim, tmp_path):
    def alive():
        return sum(type(each) is Classifier or issubclass(type(each), fx.GraphModule) for each in gc.get_objects())

    client = Client(home=tmp_path, executor="inline", model_memory=1e-9)
    victims = [victim(f"# {n}\nnumber = {n}", label=str(n)) for n in range(3)]
    gc.collect()
    before = alive()
    gc.disable()
    try:
        client.run(campaign(victims=victims, threat={"eps": 0.04, "budget": 2}))
        assert 0 < alive() - before <= 3  # The last one's classifier, its fused copy and the trace that made it.
    finally:
        gc.enable()
