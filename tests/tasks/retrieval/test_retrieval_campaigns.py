from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from ruamel.yaml import YAML

from quintain.core.doubts import FAILS_UNDEFENDED
from quintain.core.errors import QuintainError
from quintain.core.files import Shipment
from quintain.core.keys import key_of
from quintain.core.pictures import PICTURES
from quintain.core.submission import Submission
from quintain.db import results
from quintain.jobs import Client
from quintain.jobs.planning import sweeps
from quintain.jobs.planning.document import JobFile
from quintain.jobs.runtime.worker import Worker
from quintain.tasks.retrieval.campaign import Retrieval
from quintain.tasks.retrieval.hasher import Hasher

pytestmark = pytest.mark.slow

DHTA = {"name": "dhta", "steps": 20, "step": 0.3}
GENERATOR = {"width": 4, "blocks": 1, "epochs": 6, "rate": 0.005, "prototype_updates": 30, "fidelity": 2, "threads": 1}
CROSS = {"words": 64, "epochs": 6, "rate": 0.01, "optimiser": "adam"}
OWN = """
import torch
from torch import nn

def build():
    linear = nn.Linear(3, 4)
    linear.weight.data = torch.tensor([[1.0, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]) * 10
    linear.bias.data = -0.5 * linear.weight.data.sum(1)
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), linear)

class Shift(nn.Module):
    def forward(self, vectors):
        return vectors.roll(-1, 1)

def shifted():
    return Shift()

def squashed():
    return nn.Sequential(build(), nn.Sigmoid())
"""


@pytest.fixture
def steps_of(client, tmp_path):
    """A campaign's planned steps, as {kind of step: {key: job}}."""

    def plan(document):
        planned = client._plan(JobFile({"name": "x", **document}, "test", tmp_path), {}, Submission())
        found = {}
        for step in planned.steps:
            found.setdefault(step.spec["name"].removeprefix("retrieval."), {})[step.key] = step.dump()
        return found

    return plan


def test_an_attack_moves_the_results_and_the_cell_says_how(client, measure, retpur):
    attacks = ["none", DHTA, {"name": "p2p", "steps": 2}, {"name": "pgd-eot", "steps": 8, "draws": 2, "calls": 1}]
    handle, found = measure(attacks=attacks, defenses=["none", retpur])
    assert found["dpsh", "none", "none", "map"] > 0.95
    assert found["dpsh", "dhta", "none", "t_map"] > 0.9 > 0.4 > found["dpsh", "dhta", "none", "map"]
    assert found["dpsh", "pgd-eot", "retpur", "t_map"] > 0.8
    assert 0 < found["dpsh", "dhta", "none", "perceptibility"] <= 0.2
    assert found["dpsh", "none", "retpur", "purify_ms"] > 0

    rows = handle.results(samples=True).to_pylist()
    assert len({(row["sample"], row["target"]) for row in rows}) == 16
    assert all(row["sample"] % 4 != row["target"] % 4 for row in rows)
    rivals = [row for row in rows if row["defense"] == "none" and row["attack"] != "none"]
    lowest = [min(row["map"] for row in rivals if row["sample"] == sample) for sample in range(16)]
    assert found["dpsh", "worst-case", "none", "map"] == pytest.approx(np.mean(lowest))

    cells = {(cell["coordinates"]["attack"], cell["coordinates"]["defense"]): cell for cell in client.cells(handle.id)}
    marks = [cells[attack, "retpur"]["knowledge"] for attack in ("dhta", "pgd-eot", "worst-case")]
    assert marks == ["oblivious", "adaptive", "adaptive"]
    recall = cells["none", "none"]["curves"][0]["x"]
    assert recall == sorted(recall) and recall[-1] == pytest.approx(1)
    assert sum(len(table) for table in client.examples(handle.id)) == 6 * 16

    steps = results.rows(client.database, results.sa.select(results.steps).filter_by(campaign_id=handle.id))
    (outputs,) = (step["outputs"] for step in steps if step["key"] == cells["dhta", "retpur"]["summary_key"])
    strips = PICTURES.validate_json(client.artifacts.data(outputs["pictures"]))[0].strips
    assert [strip.label for strip in strips] == ["clean", "attacked", "purified"]
    assert [strip.tiles[2].mark for strip in strips[:2]] == ["good", "bad"]
    assert len({strip.tiles[2].caption.partition(", at distance")[0] for strip in strips[:2]}) == 2, "two classes"
    assert client.artifacts.table(outputs["scores"])["map"].to_numpy().mean() == found["dpsh", "dhta", "retpur", "map"]


