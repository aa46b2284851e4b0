import json
import re
from pathlib import Path

import pyarrow as pa
import pytest
from history_kit import HOSTILE, cli, held, store

from quintain.core.errors import QuintainError
from quintain.db import campaigns, schema
from quintain.db.history.views import VIEWS
from quintain.jobs import Client


@pytest.fixture
def past(db_url, tmp_path):
    client = Client(home=tmp_path, db_url=db_url)
    store(client, {("nes", "sat"): held(10), (HOSTILE, "sat"): held(30), ("pgd", "sat"): None}, HOSTILE, tags=[HOSTILE])
    store(client, {("nes", "none", ("payload", 0.4)): held(3)})
    yield client
    client.database.engine.dispose()


def test_samples_add_up_to_the_metrics(past):
    sql = """SELECT attack, value, avg((outcome = 'failure')::INT) AS counted, sum(queries) AS queries
        FROM samples JOIN metrics USING (campaign, cell, attack) WHERE metric = 'robust_accuracy'
        GROUP BY ALL ORDER BY value"""
    expected = [("nes", 0.03, 0.03, 4950), ("nes", 0.1, 0.1, 4950), (HOSTILE, 0.3, 0.3, 4950)]
    assert [tuple(row.values()) for row in json.loads(cli(past, "query", sql, "--json").stdout)] == expected
    one = past.query("SELECT DISTINCT payload, defense FROM samples WHERE campaign = ?", [past.status("study")["id"]])
    assert one.to_pylist() == [{"payload": 0.4, "defense": "none"}]


def test_text_is_data_and_settings_are_reachable(past):
    sql = """SELECT c.name, c.name, warnings, (cells.settings ->> '$.threat.eps')::DOUBLE AS eps
        FROM campaigns c JOIN cells USING (campaign) WHERE attack = $text AND $text IN tags"""
    found = past.query(sql, {"text": HOSTILE}).to_pylist()
    assert found == [{"name": HOSTILE, "name_": HOSTILE, "warnings": [HOSTILE], "eps": 8 / 255}]


def test_families_may_give_one_column_two_types(tmp_path):
    client = Client(home=tmp_path)
    for name, extra in (("a", {"prediction": [7], "psnr": [1]}), ("b", {"prediction": ["好"], "psnr": [0.5]})):
        campaign = store(client, {("nes", "sat"): held(1)}, name)
        outputs = {"samples": client.artifacts.put(pa.table({"sample": [0], **extra}))}
        with client.database.write() as connection:
            connection.execute(schema.steps.update().filter_by(campaign_id=campaign).values(outputs=outputs))
    found = client.query("SELECT prediction, psnr, INTERVAL 2 MINUTES AS span FROM samples ORDER BY name")
    assert found.to_pydict() == {"prediction": ["7", "好"], "psnr": [1, 0.5], "span": [120, 120]}


def test_nothing_can_be_written_or_read_beyond_the_views(past, tmp_path):
    def everything():
        stored = [campaigns.rows(past.database, table.select()) for table in schema.metadata.sorted_tables]
        return stored, sorted(tmp_path.rglob("*"))

    (tmp_path / "private.csv").write_text("a\n1\n")
    before = everything()
    for sql in [
        "DELETE FROM campaigns",
        "UPDATE cells SET state = 'failed'",
        "INSERT INTO metrics SELECT * FROM metrics",
        "DROP TABLE cells",
        "CREATE TABLE mine AS SELECT 1",
        "SELECT 1; DELETE FROM campaigns",
        "WITH gone AS (DELETE FROM campaigns RETURNING *) SELECT * FROM gone",
        "SELECT * INTO mine FROM campaigns",
        "FROM query('DELETE FROM campaigns')",
        "PRAGMA user_version = 7",
        "SET enable_external_access = true",
        f"COPY (SELECT 1) TO '{tmp_path}/written.csv'",
        f"VACUUM INTO '{tmp_path}/written.db'",
        f"ATTACH '{tmp_path}/quintain.db' AS real",
        f"FROM read_csv('{tmp_path}/private.csv')",
        "",
    ]:
        with pytest.raises(QuintainError):
            past.query(sql)
    assert everything() == before


def test_the_views_have_the_documented_columns(past):
    manual = (Path(__file__).parents[2] / "docs/history.md").read_text()
    documented = {
        view: re.findall(r"`(\w+)`", row) for view, row in re.findall(r"^\| `(\w+)` \|.*\|(.*)\|$", manual, re.M)
    }
    for view in VIEWS:
        assert past.query(f"FROM {view}").column_names == documented[view]
    with pytest.raises(QuintainError, match="Did you mean 'metrics'"):
        past.query("SELECT * FROM metric")
