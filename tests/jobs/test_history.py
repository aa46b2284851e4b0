import csv
import datetime
import io
import json
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
from history_kit import HOSTILE, cli, held, store

from quintain.core.errors import QuintainError
from quintain.db.database import now
from quintain.jobs import Client


@pytest.fixture
def past(db_url, tmp_path):
    client = Client(home=tmp_path, db_url=db_url, executor="inline")
    results = {("worst-case", "sat"): held(5), ("nes", "sat"): held(10), ("nes", "none"): held(2)}
    store(client, results, "old", eps=4 / 255, when=datetime.datetime(2020, 5, 17, 12), tags=["paper"], seed=3)
    results = {("square", "sat(high=4)"): held(30), ("square", "rnd"): held(40), ("pgd", "rnd"): "it broke"}
    store(client, results, "new", victim="vit", when=now() - datetime.timedelta(days=2), tags=["paper", "v2"], seed=0)
    yield client
    client.database.engine.dispose()


def test_filters(past):
    def kept(**filters):
        table = past.history(metric="robust_accuracy", **filters)
        return [round(100 * value) for value in table["value"].to_pylist()]

    old, new = [5, 10, 2], [30, 40]
    for filters, expected in [
        ({}, new + old),
        ({"family": "Probe", "limit": 3}, [30, 40, 5]),
        ({"family": "text"}, []),
        ({"victim": "VIT"}, new),
        ({"attack": "s*e"}, new),
        ({"name": "o*"}, old),
        ({"defense": "sat"}, [30, 5, 10]),
        ({"defense": "sat(high=4)"}, [30]),
        ({"defense": "sat", "strongest": True}, [10, 30]),
        ({"tag": "paper"}, new + old),
        ({"tag": ["paper", "v2"]}, new),
        ({"where": "eps=8/255"}, new),
        ({"where": "threat.eps < 8/255"}, old),
        ({"where": ["threat.eps<=8/255", "defense!=sat"]}, [40, 2]),
        ({"where": "seed=3"}, old),
        ({"where": "data.test=*digits"}, new + old),
        ({"where": "data.test=digits"}, new + old),
        ({"where": "victim.file=cnn"}, old),
        ({"since": "3d"}, new),
        ({"since": "1d"}, []),
        ({"until": "2020-05-18"}, old),
        ({"since": datetime.date(2020, 5, 16), "until": "2020-05-17T11:00Z"}, []),
    ]:
        assert kept(**filters) == expected, filters


def test_a_mistaken_filter_is_named(past):
    for filters, message in [
        ({"where": "threat.esp=1"}, "Did you mean 'threat.eps'"),
        ({"where": "eps"}, "not a condition"),
        ({"where": "eps>big"}, "needs a number"),
        ({"since": "last week"}, "not a date"),
        ({"metric": "robust"}, "No cell has the metric"),
    ]:
        with pytest.raises(QuintainError, match=message):
            past.history(**filters)


def test_every_format_holds_the_same_rows_and_keeps_text_as_text(past, tmp_path):
    store(past, {(HOSTILE, "none", ("eps", 0.5)): held(7)}, HOSTILE, tags=[HOSTILE])
    rows = json.loads(cli(past, "history", "--json").stdout)
    assert len(rows) == 12 and rows[0]["attack"] == rows[0]["name"] == rows[0]["tags"][0] == HOSTILE
    cli(past, "history", "-o", tmp_path / "a.parquet")
    assert pq.read_table(tmp_path / "a.parquet").equals(past.history())
    assert past.history()["eps"].to_pylist() == [0.5, 0.5] + [None] * 10
    written = list(csv.DictReader(io.StringIO(cli(past, "history", "--csv").stdout)))
    assert [float(row["value"]) for row in written] == [row["value"] for row in rows]
    assert written[0]["attack"] == "'" + HOSTILE and json.loads(written[0]["tags"]) == [HOSTILE]
    assert HOSTILE in cli(past, "history", "--attack", HOSTILE, "--tag", HOSTILE, "--name", HOSTILE).stdout
    assert "7.0% [3.4, 13.7]" in cli(past, "history", "--markdown").stdout
    cli(past, "export", "old", tmp_path / "a.tex")
    assert (
        r"cnn & nes & sat & oblivious, in doubt & 99.0\% {[}94.6, 99.8{]} & 10.0\%" in (tmp_path / "a.tex").read_text()
    )


def test_the_screen_shows_the_first_samples_and_a_file_all(past):
    shown = cli(past, "results", "old", "--samples")
    assert len(shown.stdout.splitlines()) == 2 + 200 and "The first" not in shown.stderr
    store(past, {("nes", "sat"): held(10, of=300)}, "wide")
    shown = cli(past, "results", "wide", "--samples")
    assert len(shown.stdout.splitlines()) == 2 + 200 and "The first 200 of 300 rows" in shown.stderr
    assert len(json.loads(cli(past, "results", "wide", "--samples", "--json").stdout)) == 300


def test_every_command_takes_an_earlier_run_and_none_takes_an_empty_name(tmp_path):
    client = Client(home=tmp_path)
    first = store(client, {("nes", "sat"): held(10)})
    running = store(client, {("nes", "sat"): None}, state="running")
    assert json.loads(cli(client, "results", "study~1", "--json").stdout)[0]["campaign"] == first
    client.delete(first)
    for verb in (client.cancel, client.results):  # As when a script's variable is unset.
        with pytest.raises(QuintainError, match="cannot be empty"):
            verb("")
    assert client.status(running)["state"] == "running"


def test_an_empty_workspace_gives_empty_tables(tmp_path):
    client = Client(home=tmp_path)
    assert cli(client, "history", "--json").stdout == "[]\n"
    assert cli(client, "history", "--csv").stdout.startswith('"campaign","name"')
    assert "No finished cell" in cli(client, "history").stderr
    assert client.query("SELECT count(*) AS n FROM samples").to_pylist() == [{"n": 0}]


@pytest.mark.slow
def test_none_of_it_imports_ray_or_torch(tmp_path):
    client = Client(home=tmp_path)
    store(client, {("nes", "sat"): held(10)})
    code = """
import sys
from quintain.jobs import Client
client = Client()
client.history(), client.compare("study", "study"), client.query("FROM samples"), client.export("study")
client.report("study", sys.argv[1]), client.delete("study"), client.collect()
print({"ray", "torch", "mlflow"} & sys.modules.keys())
"""
    command = [sys.executable, "-c", code, tmp_path / "report.html"]
    assert subprocess.check_output(command, env=client.settings.environment(), text=True) == "set()\n"