def test_steps_that_only_query_a_host_give_the_same_rows(measure, retrieval, retpur, monkeypatch, tmp_path):
    keys = {"limit": 4, "attacks": [{**DHTA, "steps": 2}], "defenses": [retpur]}
    beside = measure(**keys)[0].results(samples=True)
    run = Worker.run
    monkeypatch.setattr(
        Worker, "run", lambda self, step, report, _: run(self, step, report, None if step.needs.resident else self)
    )
    remote = Client(home=tmp_path, executor="inline").run(retrieval(**keys)).results(samples=True)
    assert remote.select(["map", "t_map", "psnr"]) == beside.select(["map", "t_map", "psnr"])


def test_a_share_of_the_queries_is_attacked(measure):
    (_, whole), (handle, half) = (measure(attacks=["none", DHTA], threat={"eps": 0.2, "share": s}) for s in (1, 0.5))
    rows = [row for row in handle.results(samples=True).to_pylist() if row["attack"] == "dhta"]
    assert sum(row["attacked"] for row in rows) == 8
    assert all((row["distance"] is not None) == row["attacked"] == (row["t_map"] > 0.6) for row in rows)
    assert (
        whole["dpsh", "dhta", "none", "map"]
        < half["dpsh", "dhta", "none", "map"]
        < whole["dpsh", "none", "none", "map"]
    )


def test_purifier_settings_and_the_limit_redo_nothing_else(steps_of, retrieval, retpur):
    first = steps_of(retrieval(limit=8, attacks=[DHTA], defenses=[retpur]))
    tuned = steps_of(retrieval(limit=8, attacks=[DHTA], defenses=[{**retpur, "scale": 0, "depth": 9, "steps": 1}]))
    assert [kind for kind in first if first[kind].keys() != tuned[kind].keys()] == ["purify", "score"]
    assert [job["models"] for job in first["purify"].values()] == [job["models"] for job in tuned["purify"].values()]
    voting = steps_of(retrieval(limit=8, attacks=[DHTA], defenses=[{**retpur, "votes": 2}]))
    assert first["purify"].keys() < voting["purify"].keys() and len(voting["purify"]) == 6
    larger = steps_of(retrieval(limit=24, attacks=[DHTA], defenses=[retpur]))
    assert [kind for kind in first if not first[kind].keys() <= larger[kind].keys()] == ["score"]


def test_validation_and_test_queries_are_disjoint(measure, retrieval):
    parts = [measure(data={**retrieval()["data"], "part": part})[0] for part in ("validation", "test")]
    validation, test = (set(part.results(samples=True)["sample"].to_pylist()) for part in parts)
    assert len(validation) == len(test) == 12 and not validation & test


def test_every_model_of_images_learns_and_examples_transfer(client, measure, hasher):
    victims = [
        hasher(),
        hasher("dph"),
        hasher("dph", variant="priority", label="priority"),
        hasher("hashnet", bits=128),
    ]
    victims.append(hasher(label="tuned", backbone_rate=0.1, optimiser="sgd", rate=0.5, balance=False))
    handle, found = measure(victims=victims, attacks=["none", {**DHTA, "source": "dph"}])
    for name in ("dpsh", "dph", "priority", "hashnet", "tuned"):
        assert found[name, "none", "none", "map"] > 0.9
        assert found[name, "dhta", "none", "t_map"] > 0.7
    marks = [cell["knowledge"] for cell in client.cells(handle.id) if cell["coordinates"]["attack"] == "dhta"]
    assert marks == ["transfer", "oblivious", "transfer", "transfer", "transfer"]


def test_adversarial_training_lowers_the_white_box_t_map(measure, hasher):
    hard = {"base": hasher(), "eps": 0.05, "steps": 2, "epochs": 8, "rate": 0.01, "threads": 1}
    victims = [hasher(), {"name": "saat", **hard}, {"name": "atrdh", **hard}]
    _, found = measure(victims=victims, attacks=["none", DHTA], threat={"eps": 0.06})
    for name in ("saat", "atrdh"):
        assert found[name, "none", "none", "map"] > 0.9
        assert found[name, "dhta", "none", "t_map"] < found["dpsh", "dhta", "none", "t_map"] - 0.1


