"""Campaign files: mistakes, sweeps, overrides, and what a cache key does and does not depend on."""

import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from engine_kit import write

from quintain.core.errors import QuintainError
from quintain.jobs.planning import planner
from quintain.jobs.planning.document import JobFile


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"family": "blakbox"}, r"family: unknown family 'blakbox'\. Did you mean 'blackbox'\?"),
        ({"atacks": []}, r"unknown key 'atacks'\. Did you mean 'attacks'\?"),
        ({"attacks": ["square", "Sqare"]}, r"attacks\[1\]: unknown attack 'Sqare'\. Did you mean 'square'\?"),
        ({"attacks": [{"name": "square", "pinit": 1}]}, r"attacks\[0\]: unknown key 'pinit'\. Did you mean 'p_init'\?"),
        ({"attacks": [{"name": "nes", "pairs": {"grid": [1, 2]}}, "x"]}, r"attacks\[1\]: unknown attack"),
        ({"attacks": []}, "attacks: needs at least one entry"),
        ({"attacks": ["square", "square"]}, r"attacks\[1\]: the label 'square' is taken"),
        ({"threat": {"eps": 8}}, r"threat: eps is for pixels in \[0, 1\].* Try 8/255"),
        ({"threat": {"eps": float("nan")}}, r"threat\.eps: should be a finite number"),
        ({"threat": {"eps": "1/0"}}, r"threat\.eps: divides by zero"),
        ({"threat": {"eps": 0.1, "budget": 0}}, r"threat\.budget: should be greater than or equal to 1, not 0"),
        ({"threat": {"eps": 0.1, "access": "label"}}, r"attacks\[0\]: square needs access to scores"),
        ({"defenses": [{"name": "sat", "low": 2}]}, r"defenses\[0\]: low \(2\) is above high \(1\)"),
        ({"data": {"test": "nothing-*.parquet"}}, r"data\.test\.path: no files match .*nothing-\*\.parquet"),
        ({"victims": [{"name": "factory", "call": "gone.py:build"}]}, r"victims\[0\]\.call\.file: there is no file"),
        ({"victims": ["timm/resnet18.a1_in2k"]}, r"victims\[0\]: timm has no .* Did you mean 'resnet18\.a1_in1k'"),
        ({"plugins": ["gone.py"]}, "plugins: .*there is no file"),
        ({"seed": {"grid": 3}}, "seed: a grid needs a list"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_way_out(client, campaign, tmp_path, keys, message):
    file = write(tmp_path / "mine.yaml", campaign(**keys))
    with pytest.raises(QuintainError, match=rf"^{file}: {message}"):
        client.plan(file)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("family: blackbox\ndata: [1,\n", "line 3 is not valid YAML"),
        ("seed: 1\nseed: 2\n", "line 2 .* duplicate key"),
        ("", "should hold keys"),
        ("a: &a [*a]\n", "more than 32 levels"),
        ("a: " + "[" * 5000 + "]" * 5000, "levels"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(28)), "100,000 values"),
        ("#" * 2**21, "larger than"),
    ],
    ids=lambda value: value[:12],
)
def test_files_that_cannot_be_read(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(QuintainError, match=message):
        JobFile.load(tmp_path / "c.yaml")


def test_a_file_as_windows_saves_it_with_fractions_and_relative_paths(client, toy, tmp_path):
    shutil.copytree(toy, tmp_path / "my [data]")
    text = "family: blackbox\ndata: {test: test*.parquet}\nvictims: {name: factory, call: 'model.py:build'}\n"
    text += "threat: {eps: 8/255, budget: 1e1}\nattacks: {name: nes, sigma: 1e-3}\n"
    file = tmp_path / "my [data]" / "c.yaml"
    file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    [cell] = client.cells(client.run(file).id)
    assert (cell["params"]["threat"]["eps"], cell["params"]["attack"]["sigma"]) == (8 / 255, 0.001)


def test_overrides_reach_into_lists_by_label_name_or_position():
    listed = {"defenses": ["none", "sat", {"name": "sat", "label": "wide"}]}
    found = JobFile.load(listed, {"defenses.sat.high": 2, "defenses.wide.low": 1, "defenses.0": "rnd", "data.limit": 5})
    assert found.content["defenses"] == ["rnd", {"name": "sat", "high": 2}, {"name": "sat", "label": "wide", "low": 1}]
    assert found.content["data"] == {"limit": 5}
    assert listed["defenses"][1] == "sat"


def test_grids_label_entries_and_add_coordinates(client, campaign):
    swept = campaign(
        seed={"grid": [0, 1]},
        threat={"eps": {"grid": ["1/100", 0.02]}},
        defenses=[{"name": "sat", "high": {"grid": [1, 4]}}],
    )
    cells = client.plan(swept)["cells"]
    assert {(cell["defense"], cell["eps"], cell["seed"]) for cell in cells} == {
        (f"sat(high={high})", eps, seed) for high in (1, 4) for eps in (0.01, 0.02) for seed in (0, 1)
    }
    with pytest.raises(QuintainError, match="at most 10,000 points"):
        client.plan(campaign(attacks=[{"name": "nes", **{key: {"grid": [*range(1, 100)]} for key in "abcd"}}]))


@pytest.mark.slow
def test_the_limit_counts_a_shared_step_once_and_refuses_before_planning(client, campaign, monkeypatch):
    # Tags are no part of a step, so the last three quarters of this sweep add none.
    swept = campaign(tags={"grid": [*"abcd"]}, seed={"grid": [*range(12)]}, shard=4)
    steps = client.plan(swept)["steps"]
    monkeypatch.setattr(planner, "_COUNTED_PAST", 5)
    monkeypatch.setattr(planner, "MAX_STEPS", steps)
    assert client.plan(swept)["steps"] == steps

    monkeypatch.setattr(planner, "MAX_STEPS", steps - 1)
    monkeypatch.setattr(planner, "key_of", keyed := mock.Mock(wraps=planner.key_of))
    with pytest.raises(QuintainError, match=f"at most {steps - 1} steps"):
        client.plan(swept)
    assert keyed.call_count < 20 < steps


def test_keys_follow_contents_and_not_paths_or_labels(client, toy, tmp_path):
    def at(folder, **keys):
        victims = [{"name": "factory", "call": f"{folder}/model.py:build", **keys}]
        data = {"test": f"{folder}/test.parquet", "limit": 4}
        return {
            "family": "blackbox",
            "data": data,
            "victims": victims,
            "threat": {"eps": 0.1, "budget": 3},
            "attacks": "square",
        }

    client.run(at(toy))
    moved = shutil.copytree(toy, tmp_path / "moved")
    assert client.plan(at(moved, label="renamed"))["cells"][0]["cached"]
    shutil.copy(moved / "train.parquet", moved / "test.parquet")
    assert client.plan(at(moved))["cached_steps"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["neighbour", "named-file", "computed-path"])
def test_changing_what_a_factory_reads_changes_the_result(evaluate, victim, tmp_path, kind):
    read = {
        "neighbour": "__import__('sign').SIGN\n    import sign",
        "named-file": "int(Path(__file__).with_name('sign.py').read_text()[-2:])",
        "computed-path": "int(Path(__file__).with_name('sig' + 'n.py').read_text()[-2:])",
    }[kind]
    source = f"from pathlib import Path\ndef build():\n    factor = {read}\n    model = plain()\n"
    entry = victim(source + "    for weight in model.parameters(): weight.data *= factor\n    return model\n")
    accuracies = []
    for sign in ("+1", "-1"):
        (tmp_path / "sign.py").write_text(f"SIGN = {sign}")
        accuracies.append(evaluate(victims=[entry])[1]["square", "none", "clean_accuracy"]["value"])
    assert accuracies[0] > 0.7 > 0.2 > accuracies[1]


def test_two_campaigns_may_ship_different_plugins_of_one_name(client, campaign, evaluate, tmp_path):
    source = "from quintain.tasks.blackbox.attack import QueryAttack\nclass Mine(QueryAttack, name='mine'):\n"
    source += "    def search(self, sample):\n        for _ in range({}):\n            yield sample.image[None]\n"
    for queries in (2, 3, 2):
        (tmp_path / "mine.py").write_text(source.format(queries))
        rows, _ = evaluate(plugins=[str(tmp_path / "mine.py")], attacks=["mine"])
        assert max(row["queries"] for row in rows) == queries
    with pytest.raises(QuintainError, match="unknown attack 'mine'"):
        client.plan(campaign(attacks=["mine"]))


def test_an_object_in_a_mapping_is_refused_and_a_numpy_number_is_a_number():
    assert JobFile.load({"a": [np.int64(3), np.float32(0.5), Path("b")]}).content["a"] == [3, 0.5, "b"]
    for value in (np.zeros((2, 2)), print, {1}):
        with pytest.raises(QuintainError, match=f"holds a {type(value).__name__}.*quintain.evaluate"):
            JobFile.load({"data": {"test": value}})
