import json
import math

import pytest
from history_kit import cli, held, store

from quintain.core import metrics
from quintain.core.errors import QuintainError
from quintain.db import schema
from quintain.db.history import differences
from quintain.jobs import Client

PGD = ("pgd", "none")
MASKED = {"pgd": ["The gradients are masked."]}


@pytest.fixture
def past(tmp_path):
    return Client(home=tmp_path)


def gate(client, status, *options):
    return cli(client, "compare", "nightly~1", "nightly", "--fail-on-regression", *options, status=status)


def night(client, count, **keys):
    return store(client, {PGD: held(count)}, "nightly", **keys)


def test_the_baseline_is_the_last_accepted_run_and_the_first_passes(db_url, tmp_path):
    past = Client(home=tmp_path, db_url=db_url)
    for count, status in ((60, 0), (30, 1), (30, 1), (80, 0), (60, 1)):
        night(past, count)
        gate(past, status)
    cli(past, "accept", "nightly")
    gate(past, 1)
    night(past, 60)
    assert "The gate passes" in gate(past, 0).stderr


def test_runs_that_met_no_gate_are_judged_in_turn(past):
    night(past, 99, doubts=MASKED)
    good = night(past, 60)
    for count in (30, 30):
        night(past, count)
    assert f"A: {good}" in gate(past, 1).stderr


def test_a_figure_in_doubt_is_never_better_and_never_passes(past):
    night(past, 95, doubts=MASKED)
    assert "The gradients are masked" in gate(past, 1).stderr
    honest = night(past, 60)
    assert json.loads(gate(past, 0, "--json").stdout) == []
    masked = night(past, 95, doubts=MASKED)
    assert "better" not in gate(past, 1).output
    for a, b in ((honest, masked), (masked, honest)):
        assert past.compare(a, b)["verdict"].to_pylist() == ["unclear", "in doubt"]


def test_a_doubt_that_the_worst_case_has_overcome_stops_no_gate(past):
    results = {("worst-case", "sat"): held(50), ("pgd", "sat"): held(90), ("pgd-adaptive", "sat"): held(50)}
    store(past, results, "nightly", doubts=MASKED)
    gate(past, 0)
    store(past, {("pgd", "sat"): held(90)}, "nightly")
    assert "No adaptive attack" in gate(past, 1).stderr


def test_an_easier_test_passes_only_once_it_is_accepted(past):
    night(past, 60)
    night(past, 60, eps=1 / 255)
    assert "threat.eps went from 8/255 to 1/255" in gate(past, 1).stderr
    store(past, {("nes", "none"): held(60)}, "nightly")
    assert "B did not meet pgd" in gate(past, 1).stderr
    past.accept("nightly")
    store(past, {("nes", "none"): held(60)}, "nightly", eps=16 / 255)
    gate(past, 0)


def test_a_failed_run_passes_no_gate_and_is_no_baseline(past):
    night(past, 60)
    store(past, {PGD: held(60), ("nes", "rnd"): "it broke"}, "nightly")
    gate(past, 1)
    with pytest.raises(QuintainError, match="cannot be a baseline"):
        past.accept("nightly")


@pytest.mark.parametrize(("better", "worse_status", "other_status"), [("higher", 1, 0), ("lower", 0, 1), (None, 1, 1)])
def test_any_metric_can_be_gated_in_its_own_direction(past, better, worse_status, other_status):
    high, low = night(past, 60), night(past, 60)
    clean = schema.metrics.update().filter_by(metric="clean_accuracy")
    with past.database.write() as connection:
        connection.execute(clean.values(better=better))
        connection.execute(clean.filter_by(campaign_id=low).values(value=0.79, low=0.7, high=0.86))
    cli(past, "compare", high, low, "--fail-on-regression")
    cli(past, "compare", high, low, "--fail-on-regression", "--metric", "clean_accuracy", status=worse_status)
    cli(past, "compare", low, high, "--fail-on-regression", "--metric", "clean_accuracy", status=other_status)


def test_a_slight_fall_in_one_of_many_cells_is_no_regression_and_a_large_one_is(past):
    def run(first, cells):
        return store(past, {("pgd", "none", ("seed", i)): held(60 if i else first) for i in range(cells)})

    cli(past, "compare", run(60, 1), run(53, 1), "--fail-on-regression", status=1)
    cli(past, "compare", run(60, 20), run(53, 20), "--fail-on-regression")
    cli(past, "compare", run(60, 20), run(45, 20), "--fail-on-regression", status=1)


@pytest.mark.parametrize("cells", [1, 12, 120])
def test_equally_good_models_fail_the_gate_about_once_in_forty_however_many_cells(cells):
    n, chance = 30, 0
    for rose, fell in ((up, down) for down in range(n + 1) for up in range(min(down, n - down + 1))):
        same = n - rose - fell
        change = metrics.difference("", [0] * rose + [1] * fell + [0] * same, [1] * rose + [0] * (n - rose))
        if differences.clear_sign(change.dump() | {"paired": True}, tests=cells) < 0:
            chance += math.comb(n, same) * math.comb(n - same, fell) * 0.5**same * 0.25 ** (n - same)
    assert 0.01 < 1 - (1 - chance) ** cells < 0.026
