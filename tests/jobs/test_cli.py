import csv
import json
import sqlite3
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from engine_kit import write
from typer.testing import CliRunner

from quintain.db.mirror import import_mlflow
from quintain.jobs.cli import app

LABEL = "=1+1 [bold]é[/]"


@pytest.fixture(scope="module")
def cli(client):
    def invoke(*words):
        result = CliRunner().invoke(app, list(map(str, words)), env={"QUINTAIN_HOME": str(client.settings.home)})
        assert result.exit_code == 0, result.exception
        return result.stdout

    return invoke


@pytest.fixture(scope="module")
def ran(cli, campaign, tmp_path_factory):
    attacks = ["square", {"name": "square", "loss": "scale-free", "label": LABEL}]
    document = campaign(attacks=attacks, defenses=["none", "sat"], shard=32)
    file = write(tmp_path_factory.mktemp("cli") / "mine.yaml", document)
    return file, json.loads(cli("run", file, "--inline", "--json", "--set", "data.limit=40"))


@pytest.mark.slow
def test_run_results_sql_and_mlflow_agree(cli, ran, client):
    _, rows = ran
    campaign = rows[0]["campaign"]
    assert json.loads(cli("results", campaign, "--json")) == rows
    assert {"victim", "attack", "defense", "metric", "value", "low", "high", "n"} <= rows[0].keys()
    printed = {(row["attack"], row["defense"], row["metric"]): row["value"] for row in rows}

    query = "SELECT coordinates, mlflow_run, metric, value FROM cells JOIN metrics USING (campaign_id, cell)"
    query += " WHERE campaign_id = ?"
    tracking = import_mlflow().MlflowClient(client.settings.mlflow_uri)
    stored, mirrored = {}, {}
    for place, run, metric, value in sqlite3.connect(client.settings.home / "quintain.db").execute(query, [campaign]):
        key = (json.loads(place)["attack"], json.loads(place)["defense"], metric)
        stored[key], mirrored[key] = value, tracking.get_run(run).data.metrics.get(metric)
    assert printed == stored == mirrored


def test_the_table_leads_with_the_worst_case_and_shows_labels_as_written(cli, ran):
    lines = cli("results", "mine").splitlines()
    assert lines[3].startswith("worst-case") and lines[5].startswith(LABEL)


def test_exports(cli, ran, tmp_path):
    cli("results", "mine", "--samples", "--csv", tmp_path / "a.csv")
    cli("results", "mine", "--samples", "--parquet", tmp_path / "a.parquet")
    samples = json.loads(cli("results", "mine", "--samples", "--json"))
    assert len(samples) == 4 * 40
    assert pq.read_table(tmp_path / "a.parquet").to_pylist() == samples
    assert {row["attack"] for row in csv.DictReader((tmp_path / "a.csv").open())} == {"square", "'" + LABEL}


def test_plan_knows_what_is_cached(cli, ran):
    same, wider = (json.loads(cli("plan", ran[0], "--json", "--set", f"data.limit={limit}")) for limit in (40, 64))
    assert (same["cached_steps"], same["estimated_seconds"]) == (same["steps"], 0)
    assert 4 < wider["cached_steps"] < wider["steps"], "the first shards are shared"


def test_list_logs_and_methods(cli, ran):
    assert ran[1][0]["campaign"] in cli("list")
    assert cli("logs", "mine").splitlines()[-1].endswith("done")
    [square] = json.loads(cli("methods", "square", "--json"))
    assert "Andriushchenko" in square["citation"]
    assert {each["name"]: each["default"] for each in square["settings"]}["p_init"] == 0.3
    assert "p_init" in cli("methods", "square")
    assert all(entry["summary"] for entry in json.loads(cli("methods", "--json")))


def test_a_mistake_gets_a_message_and_no_traceback(tmp_path):
    command = [str(Path(sys.executable).with_name("quintain")), "run", str(tmp_path / "missing.yaml")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == f"Error: Cannot read {tmp_path}/missing.yaml: No such file or directory.\n"


@pytest.mark.slow
def test_the_inline_executor_never_imports_ray(ran, client):
    code = "import sys; from quintain.jobs import Client; Client(executor='inline').run(sys.argv[1])"
    code += "; print('ray' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code, ran[0]], env=client.settings.environment(), text=True)
    assert output == "False\n"
