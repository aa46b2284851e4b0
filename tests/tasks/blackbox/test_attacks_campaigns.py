"""Attacks as a campaign file reaches them: suites, prepared steps, ART and refusals."""

import pytest

from quintain.core.errors import QuintainError
from quintain.jobs.planning.catalogue import catalogue
from quintain.tasks.blackbox.attacks.suites import Standard
from quintain.tasks.blackbox.threat import Threat

COPY = {"name": "small-cnn", "width": 8, "epochs": 5, "threads": 1}


def broken(rows, attack):
    return {row["sample"] for row in rows if row["attack"] == attack and row["outcome"] == "success"}


@pytest.mark.parametrize(
    ("threat", "names"),
    [
        ({}, ["square", "nes", "rays", "pgd"]),
        ({"access": "scores", "norm": "l2", "target": "next"}, ["square", "simba", "hopskipjump"]),
        ({"access": "top-k"}, ["square", "nes", "rays"]),
        ({"access": "label", "target": "next"}, ["rays"]),
        ({"access": "label", "norm": "l2"}, ["hopskipjump"]),
        ({"norm": "l0", "eps": 2}, ["one-pixel"]),
    ],
)
def test_the_suite_fits_the_threat(threat, names):
    auto, *members = Standard().members(Threat(**{"eps": 0.1, **threat}))
    assert (auto.title, auto.access) == (
        "standard/auto",
        "scores" if "l0" in threat.values() else threat.get("access", "gradients"),
    )
    assert [(each.name, each.adaptive) for each in members] == [(n, flag) for n in names for flag in (False, True)]


def test_the_suite_gives_the_per_sample_worst_case(evaluate):
    threat = {"eps": 0.04, "budget": 100, "access": "scores"}
    rows, metrics = evaluate(attacks="standard", defenses=["sat"], threat=threat)
    union = {row["sample"] for row in rows if row["outcome"] == "success"}
    worst = metrics["worst-case", "sat", "success_rate"]
    assert worst["value"] == pytest.approx(len(union) / worst["n"])
    assert len(broken(rows, "standard/square-adaptive")) > len(broken(rows, "standard/square"))


def test_the_catalogue_shows_the_suite_and_hides_planned_fields():
    assert catalogue("standard")[0]["summary"].startswith("A suite")
    assert "trained" not in [setting["name"] for setting in catalogue("substitute")[0]["settings"]]


@pytest.mark.slow
def test_a_substitutes_training_queries_are_reported_apart(evaluate):
    base = {"name": "substitute", "architecture": COPY, "images": 50, "rounds": 2}
    rows, metrics = evaluate(attacks=[base, {**base, "answers": "label", "label": "hard"}], defenses=["none", "sat"])
    assert metrics["substitute", "none", "training_queries"]["value"] == 200
    assert {row["queries"] for row in rows} == {0}
    # SAT keeps the labels, so it cannot touch a copy that learns from nothing else.
    hard = [[r["outcome"] for r in rows if (r["attack"], r["defense"]) == ("hard", d)] for d in ("none", "sat")]
    assert hard[0] == hard[1]
    assert "success" in hard[0]


def test_targeted_label_attacks_start_from_the_test_data(evaluate, toy):
    attacks = ["hopskipjump", "rays", {"name": "nes", "partial": True}]
    data = {"test": str(toy / "test.parquet"), "limit": 16}
    rows, _ = evaluate(attacks=attacks, data=data, threat={"eps": 0.15, "budget": 600, "target": "next"})
    for name in ("hopskipjump", "rays", "nes"):
        assert len(broken(rows, name)) >= 12
    assert all(row["prediction"] == row["target"] for row in rows if row["outcome"] == "success")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SquareAttack", {"max_iter": 5000}),
        ("HopSkipJump", {"init_eval": 20}),
        ("SimBA", {"attack": "px", "epsilon": "1/25"}),
        ("AutoProjectedGradientDescent", {}),
    ],
)
def test_art_is_cut_off_at_the_budget(evaluate, toy, name, settings):
    data = {"test": str(toy / "test.parquet"), "limit": 12}
    attacks = [{"name": "art", "attack": name, "settings": settings}]
    rows, _ = evaluate(attacks=attacks, data=data, threat={"eps": 0.04, "budget": 90})
    assert {row["outcome"] for row in rows} - {"skipped"} == {"success", "failure"}
    assert {row["queries"] for row in rows if row["outcome"] == "failure"} == {90}
    assert all(row["distance"] <= 0.040001 for row in rows if row["outcome"] == "success")


@pytest.mark.parametrize(
    ("entry", "threat", "message"),
    [
        ("zoo", {"access": "top-k"}, "zoo needs access to scores"),
        ("fab-t", {"target": "next"}, "fab-t cannot aim"),
        ("one-pixel", {}, "works under l0"),
        ("standard", {"norm": "l0", "eps": 1, "access": "label"}, "No attack of the suite"),
        ({"name": "substitute", "architecture": "timm/resnet18"}, {}, "'timm' does not fit here. Choose from: alexnet"),
        ({"name": "art", "attack": "HopSkipJmp"}, {}, "Did you mean 'HopSkipJump'"),
        ({"name": "art", "attack": "HopSkipJump", "settings": {"max_itr": 1}}, {}, "Did you mean 'max_iter'"),
        ({"name": "art", "attack": "HopSkipJump", "settings": {"max_iter": -1}}, {}, "ART refused"),
        ({"name": "art", "attack": "SquareAttack", "settings": {"eps": 0.3}}, {}, "comes from the threat"),
        ({"name": "art", "attack": "FastGradientMethod"}, {"access": "scores"}, "needs access to gradients"),
    ],
)
def test_an_attack_that_cannot_run_is_refused(client, campaign, entry, threat, message):
    with pytest.raises(QuintainError, match=message):
        client.plan(campaign(attacks=[entry], threat={"eps": 0.04, **threat}))
