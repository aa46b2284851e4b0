import numpy as np
import pytest

from quintain.tasks.blackbox.steps.cost import ClassDistance

MASKED = """
class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = plain()
    def forward(self, x):
        return self.model((x * 255).round() / 255)
build = Masked
"""

TIMID = """
from quintain.tasks.blackbox.attacks.square import Square

class Timid(Square, name="timid"):
    def craft(self, meter, context):
        return super().craft(meter, context) if meter.threat.eps < 0.1 else [sample.image for sample in meter.samples]
"""


@pytest.fixture
def warnings(client, campaign):
    def run(**keys):
        cells = client.cells(client.run(campaign(**keys)).id)
        assert not any(cell["error"] for cell in cells)
        return [" ".join(cell["warnings"]) for cell in cells]

    return run


def test_masked_gradients_are_flagged(warnings, victim):
    assert warnings(attacks=["square", "pgd"]) == ["", "", ""]
    worst, square, pgd = warnings(victims=[victim(MASKED)], attacks=["square", "pgd"])
    assert "Black-box attacks beat the white-box" in worst and not square and "gradient of zero" in pgd


def test_success_that_falls_as_eps_grows_is_flagged(warnings, tmp_path):
    (tmp_path / "timid.py").write_text(TIMID)
    threat = {"eps": {"grid": [0.2, 0.04]}, "budget": 100}
    assert warnings(threat=threat) == ["", ""]
    small, large = warnings(threat=threat, attacks=["timid"], plugins=[str(tmp_path / "timid.py")])
    assert not small and "lower than at a smaller eps" in large


def test_the_worst_case_is_taken_sample_by_sample(evaluate):
    rows, found = evaluate(attacks=["square", "nes", "none"], threat={"eps": 0.04, "budget": 25})
    broken = {row["sample"] for row in rows if row["outcome"] == "success"}
    worst = found["worst-case", "none", "success_rate"]
    assert worst["value"] * worst["n"] == pytest.approx(len(broken)) and broken


def test_the_worst_case_states_the_largest_budget_of_its_attacks(client, campaign):
    attacks = ["nes", {"name": "square", "threat": {"budget": 30}}]
    handle = client.run(campaign(attacks=attacks, threat={"eps": 0.04, "budget": 25}))
    assert "worst case over 2 attacks (linf 0.04, 30 queries)" in client.verdicts(handle.id)[0]


def distance(labels, outputs):
    measure = ClassDistance()
    for label, output in zip(labels, outputs, strict=True):
        measure.add(label, output)
    return measure.metric()


def test_class_distance_of_a_model_that_is_right_and_sure():
    labels = np.arange(60) % 3
    found = distance(labels, np.eye(5)[labels])
    assert (found.low, found.value, found.high) == pytest.approx((2**0.5,) * 3) and found.n == 60
    assert distance([0, 0], np.eye(2)).value is None


def test_class_distances_interval_covers_the_truth():
    rng, labels = np.random.default_rng(0), np.arange(100) % 2
    found = [distance(labels, np.eye(2)[labels ^ (rng.random(100) < 0.2)]) for _ in range(200)]
    assert 0.9 < np.mean([each.low < 0.6 * 2**0.5 < each.high for each in found]) < 0.99


def test_a_counter_that_cannot_work_is_a_doubt(client, campaign):
    threat = {"eps": 0.04, "budget": 10, "access": "top-k", "top_k": 1}
    attacks = ["square", {"name": "square", "loss": "scale-free", "label": "counter"}]
    _, _, counter = client.cells(client.run(campaign(threat=threat, attacks=attacks, defenses=["sat"])).id)
    assert "the scores of two" in counter["doubts"][0]


@pytest.mark.slow
def test_a_defense_that_changes_no_label_is_in_doubt_where_only_an_attack_that_it_stops_did_better(client, campaign):
    weak = {"name": "square", "loss": "scale-free", "threat": {"budget": 5}, "label": "counter"}
    threat = {"eps": 0.04, "budget": 80, "access": "scores"}

    def doubts(*attacks):
        cells = client.cells(client.run(campaign(threat=threat, attacks=list(attacks), defenses=["none", "sat"])).id)
        return [cell["doubts"] or [] for cell in cells if cell["coordinates"]["attack"] == "worst-case"]

    bare, defended = doubts(weak, "square")
    assert not bare and "changes no label" in defended[0]
    assert doubts(weak, {"name": "rays"}) == [[], []]
