"""Workspaces that earlier releases stored still open, whole.

`released/0001.tar.xz` is an SQLite dump and the artifacts that schema 0001's release wrote for a campaign and a search
on four of scikit-learn's digits, with the machine's name replaced. The figures here are those that it printed.
"""

import contextlib
import sqlite3
import tarfile
from pathlib import Path

import pytest
from history_kit import cli

from quintain.db.history.records import records
from quintain.db.history.verdicts import verdicts
from quintain.db.schema import campaigns
from quintain.jobs import Client


def unpack(tmp_path, changes=""):
    with tarfile.open(Path(__file__).with_name("released") / "0001.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    with contextlib.closing(sqlite3.connect(tmp_path / "quintain.db")) as connection:
        connection.executescript((tmp_path / "quintain.sql").read_text() + changes)


@pytest.fixture
def stored(tmp_path):
    unpack(tmp_path)
    return Client(home=tmp_path, executor="inline")


def test_results_samples_and_examples(stored):
    found = {(row["defense"], row["metric"]): row for row in stored.results("digits").to_pylist()}
    assert [row["value"] for row in found.values()] == [0.5, 0, 1, 15, 0.5, 0.25, 0.5, 1]
    held = found["sat", "robust_accuracy"]
    assert (held["low"], held["high"], held["n"]) == pytest.approx((0.046, 0.699, 4), abs=1e-3)
    samples = stored.results("digits", samples=True)
    assert samples["queries"].to_pylist() == [0, 29, 0, 1, 0, 40, 0, 1]
    assert samples["outcome"].to_pylist()[4:] == ["skipped", "failure", "skipped", "success"]
    shapes = [shard["image"].combine_chunks().to_numpy_ndarray().shape for shard in stored.examples("digits")]
    assert shapes == [(2, 1, 8, 8)] * 2
    assert stored.logs("digits")["message"].to_pylist()[-1] == "done"


def test_history_comparison_and_views(stored):
    past = stored.history(tag="release", where="eps=0.15", metric="robust_accuracy", strongest=True)
    assert past.select(["defense", "value"]).to_pydict() == {"defense": ["none", "sat"], "value": [0, 0.25]}
    change = stored.compare("digits", "digits", ["defense=none"], ["defense=sat"]).to_pylist()[1]
    assert (change["metric"], change["value"], change["paired"]) == ("robust_accuracy", 0.25, True)
    counts = {"campaigns": 6, "cells": 8, "metrics": 32, "samples": 32, "trials": 2}
    assert {view: len(stored.query(f"FROM {view}")) for view in counts} == counts


def test_metrics_gain_a_unit_and_a_direction(stored):
    assert [(row["metric"], row["unit"], row["better"]) for row in stored.cells("digits")[0]["metrics"]] == [
        ("clean_accuracy", "fraction", "higher"),
        ("robust_accuracy", "fraction", "higher"),
        ("success_rate", "fraction", "lower"),
        ("median_queries", "number", "higher"),
    ]
    assert stored.results("digits").column_names == [
        *("campaign", "victim", "attack", "defense", "knowledge", "metric", "value", "low", "high", "n", "doubts")
    ]


def test_other_families_keep_their_roles(tmp_path):
    unpack(
        tmp_path,
        """UPDATE campaigns SET family = 'stego' WHERE name = 'digits';
        UPDATE cells SET coordinates = '{"detector": "mil-gcn", "embedder": "hill", "payload": 0.4}';
        UPDATE metrics SET metric = 'precision_at_0.5' WHERE metric = 'clean_accuracy';""",
    )
    client = Client(home=tmp_path)
    shown = cli(client, "history", "--attack", "hill", "--defense", "mil-gcn", "--metric", "precision_at_0.5").stdout
    assert "mil-gcn" in shown and "attack: hill" in shown and "payload 0.4" in shown and "50.0% [15.0, 85.0]" in shown


def test_cells_gain_their_doubts_and_their_own_threats(tmp_path):
    unpack(
        tmp_path,
        """UPDATE cells SET warnings = '["2 samples had a gradient of zero, so this attack may overstate robustness.",
            "The model was in training mode."]' WHERE cell = 0;
        UPDATE cells SET params = json_set(params, '$.threat.eps', 0.3),
            coordinates = json_set(coordinates, '$.defense', 'none', '$.attack', 'wide') WHERE cell = 1;""",
    )
    client = Client(home=tmp_path)
    first, second = client.cells("digits")
    assert first["doubts"] == first["warnings"][:1] and "No adaptive attack" in second["doubts"][0]
    found = verdicts(records(client.database, campaigns.c.name == "digits"))
    assert [[cell.own_threat for cell in each.cells] for each in found] == [[""], ["eps=0.3"]]


def test_the_search(stored):
    assert stored.results("interval")["defenses.sat.high"].to_pylist() == [2, 4]
    assert stored.findings("interval")["best"]["params"] == {"defenses.sat.high": 2}
    assert stored.export("interval")["defenses"][1] == {"name": "sat", "high": 2}


def test_reports_have_their_figures_and_pictures(stored, tmp_path):
    for name, wanted in (("digits", ["25.0%", "[4.6, 69.9]", '<img src="data:image/']), ("interval", ["within noise"])):
        stored.report(name, tmp_path / "report.html")
        page = (tmp_path / "report.html").read_text().partition("<main")[2].partition("</main>")[0]
        assert [text for text in wanted if text not in page] == []


def test_collecting_takes_nothing_and_the_campaign_still_plans(stored):
    assert stored.collect(grace=0)["removed"] == 0
    assert [cell["defense"] for cell in stored.plan(stored.export("digits"))["cells"]] == ["none", "sat"]
