import functools

import numpy as np
import pytest
import torch
from scipy import ndimage, optimize
from torch import nn

import quintain
from quintain.core.errors import QuintainError
from quintain.tasks.blackbox.attacks.auto.evasion import NO_DETECTOR_GRADIENT
from quintain.tasks.blackbox.defenses.feature_squeezing import FeatureSqueezing, median_filter
from quintain.tasks.blackbox.harness.losses import loss_of
from quintain.tasks.blackbox.harness.rejection import with_rejection

EPS = 0.03
run = functools.partial(quintain.evaluate, eps=EPS, progress=False)


@pytest.fixture
def detector(model):
    """Linear, and alarmed by much of what pushes an image towards class 1 or 2."""
    linear = nn.Linear(192, 1)
    linear.weight.data = model[1].weight.data[1:3].sum(0, keepdim=True)
    linear.bias.data = -0.5 * linear.weight.data.sum(1) - 1.5
    return nn.Sequential(nn.Flatten(), linear).eval()


def with_reject(logits, score):
    return torch.cat([logits, logits.amax(1, keepdim=True) + score], 1)


@pytest.fixture(params=["detector", "reject class", "first class", "subclass"])
def guarded(request, model, detector):
    """The keywords for one system, in each way that it can be given."""

    class Alarm(quintain.DetectionDefense):
        def score(self, x, victim):
            return detector(x)[:, 0]

    return {
        "detector": {"model": model, "defenses": [{"name": "detector", "model": detector, "threshold": 0}]},
        "reject class": {"model": lambda x: with_reject(model(x), detector(x)), "reject": -1},
        "first class": {"model": lambda x: with_reject(model(x), detector(x)).roll(1, 1), "reject": 0},
        "subclass": {"model": model, "defenses": [Alarm(threshold=0)]},
    }[request.param]


@pytest.mark.slow
def test_a_rejected_example_is_no_success(guarded, model, detector, data):
    x, y = data
    result = run(x=x, y=y, attacks=["pgd", "square"], budget=60, **guarded)
    accepted = detector(x)[:, 0] <= 0
    assert 0 < result.clean_rejection_rate.value == pytest.approx(1 - accepted.double().mean().item())
    assert result.clean_accuracy.value == pytest.approx((accepted & (model(x).argmax(1) == y)).double().mean().item())
    for own in (result.select(attack=name) for name in ("pgd", "square")):
        success = np.array(own.samples["outcome"]) == "success"
        evades = (model(own.adversarial).argmax(1) != y) & (detector(own.adversarial)[:, 0] <= 0)
        assert success.any() and evades[success].all()


def can_evade(model, detector, image, label):
    """By linear programming: whether any accepted image in the ball gets another label."""
    (weight, bias), (alarm, offset) = (
        (each[1].weight.data.numpy(), each[1].bias.data.numpy()) for each in (model, detector)
    )
    bounds = [(value - EPS, value + EPS) for value in image.flatten().tolist()]
    for rival in set(range(4)) - {label}:
        found = optimize.linprog(weight[label] - weight[rival], alarm, -offset, bounds=bounds)
        if found.success and found.fun + bias[label] - bias[rival] < 0:
            return True
    return False


def exactly_robust(model, detector, data):
    clean = (model(data[0]).argmax(1) == data[1]) & (detector(data[0])[:, 0] <= 0)
    robust = [not can_evade(model, detector, image, int(label)) for image, label in zip(*data, strict=True)]
    return (clean & torch.tensor(robust)).double().mean().item()


@pytest.mark.slow
def test_auto_finds_the_exact_robust_accuracy_of_classifier_and_detector(guarded, model, detector, data):
    result = run(x=data[0], y=data[1], **guarded)
    assert result.robust_accuracy.value == pytest.approx(exactly_robust(model, detector, data))
    assert not any(result.samples["doubt"].to_pylist())


@pytest.fixture
def close_watch(model):
    """Images of class 0 with a grey first channel, and a linear detector of what plain attacks do to it."""
    weight, watched = model[1].weight.data, torch.arange(192) < 64
    x = 0.5 + torch.linspace(0.01, 0.06, 12)[:, None] * weight[0].sign() * ~watched
    linear = nn.Linear(192, 1)
    linear.weight.data = -(weight[0] * watched)[None]
    linear.bias.data = -0.5 * linear.weight.data.sum(1) - 0.01
    return nn.Sequential(nn.Flatten(), linear), (x.view(12, 3, 8, 8), torch.zeros(12).long())


@pytest.mark.parametrize(("attack", "hidden"), [("auto", False), ("auto", True), ("orthogonal-pgd", False)])
def test_an_attack_on_both_evades_where_pgd_is_caught(model, close_watch, attack, hidden):
    detector, data = close_watch
    shown = torch.no_grad()(lambda x: detector(x)) if hidden else detector
    result = run(model, *data, attacks=["pgd", attack], defenses=[{"name": "detector", "model": shown, "threshold": 0}])
    oblivious, adaptive = (result.select(attack=name).robust_accuracy.value for name in ("pgd", attack))
    assert oblivious > adaptive == pytest.approx(exactly_robust(model, detector, data))


