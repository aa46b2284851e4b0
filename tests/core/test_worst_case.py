"""One worst case, wherever it is shown."""

from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from quintain.core.steps import Ref
from quintain.core.summary import Summary
from quintain.db import results
from quintain.db.history import records, verdicts
from quintain.db.history.leaderboard import leaderboard
from quintain.db.schema import campaigns
from quintain.jobs.search import measuring
from quintain.jobs.search.spec import Measure
from quintain.tasks.querying.review import AttackRows
from quintain.tasks.retrieval.summary import SAMPLES, WorstCase

FAMILY = Path(__file__).parents[1] / "scripted_family.py"


def run(client, *attacks):
    """Each attack is its letters, or those with a radius of its own. The model gets the first sample wrong."""
    pairs = [(each, None) if isinstance(each, str) else each for each in attacks]
    listed = [
        {"name": "script", "label": f"a{i}", "letters": f"-{letters}", "eps": eps}
        for i, (letters, eps) in enumerate(pairs)
    ]
    return client.run({"family": "scripted", "plugins": [str(FAMILY)], "attacks": listed}).id


def figures(client, campaign, baseline):
    """Robust accuracy and n under the campaign's threat, from each user of the rule."""
    found = records.records(client.database, campaigns.c.id == campaign)
    scores = results.scores(client.database, client.artifacts, campaign)
    cells = [{**cell, "scores": scores.get(cell["summary_key"], {})} for cell in client.cells(campaign)]
    rows = {row["attack"]: row for row in client.results(campaign).to_pylist() if row["metric"] == "robust_accuracy"}
    [board] = [each for each in leaderboard(found) if each.protocol["threat.eps"] == 0.1]
    shown = {
        "table": rows.get("worst-case") or rows["a0"],
        "verdict": verdicts.verdicts(found)[0].lead.score,
        "leaderboard": board.standings[0].lead.score,
    }
    reading = measuring.read(cells, Measure(metric="robust_accuracy"), True)
    compared = [row for row in client.compare(baseline, campaign).to_pylist() if row["metric"] == "robust_accuracy"]
    [lead] = [row for row in compared if row["attack"].endswith("worst-case")] or compared[:1]
    return {name: (row["value"], row["n"]) for name, row in shown.items()} | {
        "search": (reading.value, len(reading.by_sample)),
        "compare": (lead["b"], lead["n"]),
    }


def letters(alphabet):
    return st.text(alphabet, min_size=7, max_size=7)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=4)
@given(letters("sff"), st.lists(st.tuples(letters("sffeeex"), st.sampled_from([None, None, 0.3])), max_size=3))
@example("ffsffff", [("eeeeeee", None), ("xxxxxxx", None)])
@example("ffsffff", [("seeeeee", None), ("xffsfff", None), ("sssssss", 0.3)])
def test_adding_an_attack_never_raises_robust_accuracy_and_never_changes_n(client, first, others):
    baseline, before = run(client, first), 1
    for count in range(len(others) + 1):
        # A shard holds the first three letters, or the last four, and is lost whole where it crashes.
        counted = [each for each, eps in others[:count] if not eps]
        parts = [[part.replace("s", "e") if "x" in part else part for part in (x[:3], x[3:])] for x in counted]
        standing = sum("s" not in column for column in zip(first, *map("".join, parts), strict=True))
        found = figures(client, run(client, first, *others[:count]), baseline)
        assert found == dict.fromkeys(found, (pytest.approx(standing / 8), 8))
        assert found["table"][0] <= before
        before = found["table"][0]


def test_an_attack_that_mostly_errs_keeps_its_successes_when_another_joins_it(client):
    for attacks in (("seeeeee", "fffsfff"), ("fffsfff", "seeeeee")):
        worst = client.cells(run(client, *attacks))[0]
        assert [(row["value"], row["n"]) for row in worst["metrics"][1:3]] == [(5 / 8, 8), (2 / 7, 7)]
        assert "1 of the 2 attacks did not finish" in worst["warnings"][0]


def test_only_a_sample_that_no_attack_judged_is_left_out(client):
    worst = client.cells(run(client, "feefffs", "efeffff"))[0]
    found = {row["metric"]: (row["value"], row["n"]) for row in worst["metrics"]}
    assert (found["robust_accuracy"], found["error_rate"]) == ((5 / 7, 7), (1 / 8, 8))
    assert client.cells(run(client, "eeeeeee", "xxxxxxx"))[0]["state"] == "failed"


@pytest.mark.slow
def test_attacks_under_another_threat_have_a_worst_case_of_their_own(client):
    campaign = run(client, "sffffff", ("ssfffff", 0.3), "fffffsf", ("ffsssff", 0.3))
    found = verdicts.verdicts(records.records(client.database, campaigns.c.id == campaign))
    assert [(each.lead.attacker, each.lead.score["value"], each.lead.threat) for each in found] == [
        ("worst-case", 5 / 8, "0.1"),
        ("worst-case(eps=0.3)", 2 / 8, "0.3"),
    ]


@given(
    st.lists(st.floats(0, 1), min_size=4, max_size=4),
    st.lists(st.none() | st.lists(st.none() | st.floats(0, 1), min_size=4, max_size=4), min_size=1, max_size=3),
)
def test_adding_an_attack_on_retrieval_never_raises_map_and_never_changes_n(first, others):
    def row(sample, value):
        return (
            {"sample": sample, "map": value, "outcome": "failure", "queries": 1}
            if value is not None
            else error | {"sample": sample}
        )

    error, attacks = {"outcome": "error", "error": "it crashed"}, [first, *others]
    tables = {
        str(index): pa.Table.from_pylist([row(*each) for each in enumerate(values)], SAMPLES)
        for index, values in enumerate(attacks)
        if values
    }
    context = SimpleNamespace(has=lambda ref: ref.key in tables, table=lambda ref, _: tables[ref.key])
    step = WorstCase(attacks=[AttackRows(shards=[Ref(key=str(index))]) for index in range(len(attacks))])
    found = Summary.model_validate_json(step.run(context)["summary"]).metrics[0]
    lowest = [min(v for v in column if v is not None) for column in zip(*filter(None, attacks), strict=True)]
    assert (found.metric, found.value, found.n) == ("map", pytest.approx(sum(lowest) / 4), 4)