def test_every_cross_modal_model_learns(measure, hasher):
    victims = [hasher("dadh", hidden=[32], batch=32, **CROSS), hasher("cpah", hidden=32, **CROSS)]
    victims += [hasher(name, hidden=64, text_weight=0.5, **CROSS) for name in ("dgcpn", "djsrh")]
    _, found = measure(victims=victims)
    assert {key[0] for key, value in found.items() if key[3] == "i2t_map" and value > 0.8} == {
        v["name"] for v in victims
    }


def test_generators_raise_the_t_map_of_queries_that_they_never_saw(client, measure, hasher):
    attacks = ["none", {"name": "ta-dch", **GENERATOR}, {"name": "pros-gan", **GENERATOR, "bounded": True}]
    handle, found = measure(victims=[hasher("cpah", hidden=32, **CROSS)], attacks=attacks)
    for attack in ("ta-dch", "pros-gan"):
        for metric in ("t_map", "i2t_t_map"):
            assert found["cpah", attack, "none", metric] > found["cpah", "none", "none", metric] + 0.15
    warned = {cell["coordinates"]["attack"]: "no radius" in str(cell["warnings"]) for cell in client.cells(handle.id)}
    assert warned == {"none": False, "ta-dch": True, "pros-gan": False}


def test_learned_purifiers_learn_and_guidance_retrains_nothing(measure, steps_of, retrieval, retpur):
    common = {"features": retpur["features"], "steps": 1, "threads": 1, "eps": 0.1, "rate": 0.005}
    gan = {"name": "patchgan", "width": 8, "epochs": 8, **common}
    masked = {"name": "impure", "width": 32, "layers": 1, "epochs": 6, "perceptual_weight": 0.001, **common}
    guided = [{**gan, "scale": 0, "label": "zero"}, {**gan, "scale": 3, "label": "guided"}]
    defenses = ["none", gan, masked, *guided]
    _, found = measure(attacks=["none", DHTA], defenses=defenses, threat={"eps": 0.1})
    assert found["dpsh", "dhta", "patchgan", "psnr"] > found["dpsh", "dhta", "none", "psnr"]
    assert found["dpsh", "none", "impure", "map"] > 0.8
    assert found["dpsh", "dhta", "zero", "psnr"] == found["dpsh", "dhta", "patchgan", "psnr"]
    assert found["dpsh", "none", "guided", "ssim"] > found["dpsh", "none", "patchgan", "ssim"]
    assert len(steps_of(retrieval(defenses=defenses))["restorer"]) == 2


def test_bpda_without_a_purifier_is_pgd(client, measure):
    handle, _ = measure(attacks=[{"name": name, "steps": 3} for name in ("pgd-eot", "bpda-eot")], limit=8)
    first, second = (table["image"] for table in client.examples(handle.id))
    assert first.equals(second)


