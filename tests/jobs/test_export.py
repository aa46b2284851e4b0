import csv
import datetime
import json
import re

import pyarrow as pa
import pytest
from history_kit import HOSTILE, cli
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from quintain.jobs import export
from quintain.jobs.planning.document import read_yaml

TEXTS = st.text("a1 =+-@\"'`<>&|\\_*[]()!~$%#{}^é", min_size=1).map(lambda text: " ".join(text.split())).filter(bool)


@given(TEXTS)
@example(HOSTILE)
@example("![a](b) [c][d] _e_ f_g __h__")
def test_markdown_renders_as_the_same_text(text):
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(export.as_markdown([{text: text, "n": 1}]))
    cells = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for cell in cells for child in cell} == {"text"}
    assert ["".join(child.content for child in cell) for cell in cells] == [text, "n", text, "1"]


@given(TEXTS)
@example(HOSTILE)
def test_latex_leaves_no_character_with_a_meaning(text):
    row = export.as_latex([{"name": text}]).splitlines()[4].removesuffix(r" \\")
    symbols = r"\\[&%$#_{}]|\\text(backslash|asciitilde|asciicircum|less|greater|bar|quotesingle|asciigrave)\{\}"
    rest = re.sub(symbols + r"|\\texttt\{\\char34\}|\{[][*]?\}", ".", row)
    assert not re.search(r"""[][\\&%$#_{}~^<>|*"'`]|--""", rest)


def test_latex_reference():
    row = export.as_latex([{"a": "[1] 5% \\input{x}\n\n& $y_2$"}]).splitlines()[4]
    assert row == r"{[}1{]} 5\% \textbackslash{}input\{x\} \& \$y\_2\$ \\"


def test_csv_guards_every_kind_of_text_and_leaves_numbers_alone(tmp_path):
    columns = {
        "=head": ["+1", " =1", "@a", "fine-1"],
        "large": pa.array(["-x"] * 4, pa.large_string()),
        "coded": pa.array(["=x"] * 4).dictionary_encode(),
        "list": [["=x"]] * 4,
        "number": [-1.5] * 4,
    }
    export.write_csv(pa.table(columns), tmp_path / "a.csv")
    head, *rows = csv.reader((tmp_path / "a.csv").open())
    assert head[0] == "'=head" and [row[0] for row in rows] == ["'+1", "' =1", "'@a", "fine-1"]
    assert rows[0][1:] == ["'-x", "'=x", '["=x"]', "-1.5"]


def test_json_has_no_nan_and_times_are_utc():
    rows = [{"a": float("nan"), "b": datetime.datetime(2020, 1, 2), "c": "NaN"}]
    assert json.loads(export.as_json(rows)) == [{"a": None, "b": "2020-01-02T00:00:00Z", "c": "NaN"}]


def test_rows_with_other_keys_and_types_lose_nothing():
    table = export.table_of([{"id": 1, "eps": 0.5, "n": 1}, {"id": 2, "share": 1, "eps": "none", "n": 2}])
    assert table.to_pydict() == {"id": [1, 2], "share": [None, 1], "eps": ["0.5", "none"], "n": [1, 2]}


def test_a_column_of_settings_keeps_each_exactly():
    columns = {"a": [0.123456789, "auto"], "b": [0.5, True], "c": [{"x": 1}, {"y": 2}], "d": [1, 0.5], "e": [2**70, 1]}
    table = export.table_of([{key: values[row] for key, values in columns.items()} for row in range(2)])
    assert table.to_pydict() == {
        "a": ["0.123456789", "auto"],
        "b": ["0.5", "true"],
        "c": ['{"x": 1}', '{"y": 2}'],
        "d": [1, 0.5],
        "e": [str(2**70), "1"],
    }


@pytest.mark.slow
def test_the_resolved_file_reruns_from_the_cache_after_the_inputs_are_gone(client, campaign, toy, tmp_path):
    for name in ("test.parquet", "model.py"):
        (tmp_path / name).write_bytes((toy / name).read_bytes())
    written = campaign(
        tags="v1",
        data={"test": str(tmp_path / "test.parquet"), "limit": {"grid": [4, 6]}},
        victims={"name": "factory", "call": f"{tmp_path}/model.py:build", "label": HOSTILE},
        attacks=["square", {"name": "square", "adaptive": True, "label": "b", "threat": {"budget": 3}}],
        threat={"eps": {"grid": ["8/255", 0.04]}, "budget": 5},
        defenses=[{"name": "sat", "high": {"grid": [1, 2]}}, [{"name": "sat", "label": "inner"}, "aaa"]],
    )
    first = client.run(written)
    cli(client, "export", first.id, tmp_path / "again.yaml")
    for name in ("test.parquet", "model.py"):
        (tmp_path / name).unlink()
    assert read_yaml((tmp_path / "again.yaml").read_text(), "")["attacks"][0]["p_init"] == 0.3, "a default"
    plan = client.plan(tmp_path / "again.yaml")
    assert plan["cached_steps"] == plan["steps"]
    second = client.run(tmp_path / "again.yaml")
    assert second.results().drop_columns("campaign").equals(first.results().drop_columns("campaign"))
    assert set(client.history(tag="v1")["campaign"].to_pylist()) == {first.id, second.id}
    assert client.export(first.id, as_written=True) == {"name": "campaign", **written}