def test_auto_evades_a_detector_behind_noise(model, close_watch):
    detector, data = close_watch[0], [each[1:3] for each in close_watch[1]]
    chain = [{"name": "rnd", "sigma": 0.002}, {"name": "detector", "model": detector, "threshold": 0}]
    result = run(model, *data, defenses=[chain], budget=1000)
    assert result.robust_accuracy.value == exactly_robust(model, detector, data) == 0


@pytest.mark.parametrize(("goal", "targeted"), [(0, False), (1, True)])
def test_a_margin_falls_all_the_way_through_the_boundary_and_out_of_rejection(goal, targeted):
    outputs = torch.tensor([[2, 0, -9, 5], [1, 0, -9, 9], [0, 5, -9, 20], [0, 3, -9, 5], [0, 3, -9, 2]]).double()
    goals = torch.full((5, 1), goal)
    shown = with_rejection(outputs.log_softmax(1)[:, :3], goals, targeted)
    assert loss_of("margin", shown, goals[:, 0], targeted).tolist() == pytest.approx([2, 1, -1 / 16, -1 / 3, -3], 1e-5)


def test_a_detector_outside_torch_is_a_doubt(model, data):
    class Unseen(quintain.DetectionDefense):
        def score(self, images, victim):
            return np.abs(images.detach().numpy()[:, None] - data[0].numpy()).max((2, 3, 4)).min(1)

    result = run(model, data[0][:4], data[1][:4], defenses=[Unseen(threshold=0)], budget=300, eps=0.1)
    assert NO_DETECTOR_GRADIENT in set(result.samples["doubt"].to_pylist())


def test_a_rejection_is_no_wrong_label_for_a_targeted_attack(model, data):
    x, y = data

    class Unseen(quintain.DetectionDefense):
        def score(self, images, victim):
            return torch.cdist(images.flatten(1), x.flatten(1), p=torch.inf).amin(1)

    result = run(model, x, y, attacks=["pgd"], defenses=[Unseen(threshold=0)], target="next", budget=20)
    assert result.robust_accuracy.value == result.clean_accuracy.value > 0.5


def test_a_function_on_logits_may_add_a_column_that_rejects(model, data):
    def unsure(logits):
        return with_reject(logits, 0.6 - logits.softmax(1).amax(1, keepdim=True))

    result = run(
        model, *data, attacks=["square"], defenses=[{"name": "on-logits", "call": unsure}], eps=0.15, budget=100
    )
    sure = model(result.adversarial).softmax(1).amax(1) >= 0.6
    success = np.array(result.samples["outcome"]) == "success"
    assert result.clean_rejection_rate.value > 0 and success.any() and sure[success].all()


def test_the_threshold_comes_from_validation_images_at_the_wanted_rate(model, detector, data):
    x = torch.rand(199, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    defenses = [{"name": "detector", "model": detector, "false_alarms": 0.1}]
    result = run(model, *data, attacks=["square"], defenses=defenses, validation=(x, torch.zeros(199).long()), budget=1)
    assert result.rejection_threshold.value == pytest.approx(detector(x).flatten().sort().values[179].item(), abs=1e-5)
    with pytest.raises(QuintainError, match="needs at least 9 clean images"):
        run(model, *data, attacks=["square"], defenses=defenses)


def test_without_validation_images_the_threshold_is_set_on_those_not_attacked(evaluate, campaign):
    data = {"test": campaign()["data"]["train"], "limit": 200}
    defenses = [{"name": "feature-squeezing", "false_alarms": 0.2}]
    rate = evaluate(data=data, attacks=["none"], defenses=defenses)[1][
        "none", "feature-squeezing", "clean_rejection_rate"
    ]
    assert rate["low"] < 0.2 < rate["high"]


def test_a_detector_that_fails_is_an_error_and_no_robustness(model, data):
    class Broken(quintain.DetectionDefense):
        def score(self, x, victim):
            return torch.where(x[:, 0, 0, 0] > 0.5, torch.nan, 0)

    result = run(model, *data, attacks=["square"], defenses=[Broken(threshold=1)], budget=2)
    assert (np.array(result.samples["outcome"]) == "error")[data[0][:, 0, 0, 0] > 0.5].all()


@pytest.mark.parametrize("side", [2, 3, 4])
def test_the_median_filter_is_scipys(data, side):
    assert np.array_equal(median_filter(data[0], side), ndimage.median_filter(data[0], (1, 1, side, side)))


def test_feature_squeezing_scores_the_largest_change_in_probabilities(model, data):
    x = data[0]
    squeezed = (x * 7).round() / 7, torch.tensor(ndimage.median_filter(x, (1, 1, 2, 2)))
    changes = [(model(each).softmax(1) - model(x).softmax(1)).abs().sum(1) for each in squeezed]
    torch.testing.assert_close(FeatureSqueezing(bits=3).score(x, model), torch.maximum(*changes))
