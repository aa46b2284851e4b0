"""`auto` and the gradient attacks on the sandbox's linear victim, whose true robustness is known exactly."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scipy import optimize
from simulated_gpu import Gpu
from torch import nn

from quintain.core.errors import QuintainError
from quintain.tasks.blackbox.attack import Attack
from quintain.tasks.blackbox.attacks.auto import white_box
from quintain.tasks.blackbox.attacks.gradient import fab, loop
from quintain.tasks.blackbox.attacks.gradient.apgd import checkpoints
from quintain.tasks.blackbox.attacks.gradient.fab import to_hyperplane
from quintain.tasks.blackbox.attacks.gradient.loop import logits_at
from quintain.tasks.blackbox.defenses.function import Behaviour
from quintain.tasks.blackbox.harness.gradients import GradientMeter
from quintain.tasks.blackbox.harness.judge import Judge
from quintain.tasks.blackbox.harness.meter import Meter
from quintain.tasks.blackbox.harness.system import Findings, System
from quintain.tasks.blackbox.sandbox import CLASSES, IMAGES, Linear, Sandbox, dataset, weights
from quintain.tasks.blackbox.threat import Threat
from quintain.tasks.images.defense import Defense

pytestmark = pytest.mark.slow

EPS = {"linf": 0.02, "l2": 0.25}


def folded(model, x):
    zigzag = x
    for _ in range(14):
        zigzag = (2 * zigzag - 1).abs()
    return model(x + 2e-4 * zigzag)


def out_of_sight(model, x):
    pixels = x.detach().numpy()
    with ThreadPoolExecutor(1) as pool:
        return torch.from_numpy(pool.submit(lambda: model(torch.from_numpy(pixels)).numpy()).result())


def anti_adversary(model, x):
    label = model(x).argmax(1)
    return model(x + 0.05 * torch.tensor(weights())[label].sign())


MASKS = {
    "anti-adversary": anti_adversary,
    "selecting": lambda model, x: model(x * (x > 0.001)),
    "shared draw": lambda model, x: model(x + 0.05 * torch.randn(x.shape[1:])),
    "saturated": lambda model, x: 1000 * model(x),
    "frozen": lambda model, x: model(x.detach()),
    "one-hot": lambda model, x: (1e6 * model(x)).softmax(1),
    "decoy": lambda model, x: model(x.detach()) + (model(x.flip(3)) - model(x.flip(3)).detach()),
    "folded": folded,
    "noisy": lambda model, x: model(x + 0.002 * torch.randn_like(x)),
    "numpy": lambda model, x: model(torch.from_numpy(x.numpy().copy())),
    "out of sight": out_of_sight,
}


class Masked(Linear, name="test.masked"):
    mask: str

    def build(self, context):
        module = nn.Module()
        module.inner = super().build(context)
        module.forward = functools.partial(MASKS[self.mask], module.inner)
        return module


@functools.cache
def least_distances(norm, targeted=False):
    """Each image's distance to the nearest valid image of another class or, for L∞ only, of the next class."""
    pixels, labels = dataset()
    flat, found = weights().reshape(CLASSES, -1).astype(float), []
    for x, label in zip(pixels[:IMAGES].reshape(IMAGES, -1) / 255, labels, strict=False):
        if targeted:
            rows, eye = np.delete(flat - flat[(label + 1) % CLASSES], (label + 1) % CLASSES, 0), np.eye(len(x))
            bounds = np.block([[rows, np.zeros((3, 1))], [np.vstack([eye, -eye]), -np.ones((2 * len(x), 1))]])
            limits, box = np.r_[-rows @ (x - 0.5), np.zeros(2 * len(x))], [*zip(-x, 1 - x, strict=True), (0, 1)]
            found.append(optimize.linprog(np.r_[np.zeros(len(x)), 1], bounds, limits, bounds=box).fun)
        else:
            found.append(min(to_plane(x, w, w @ (x - 0.5), norm) for w in np.delete(flat[label] - flat, label, 0)))
    return np.array(found)


def to_plane(x, w, lead, norm):
    def step(scale):
        return np.clip(x - scale * (np.sign(w) if norm == "linf" else w), 0, 1) - x

    return np.linalg.norm(step(optimize.brentq(lambda s: lead + w @ step(s), 0, 9)), np.inf if norm == "linf" else 2)


