"""What a new user meets first: starters, the schema for editors and the method reference."""

import importlib.metadata
import json
from pathlib import Path

import jsonschema
import pytest
from engine_kit import quintain

from quintain.core.errors import QuintainError
from quintain.jobs import starter
from quintain.jobs.planning.catalogue import catalogue
from quintain.jobs.planning.document import read_yaml
from quintain.jobs.schema import schema

ROOT = Path(__file__).parents[2]
FILES = [*ROOT.glob("jobs/starters/*.yaml"), *ROOT.glob("examples/**/*.yaml")]


@pytest.fixture(scope="module")
def validator():
    jsonschema.Draft7Validator.check_schema(schema())
    return jsonschema.Draft7Validator(schema())


def test_the_schema_accepts_every_starter_and_example(validator):
    found = {path: list(validator.iter_errors(read_yaml(path.read_bytes(), ""))) for path in FILES}
    assert len(found) > 20 and {path: errors[0].message for path, errors in found.items() if errors} == {}


@pytest.mark.parametrize(
    "mistake",
    [
        {"atacks": ["square"]},
        {"attacks": [{"name": "square", "p_int": 0.3}]},
        {"threat": {"norm": "l3"}},
        {"defenses": {"name": "sat", "sensitivity": "both"}},
        {"data": {"limt": 3}},
    ],
)
def test_the_schema_catches_a_mistake(validator, mistake):
    assert validator.is_valid({"family": "blackbox"}) and not validator.is_valid({"family": "blackbox", **mistake})


def test_the_starter_plans_as_written_and_is_never_overwritten(client, tmp_path):
    path = starter.write("blackbox", tmp_path / "first.yaml")
    assert len(client.plan(path)["cells"]) == 6
    assert json.loads((tmp_path / starter.SCHEMA).read_text())["definitions"]
    with pytest.raises(QuintainError, match="there already"):
        starter.write("text", path)


@pytest.mark.parametrize(
    ("family", "metric", "control", "attacked"),
    [
        ("retrieval", "t_map", {"attack": "none"}, {"attack": "dhta"}),
        ("stego", "top1_accuracy", {"detector": "milgcn", "payload": 0}, {"detector": "milgcn", "payload": 0.4}),
        ("text", "success_rate", {"attack": "random-substitution"}, {"attack": "whd"}),
    ],
)
def test_a_starter_runs_as_written_and_shows_an_effect(client, tmp_path, family, metric, control, attacked):
    handle = client.run(starter.write(family, tmp_path / "campaign.yaml"))
    assert handle.status()["state"] == "done"
    rows = [row for row in handle.results().to_pylist() if row["metric"] == metric]
    lower, higher = (next(row for row in rows if place.items() <= row.items()) for place in (control, attacked))
    assert lower["value"] < higher["value"]


def test_the_search_starter_brings_its_campaign_and_keeps_one_that_is_there(tmp_path):
    search = read_yaml(starter.write("search", tmp_path / "search.yaml").read_bytes(), "")
    campaign = tmp_path / search["campaign"]
    assert "sat" in read_yaml(campaign.read_bytes(), "")["defenses"]
    campaign.write_text("mine")
    starter.write("search", tmp_path / "second.yaml")
    assert campaign.read_text() == "mine"


def test_the_version_is_printed(tmp_path):
    assert quintain("--version", home=tmp_path).stdout == f"quintain {importlib.metadata.version('quintain')}\n"


@pytest.mark.slow
def test_the_method_reference_is_up_to_date(tmp_path):
    written = quintain("methods", "--markdown", home=tmp_path).stdout
    assert (ROOT / "docs/methods.md").read_text() == written, "Run: quintain methods --markdown > docs/methods.md"


def test_a_victims_name_as_a_campaign_has_it_finds_its_method():
    assert [entry["name"] for entry in catalogue("timm/resnet50.a1_in1k")] == ["timm"]
