import numpy as np
import pytest

from quintain.core.errors import QuintainError

THREAT = {"eps": 0.04, "budget": 20}

# The toy model, for pixels that were scaled and shifted, with a bias that only such pixels outweigh.
RESCALED = """
class Rescaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = plain()
    def forward(self, x):
        x = {undo}
        return self.model(x) + 100 * (x.mean((1, 2, 3)) - 0.5).abs()[:, None].gt(0.05) * torch.eye(4)[0]
build = Rescaled
"""

BINARY = """
def build():
    model, linear = plain(), nn.Linear(192, {outputs})
    linear.weight.data = model[1].weight.data[2 - {outputs}:2] - model[1].weight.data[:1]
    linear.bias.data = model[1].bias.data[2 - {outputs}:2] - model[1].bias.data[:1]
    return nn.Sequential(nn.Flatten(), linear, {last})
"""


@pytest.fixture
def run(client, campaign):
    """Each sample's outcome and queries, and the first cell."""

    def run(entry=None, **keys):
        handle = client.run(campaign(**{"threat": THREAT, **({"victims": [entry]} if entry else {}), **keys}))
        rows = handle.results(samples=True).to_pylist()
        return [(row["outcome"], row["queries"]) for row in rows], client.cells(handle.id)[0]

    return run


@pytest.fixture
def two_classes(tmp_path):
    templates = np.random.default_rng(7).choice([-1.0, 1.0], (4, 3, 8, 8))
    labels = np.arange(16) % 2
    np.savez(
        tmp_path / "two.npz", x=0.5 + np.linspace(0.005, 0.05, 16)[:, None, None, None] * templates[labels], y=labels
    )
    return {"test": str(tmp_path / "two.npz")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("undo", "advice", "keys"),
    [("x / 255", "std: 1/255", {"std": "1/255"}), ("x / 2 + 0.5", "`mean` and `std`", {"mean": 0.5, "std": 0.5})],
)
def test_a_model_of_another_pixel_range_is_refused_and_the_advice_mends_it(run, victim, undo, advice, keys):
    source = RESCALED.format(undo=undo)
    assert advice in run(victim(source))[1]["error"]
    assert run(victim(source, **keys))[0] == run()[0]


def test_a_model_that_is_merely_poor_is_run_with_a_warning(run, victim):
    _, cell = run(victim("def build():\n    model = plain()\n    model[1].weight.data *= 0\n    return model"))
    assert cell["error"] is None and "no better than chance" in cell["warnings"][0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "warning"),
    [
        ("build = lambda: nn.Sequential(nn.Dropout(0.9), plain())", "training mode"),
        (
            "build = lambda: plain().insert(0, nn.Dropout(0.9))",
            "training mode",
        ),
        ("build = lambda: nn.Sequential(plain(), nn.Softmax(1))", "returns probabilities"),
    ],
)
def test_what_has_one_reading_is_mended(run, victim, source, warning):
    rows, cell = run(victim(source))
    assert rows == run()[0] and warning in cell["warnings"][0]


@pytest.mark.slow
@pytest.mark.parametrize("last", ["nn.Identity()", "nn.Sigmoid()"])
def test_one_output_is_the_score_of_class_one(run, victim, two_classes, last):
    keys = {"data": two_classes, "threat": {**THREAT, "budget": 100}}
    expected, _ = run(victim(BINARY.format(outputs=2, last="nn.Identity()")), **keys)
    rows, cell = run(victim(BINARY.format(outputs=1, last=last)), **keys)
    assert {outcome for outcome, _ in expected} == {"success", "failure"}
    # Many edits leave this model's loss as it was, so rounding decides which are kept, and with that the queries.
    assert [outcome for outcome, _ in rows] == [outcome for outcome, _ in expected]
    assert "one output" in cell["warnings"][-1]


def test_one_output_that_may_be_either_is_refused(run, victim, two_classes):
    _, cell = run(victim(BINARY.format(outputs=1, last="nn.Hardsigmoid()")), data=two_classes)
    assert "may be a logit or a probability" in cell["error"]


def test_labels_beyond_the_victims_outputs_are_refused(run, victim):
    _, cell = run(victim(BINARY.format(outputs=2, last="nn.Identity()")))
    assert "label 3, but the victim has only 2 classes" in cell["error"]


def test_grey_data_is_converted_for_a_colour_model(run, victim, tmp_path):
    np.savez(tmp_path / "grey.npz", x=np.full((4, 8, 8), 0.5), y=np.arange(4))
    entry = victim("build = lambda: nn.Sequential(nn.Conv2d(3, 3, 1), plain())")
    rows, _ = run(entry, data={"test": str(tmp_path / "grey.npz")})
    assert [outcome for outcome, _ in rows].count("skipped") == 3 and len(rows) == 4


@pytest.mark.parametrize(
    ("threat", "message"),
    [
        ({"eps": 8}, "Try 8/255"),
        ({"norm": "l2", "eps": 128}, "Try 128/255"),
        ({"norm": "l0", "eps": 0.5}, "whole number of pixels"),
        ({"eps": 0.1, "access": "label"}, "needs access to scores"),
    ],
)
def test_a_threat_that_cannot_be_meant_is_refused_at_planning(client, campaign, threat, message):
    with pytest.raises(QuintainError, match=message):
        client.plan(campaign(threat=threat, attacks=["nes"]))


def test_an_eps_divided_twice_is_pointed_out(client, campaign):
    assert "twice" in client.plan(campaign(threat={"eps": 8 / 255 / 255}))["notes"][0]


def test_a_target_equal_to_the_true_label_is_never_a_success(run, client, campaign, toy):
    rows, cell = run(threat={**THREAT, "target": 0})
    assert set(rows[::4]) == {("skipped", 0)} and "16 samples were skipped" in cell["warnings"][0]
    with pytest.raises(QuintainError, match="true label of every image"):
        client.plan(campaign(threat={**THREAT, "target": 0}, data={"test": str(toy / "test.parquet"), "limit": 1}))


def test_a_target_beyond_the_victims_outputs_is_refused(run):
    assert "class 4, but the victim has 4 classes" in run(threat={**THREAT, "target": 4})[1]["error"]
