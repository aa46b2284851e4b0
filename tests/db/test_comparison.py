import json

import pytest
from history_kit import cli, held, store

from quintain.core.errors import QuintainError
from quintain.db import schema
from quintain.jobs import Client

NES = ("nes-adaptive", "sat")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def past(tmp_path):
    return Client(home=tmp_path)


def headline(table):
    return [row for row in table.to_pylist() if row["metric"] == "robust_accuracy"]


def test_pairing_finds_a_fall_that_the_two_intervals_would_hide(db_url, tmp_path):
    past = Client(home=tmp_path, db_url=db_url)
    store(past, {NES: held(60)}, "nightly", victim="monday")
    store(past, {NES: held(50)}, "nightly", victim="friday")
    [row] = headline(past.compare("nightly~1", "nightly"))
    # Bonett and Price, by hand: 10 pairs fell and none rose, so -10/102 ± 1.96 √((12/102 - (10/102)²) / 102).
    assert (row["low"], row["value"], row["high"]) == pytest.approx((-0.16183, -0.1, -0.03425), abs=1e-4)
    assert (row["victim"], row["a"], row["b"], row["n"], row["verdict"]) == ("monday → friday", 0.6, 0.5, 100, "worse")
    with pytest.raises(QuintainError, match=r"earliest that finished is \w+~1"):
        past.compare("nightly~2", "nightly")


def test_a_regression_is_a_non_zero_exit_only_when_asked_and_beyond_the_tolerance(past):
    a, b = (store(past, {NES: held(count), ("pgd", "sat"): held(9)}) for count in (60, 50))
    assert "clearly worse in 1 of 2" in cli(past, "compare", a, b).stderr
    cli(past, "compare", a, b, "--fail-on-regression", status=1)
    cli(past, "compare", a, b, "--fail-on-regression", "--tolerance", 0.05)
    cli(past, "compare", b, a, "--fail-on-regression")
    cli(past, "compare", a, a, "--fail-on-regression")
    shown = cli(past, "compare", a, b, "--fail-on-regression", "--metric", "clean_accuracy", "--json", status=1)
    assert {row["metric"] for row in json.loads(shown.stdout)} == {"clean_accuracy"}


@pytest.mark.parametrize("fate", ["it broke", None])
def test_a_missing_result_never_passes_for_no_regression(past, fate):
    a, b = (store(past, {NES: held(60), ("pgd", "sat"): scores}) for scores in (held(9), fate))
    assert "B has no result for 1 of the 2" in cli(past, "compare", a, b, "--fail-on-regression", status=1).stderr


def test_another_threat_is_warned_of_and_still_paired(past):
    a, b = store(past, {NES: held(60)}), store(past, {NES: held(50)}, eps=16 / 255)
    with pytest.warns(UserWarning, match="threat.eps 8/255 → 16/255"):
        assert headline(past.compare(a, b))[0]["paired"]


def test_other_data_is_warned_of_and_not_paired(past):
    a = store(past, {NES: held(56, 70)})
    moved, other = (
        store(past, {NES: held(48, 80)}, data={"test": {"manifest": digit * 64, "origin": "/moved"}, "limit": 100})
        for digit in "ab"
    )
    with pytest.warns(UserWarning, match="Only the 70 samples"):
        assert headline(past.compare(a, moved))[0]["b"] == 48 / 70, "the same files, wherever they lie"
    with pytest.warns(UserWarning, match="The data differ: data.test"):
        [row] = headline(past.compare(other, a))
    # Newcombe (1998), table II, method 10: 56/70 against 48/80.
    assert not row["paired"] and (row["low"], row["high"]) == pytest.approx((0.0524, 0.3339), abs=1e-4)


def test_a_sweep_is_matched_at_the_other_campaigns_setting(past):
    swept = store(past, {(*NES, ("eps", steps / 255)): held(steps) for steps in (4, 8, 16)})
    with pytest.warns(UserWarning, match="Only in A"):
        [row] = headline(past.compare(swept, store(past, {NES: held(50)})))
    assert (row["eps"], row["a"]) == (8 / 255, 0.08)


def test_samples_that_are_not_independent_widen_the_interval(past):
    a, b = (store(past, {NES: held(count)}) for count in (60, 50))
    m = schema.metrics.c
    with past.database.write() as connection:
        connection.execute(schema.metrics.update().values(low=2 * m.low - m.value, high=2 * m.high - m.value))
    [row] = headline(past.compare(a, b))
    assert (row["low"], row["high"], row["verdict"]) == pytest.approx((-0.22366, 0.0315, "unclear"), abs=1e-4)


def test_cells_of_one_campaign(past):
    one = store(
        past, {("nes-adaptive", "none"): held(5), ("pgd", "none"): held(1), NES: held(60), ("pgd", "sat"): held(2)}
    )
    rows = headline(past.compare(one, one, "defense=none", ["defense=sat"]))
    assert [(row["attack"], row["verdict"]) for row in rows] == [("nes-adaptive", "better"), ("pgd", "unclear")]
    with pytest.raises(QuintainError, match="no cell at the same coordinates"):
        past.compare(one, store(past, {("zoo", "aaa"): held(1), ("zoo", "jpeg"): held(1)}))