def run(attack, mask=None, defense="none", owners=range(IMAGES), sandbox=None, **threat):
    """The meter after an attack, with `broken`: the judge's verdict on each image."""
    threat = Threat(**{"eps": EPS[threat.get("norm", "linf")], **threat})
    [attack], defense, sandbox = Attack.parse(attack).members(threat), Defense.parse(defense), sandbox or Sandbox()
    attack = defense.adapt(attack) if attack.adaptive else attack
    threat = attack.own_threat(threat)
    findings = Findings(classes=CLASSES, output="logits", random=mask in ("noisy", "shared draw"))
    system = System(sandbox, Masked(mask=mask) if mask else Linear(), findings, defense)
    samples = [sandbox.meter(threat, "label").samples[owner] for owner in owners]
    meter = Meter(system, samples, threat, attack.access, 0)
    found = attack.craft(meter, sandbox)
    meter.examples = [sample.image if x is None else x for sample, x in zip(samples, found, strict=True)]
    meter.broken = np.array([each.fooled for each in Judge(system, threat, 0).ask(samples, meter.examples, "judge")])
    return meter


@pytest.mark.parametrize("norm", EPS)
@pytest.mark.parametrize("attack", ["auto", "apgd-t", "fab-t", "fmn"])
def test_it_breaks_exactly_the_images_that_can_be_broken(attack, norm):
    breakable = least_distances(norm) < EPS[norm]
    meter = run(attack, norm=norm)
    assert 5 < breakable.sum() < 15
    assert meter.broken.tolist() == breakable.tolist()
    assert not meter.doubts and not meter.notes


def test_auto_reaches_every_target_that_is_clearly_in_reach():
    least, broken = least_distances("linf", targeted=True), run("auto", target="next").broken
    assert broken[least < 0.98 * EPS["linf"]].all() and not broken[least > EPS["linf"]].any()


def test_auto_spends_little_on_an_easy_image_or_a_hopeless_one_and_names_the_stage():
    meter = run("auto")
    assert meter.queries[0] <= 3 and meter.stages[0] == "first steps"
    assert meter.queries[-1] < 50


@pytest.mark.parametrize(("mask", "access"), [(None, "gradients"), ("folded", "gradients"), (None, "scores")])
def test_an_image_fares_the_same_whatever_its_neighbours(mask, access):
    together, apart = (run("auto", mask, owners=own, access=access, budget=900) for own in (range(IMAGES), [7, 9]))
    assert together.queries[[7, 9]].tolist() == apart.queries.tolist()
    assert np.allclose([together.examples[7], together.examples[9]], apart.examples, atol=1e-6)


@pytest.mark.parametrize(
    ("mask", "finding"),
    [
        ("saturated", "saturated"),
        ("frozen", "straight-through"),
        ("one-hot", "straight-through"),
        ("decoy", "straight-through"),
        ("anti-adversary", "straight-through"),
        ("folded", "neighbourhood"),
        ("noisy", "random"),
    ],
)
def test_auto_gets_through_a_mask_and_says_how(mask, finding):
    meter, least = run("auto", mask), least_distances("linf")
    assert meter.broken[least < 0.95 * EPS["linf"]].all()
    assert finding in meter.notes[IMAGES - 1]
    assert not meter.doubts and not meter.flat
    assert mask == "noisy" or run("pgd", mask).broken.sum() < meter.broken.sum()


def test_every_class_gets_a_long_run_where_the_logits_may_jump():
    plain, selecting = (run("auto", mask, owners=[IMAGES - 1]).queries[0] for mask in (None, "selecting"))
    assert selecting == plain + (CLASSES - 1) * 101


def test_draws_are_independent_although_the_model_draws_once_for_a_batch():
    meter = run("none", "shared draw", access="gradients")
    meter = Meter(meter.system, meter.samples, meter.threat, "gradients", 0)
    one, many = (GradientMeter(meter, meter.system.differentiable(True), draws) for draws in (1, 16))
    spread = [np.std([logits_at(each, np.array([0]), meter.images[:1]) for _ in range(20)], 0) for each in (one, many)]
    assert spread[1].mean() < spread[0].mean() / 2.5


@pytest.mark.parametrize("mask", ["numpy", "out of sight"])
def test_what_leaves_torch_is_still_attacked_and_in_doubt(mask):
    meter = run("auto", mask, budget=1500)
    assert meter.broken[least_distances("linf") < 0.8 * EPS["linf"]].all()
    assert set(np.flatnonzero(~meter.broken)) <= meter.doubts.keys()


class Rounding(Defense):
    """Rounds the image, and offers no stand-in."""

    def defend(self, victim, context):
        return lambda x, seeds: victim((x * 255).round() / 255, seeds)


def test_a_defense_without_a_stand_in_is_differentiated_as_it_is():
    meter = run("auto", defense=Rounding.model_construct())
    assert meter.broken[least_distances("linf") < 0.95 * EPS["linf"]].all()
    assert not meter.doubts