def test_a_users_encoder_on_multi_label_data(client, measure, retrieval, files, tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    for part in ("train", "test"):
        table = pq.read_table(files / f"{part}.parquet")
        tags = [["abcd"[label], *["e"] * (label < 2)] for label in table["label"].to_pylist()]
        pq.write_table(pa.table({"image": table["image"], "labels": tags}), tmp_path / f"{part}.parquet")
    data = {"database": str(tmp_path / "train.parquet"), "test": str(tmp_path / "test.parquet")}
    own = {"name": "factory", "call": f"{tmp_path}/own.py:build"}
    handle, _ = measure(data=data, victims=[own])
    # Each class has one code, two bits from every other's. Classes a and b share a label.
    places = np.arange(1, 145)
    later = ((49 + (places - 1) * 47 / 143) / (48 + places)).sum() / 3
    expected = [(48 + later) / 96] * 2 + [1, 1]
    assert handle.results(samples=True)["map"].to_pylist() == pytest.approx(expected * 6)

    failed = client.run(retrieval(data=data, victims=[{**own, "call": f"{tmp_path}/own.py:squashed"}]))
    assert "never negative" in client.cells(failed.id)[0]["error"]
    _, found = measure(data={**data, "train": data["database"]})
    assert found["dpsh", "none", "none", "map"] > 0.9


def test_a_users_encoders_of_images_and_of_text_vectors(measure, files, tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    table = pq.read_table(files / "train.parquet")
    vectors = (2 * np.eye(4) - 1)[(table["label"].to_numpy() + 1) % 4]
    pq.write_table(table.set_column(2, "text", pa.array(vectors.tolist())), tmp_path / "items.parquet")
    data = {"database": str(tmp_path / "items.parquet"), "test": str(files / "test.parquet")}
    own = {"name": "factory", "call": f"{tmp_path}/own.py:build", "text": f"{tmp_path}/own.py:shifted"}
    _, found = measure(data=data, victims=[own])
    assert found["factory", "none", "none", "i2t_map"] == pytest.approx(1)


@pytest.mark.parametrize("votes", [1, 2])
def test_a_purifier_defends_a_classifier_too(evaluate, retpur, campaign, votes):
    keys = {"data": {**campaign()["data"], "limit": 4}, "threat": {"eps": 0.3, "budget": 40, "draws": 3}}
    pgd = {"name": "pgd", "steps": 3, "step": 0.5, "adaptive": True}
    rows, found = evaluate(
        **keys, attacks=[pgd], defenses=[[{**retpur, "depth": 5, "steps": 1, "votes": votes}, "sat"]]
    )
    assert {row["outcome"] for row in rows} - {"skipped"} == {"success"}
    assert not any(row["zero_gradient"] for row in rows)
    assert found["pgd", "retpur+sat", "success_rate"]["knowledge"] == "adaptive"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"defenses": ["sat"]}, r"defenses\[0\]: sat defends classifiers"),
        ({"attacks": [{"name": "dhta", "source": "dpsj"}]}, r"attacks\[0\].*Did you mean 'dpsh'"),
        ({"attacks": ["ta-dch"]}, "use pros-gan"),
        ({"threat": {"eps": 8}}, "Try 8/255"),
        ({"victims": [{"name": "saat", "base": "dadh"}]}, "Choose from: dph, dpsh, hashnet"),
        ({"defenses": [{"name": "retpur", "prior": "a/b", "kernel": 4}]}, "should be odd"),
    ],
)
def test_mistakes_are_named_at_planning(client, retrieval, keys, message):
    with pytest.raises(QuintainError, match=message):
        client.plan(retrieval(**keys))


def test_bits_beside_a_base_belong_to_it():
    short, long = {"name": "saat", "bits": 64}, {"name": "saat", "base": {"name": "dpsh", "bits": 64}}
    assert key_of(Hasher.parse(short)) == key_of(Hasher.parse(long))


@pytest.mark.parametrize(
    "path",
    sorted(Path(__file__).parents[3].glob("examples/retpur/*/*.yaml")),
    ids=lambda path: f"{path.parent.name}/{path.stem}",
)
def test_the_examples_are_valid(path):
    for variant, _ in sweeps.expand(YAML(typ="safe").load(path), ["victims", "attacks", "defenses"])[0]:
        campaign = Retrieval.model_validate(variant, context=Shipment({}))
        for entries in (campaign.victims, campaign.attacks, campaign.defenses):
            assert len({entry.title for entry in entries}) == len(entries)


def test_shuffling_the_database_changes_no_attacks_result(measure, files, tmp_path):
    source = "import torch\n\ndef build():\n    torch.manual_seed(0)\n    return torch.nn.Sequential({})\n"
    layers = "torch.nn.Flatten(), torch.nn.LayerNorm(192), torch.nn.Linear(192, 12, bias=False)"
    (tmp_path / "projection.py").write_text(source.format(layers))
    database = pq.read_table(files / "train.parquet")
    pq.write_table(database.take(np.random.default_rng(0).permutation(len(database))), tmp_path / "shuffled.parquet")
    ordered, shuffled = (
        measure(
            data={"database": str(path), "test": str(files / "test.parquet"), "limit": 8},
            victims=[{"name": "factory", "call": f"{tmp_path}/projection.py:build"}],
            attacks=[DHTA | {"steps": 5}, DHTA | {"name": "p2p", "steps": 5}],
        )[1]
        for path in (files / "train.parquet", tmp_path / "shuffled.parquet")
    )
    assert shuffled == pytest.approx(ordered)


def test_a_purifier_is_not_credited_against_an_attack_that_fails_without_it(client, measure, retpur):
    weak = {"name": "dhta", "label": "weak", "steps": 1, "step": 0.01}
    handle, found = measure(attacks=[weak, DHTA], defenses=[retpur], limit=8)
    rates = {key[1]: value for key, value in found.items() if key[3] == "undefended_success_rate"}
    assert rates["weak"] < 0.5 < rates["dhta"]
    doubted = {row["attack"] for row in handle.results().to_pylist() if FAILS_UNDEFENDED in str(row["doubts"])}
    assert "weak" in doubted and "dhta" not in doubted
