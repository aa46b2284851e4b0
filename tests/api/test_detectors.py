import functools

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch import nn

import quintain
from quintain.core.errors import QuintainError
from quintain.tasks.blackbox.defenses.feature_squeezing import FeatureSqueezing, median_filter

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


@pytest.mark.parametrize("attack", ["pgd", "square"])
def test_a_rejected_example_is_no_success(guarded, model, detector, data, attack):
    x, y = data
    result = run(x=x, y=y, attacks=[attack], budget=60, **guarded)
    accepted = detector(x)[:, 0] <= 0
    assert 0 < result.clean_rejection_rate.value == pytest.approx(1 - accepted.double().mean().item())
    assert result.clean_accuracy.value == pytest.approx((accepted & (model(x).argmax(1) == y)).double().mean().item())
    success = np.array(result.samples["outcome"]) == "success"
    evades = (model(result.adversarial).argmax(1) != y) & (detector(result.adversarial)[:, 0] <= 0)
    assert success.any() and evades[success].all()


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

    result = run(model, *data, attacks=["square"], defenses=[{"name": "on-logits", "call": unsure}], eps=0.08)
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