@pytest.mark.parametrize(
    ("defense", "threat", "finding", "by_hand"),
    [
        ("sat", {"access": "scores"}, "scale-free", {"name": "square", "adaptive": True}),
        ("sat", {"access": "top-k", "top_k": 3}, "scale-free", {"name": "square", "adaptive": True}),
        ("sat", {"access": "top-k"}, "labels were attacked", "rays"),
        ({"name": "aaa", "iterations": 30}, {"access": "scores"}, "labels were attacked", "rays"),
        ("rnd", {"access": "scores"}, "drowned", {"name": "nes", "adaptive": True}),
    ],
)
def test_auto_finds_the_counter_to_a_defense_from_its_answers(defense, threat, finding, by_hand):
    threat = {"eps": 0.03, "budget": 400, **threat}
    meter = run("auto", defense=defense, **threat)
    assert sum(finding in note for note in meter.notes.values()) >= IMAGES // 2
    assert meter.broken.sum() >= run(by_hand, defense=defense, **threat).broken.sum() - 1 > 3


@pytest.mark.parametrize("budget", [50, 150])
@pytest.mark.parametrize("shown", [{"access": "scores"}, {"access": "top-k", "top_k": 2}], ids=["scores", "top-2"])
def test_auto_cancels_sat_at_any_budget_that_it_does_not_doubt(budget, shown):
    bare, defended = (run("auto", defense=defense, eps=0.05, budget=budget, **shown) for defense in ("none", "sat"))
    assert defended.broken.sum() >= bare.broken.sum() - 1 > 3
    assert not bare.doubts and not defended.doubts


@pytest.mark.parametrize(
    ("defense", "threat", "doubt"),
    [
        ("sat", {"access": "scores", "budget": 12}, "too small"),
        ({"name": "aaa", "iterations": 30}, {"access": "scores", "budget": 20}, "too small"),
        ({"name": "aaa", "iterations": 30}, {"access": "scores", "budget": 60}, "disguised"),
        ("sat", {"access": "top-k", "budget": 60}, "disguised"),
    ],
)
def test_scores_that_auto_did_not_see_through_are_a_doubt(defense, threat, doubt):
    meter = run("auto", defense=defense, **threat)
    held = np.flatnonzero(~meter.broken)
    assert sum(doubt in meter.doubts.get(owner, "") for owner in held) >= 0.8 * len(held) > 8


def test_with_a_few_queries_for_each_value_scores_do_what_gradients_do():
    meter, least = run("auto", access="scores", budget=750), least_distances("linf")
    assert meter.broken[least < 0.98 * EPS["linf"]].all()
    assert "every class" in {meter.stages[owner] for owner in np.flatnonzero(meter.broken)}


def test_a_steady_gradient_that_gains_little_is_checked_by_labels_where_the_scores_mislead(monkeypatch):
    monkeypatch.setattr(white_box, "_ABOVE_CHANCE", np.inf)
    meter = run("auto", defense={"name": "aaa", "iterations": 30}, owners=range(16, IMAGES), budget=150)
    assert not meter.broken.any() and "labels were attacked" in meter.notes[3]
    assert not meter.doubts


def test_a_function_on_logits_is_seen_to_keep_labels_or_not():
    logits = torch.tensor(np.random.default_rng(0).normal(size=(8, 5)))
    functions = (lambda z: z * torch.rand(len(z), 1), torch.round, lambda z: z + torch.randn_like(z), torch.neg)
    assert [Behaviour.of(function, logits).keeps_top for function in functions] == [True, True, False, False]


def test_adaptive_counters_sat_under_top_k():
    threat = {"defense": "sat", "eps": 0.04, "budget": 400, "access": "top-k", "top_k": 3}
    plain, adaptive = (run({"name": "nes", "adaptive": flag}, **threat).broken.sum() for flag in (False, True))
    assert adaptive >= plain + 4


@pytest.mark.parametrize("norm", EPS)
def test_fmn_finds_the_least_distance_beyond_the_radius_too(norm):
    assert run("fmn", norm=norm).nearest == pytest.approx(least_distances(norm), rel=0.02)


@pytest.mark.parametrize("norm", EPS)
def test_fabs_projection_is_the_nearest_valid_point_of_the_plane(norm):
    rng = np.random.default_rng(0)
    x, w = rng.uniform(-0.2, 1.2, (3, 300)).clip(0, 1), rng.normal(size=(3, 300))
    leads = np.array([2.0, -9, 20])
    delta = to_hyperplane(torch.tensor(x), torch.tensor(w), torch.tensor(leads[:, None]), norm).numpy()
    assert (w * delta).sum(1) == pytest.approx(-leads, rel=1e-4)
    assert (x + delta).min() >= 0 and (x + delta).max() <= 1
    least = [to_plane(x[row], w[row] * np.sign(lead), abs(lead), norm) for row, lead in enumerate(leads)]
    assert np.linalg.norm(delta, np.inf if norm == "linf" else 2, axis=1) == pytest.approx(least, rel=1e-3)


@pytest.mark.parametrize("share", [0.9, 0.999, 1.5])
def test_fabs_projection_holds_for_a_gradient_that_spans_many_orders_of_magnitude(share):
    w = np.geomspace(1, 1e-5, 400)
    x = torch.full((1, 400), 0.5)
    lead = share * w.sum() / 2
    delta = to_hyperplane(x, torch.tensor(w[None]).float(), torch.tensor([[lead]]).float(), "l2")[0].numpy()
    exact = optimize.brentq(lambda s: w @ np.minimum(s * w, 0.5) - lead, 0, 1e5) if share < 1 else 1e5
    assert np.linalg.norm(delta) == pytest.approx(np.linalg.norm(np.minimum(exact * w, 0.5)), rel=0.01)


def test_fab_steps_back_from_a_crossing_too_slight_to_count_as_a_success(monkeypatch):
    monkeypatch.setattr(loop, "_CLEARANCE", 100)
    points, advance = [], fab._Steps.advance
    monkeypatch.setattr(fab._Steps, "advance", lambda self, *given: (advance(self, *given), points.append(self.x)))
    meter = run({"name": "fab-t", "steps": 1, "classes": 1}, owners=[IMAGES - 1], norm="l2")
    crossed, back = ((x - meter.images).norm().item() for x in points)
    assert back == pytest.approx(0.9 * crossed, rel=1e-4)


def test_apgds_checkpoints_are_the_papers():
    assert list(checkpoints(100)) == [22, 41, 57, 70, 80, 87, 93, 99]


def test_autoattack_spends_its_whole_protocol_on_an_image_that_stands():
    standard, random = (run("autoattack", defense=defense, owners=[0, IMAGES - 1]) for defense in ("none", "rnd"))
    assert standard.broken.tolist() == random.broken.tolist() == [True, False]
    assert standard.queries[1] == 101 + (1 + 3 * 101) + (1 + 3 * 200) + 5000
    assert random.queries[1] == 2 * 101 * 20


def test_a_budget_that_cuts_autoattack_short_is_refused(client, campaign):
    with pytest.raises(QuintainError, match="would cut it short"):
        client.plan(campaign(attacks=["autoattack"]))


def test_a_campaign_without_attacks_runs_auto_with_its_own_effort(client, campaign):
    file = campaign(threat={"eps": 0.04}, defenses=["none", "sat"])
    del file["attacks"]
    handle = client.run(file)
    cells, rows = client.cells(handle.id), handle.results(samples=True).to_pylist()
    assert [(cell["attack"], cell["knowledge"]) for cell in handle.results().to_pylist()][-1] == ("auto", "adaptive")
    assert [(cell["params"]["threat"]["budget"], cell["doubts"] or []) for cell in cells] == [(100_000, [])] * 2
    assert all((row["stage"] is not None) == (row["outcome"] == "success") for row in rows)
    assert client.cells(client.run(campaign(attacks=["auto"])).id)[0]["params"]["threat"]["budget"] == 200


def test_fmns_curve_is_robust_accuracy_at_every_radius(evaluate):
    rows, found = evaluate(attacks=["fmn"], threat={"eps": 0.04})
    least = [row["distance"] for row in rows if row["outcome"] != "skipped"]
    assert found["fmn", "none", "median_distance"]["value"] == np.median(least)
    at_another = evaluate(attacks=["auto"], threat={"eps": 0.06})[1]["auto", "none", "robust_accuracy"]["value"]
    assert sum(distance > 0.06 for distance in least) / len(rows) == pytest.approx(at_another, abs=1.01 / len(rows))


@pytest.mark.parametrize("name", ["pgd", "apgd-ce", "apgd-t", "fab-t", "fmn"])
def test_on_a_gpu_a_step_waits_once_and_takes_as_many_operations_whatever_the_batch(name):
    class Counting(Gpu):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.counts["operations"] += 1
            return super().__torch_function__(func, types, args, kwargs)

    def counts(steps, owners):
        sandbox = Sandbox()
        sandbox.device, sandbox._models = "cuda", {}
        with Counting().present() as gpu:
            run({"name": name, "steps": steps}, owners=owners, sandbox=sandbox, eps=1e-4)
        return gpu.counts

    few, many = (counts(12, owners) - counts(8, owners) for owners in (range(18, 20), range(4, 20)))
    assert few["read"] == many["read"] == (8 if name == "fab-t" else 4)
    assert not many["upload"]
    assert many["operations"] == pytest.approx(few["operations"], rel=0.1)


def test_autos_own_effort_is_not_spent_on_a_control(evaluate):
    rows, found = evaluate(attacks=["auto"], defenses=["rnd"], threat={"eps": 0.04})
    assert found["auto", "rnd", "success_rate"]["value"] > 0.2
    assert {row["control"] for row in rows} == {None}
