import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from quintain.core import registry
from quintain.core.errors import QuintainError
from quintain.core.pictures import PICTURES
from quintain.db import results
from quintain.tasks.images.data.unlabelled import open_source
from quintain.tasks.stego.covers import CoverData

pytestmark = pytest.mark.slow

EXAMPLES = sorted((Path(__file__).parents[3] / "examples" / "milgcn").glob("*/*.yaml"))


@pytest.fixture(scope="module")
def run(client, stego):
    """Runs a campaign, and returns its handle and a function that finds the one metric row with some values."""

    def go(**keys):
        handle = client.run(stego(**keys))
        assert handle.status()["state"] == "done", [cell["error"] for cell in client.cells(handle.id)]
        rows = handle.results().to_pylist()

        def find(metric="top1_accuracy", **place):
            [row] = [row for row in rows if {"metric": metric, **place}.items() <= row.items()]
            return row

        return handle, find

    return go


def test_every_detector_finds_a_heavy_payload_and_nothing_in_none(run):
    detectors = registry.everything("detector")
    listed = [{"name": each.registered, **({"epochs": 1, "bags": 8} if each.learns else {})} for each in detectors]
    _, find = run(detectors=listed, payloads=[0, 0.6], cost=True)
    assert len(listed) == 11
    for name in (each["name"] for each in listed):
        assert find(detector=name, payload=0.6)["value"] >= 0.9, name
        assert find(detector=name, payload=0)["value"] <= 0.25, name
        assert 4 < find("mean_rank", detector=name, payload=0)["value"] < 7, name
    assert find("parameters", detector="milnn", payload=0)["value"] == 64 * 65 + 65
    assert find("flops_per_user", detector="milnn", payload=0)["value"] == 2 * 64 * (12 * 64 + 1)
    assert find("precision_at_0.5", detector="mean-score", payload=0)["value"] is None
    assert find("precision_at_0.5", detector="mean-score", payload=0.6)["value"] > 0.9


def test_sweeps_share_their_trials_and_a_larger_count_only_adds(run, client):
    keys = {"embedders": ["s-uniward", "hill"], "shares": [0, 0.1, 1]}
    keys |= {"detectors": ["milgcn", "mean-score"], "train": {"payloads": [0.4, 0.6], "shares": [0.2, 0.5, 1]}}
    trials = {"count": 50, "users": 10, "images": [4, 12]}
    handle, find = run(**keys, trials=trials)
    place = {"detector": "milgcn", "embedder": "hill", "images": 12}
    ranks = [find("mean_rank", **place, share=share)["value"] for share in (0, 0.1, 1)]
    assert ranks[0] > ranks[1] >= ranks[2] == 1
    rows = handle.results(samples=True).drop_columns("campaign").to_pylist()
    assert all((row["outcome"] == "failure") == (row["rank"] == 1) for row in rows)
    crowds = {(row["detector"], row["images"], row["sample"], row["best_innocent_score"]) for row in rows}
    assert len(crowds) == 2 * 2 * 50
    assert "left out: 1" in " ".join(client.cells(handle.id)[0]["warnings"])

    more, _ = run(**keys, trials={**trials, "count": 60})
    assert [r for r in more.results(samples=True).drop_columns("campaign").to_pylist() if r["sample"] < 50] == rows


def test_a_cell_stores_scores_and_pictures(run, client):
    handle, find = run(shares=[0.5])
    key = client.cells(handle.id)[0]["summary_key"]
    query = results.sa.select(results.steps.c.outputs).where(results.steps.c.key == key)
    outputs = results.rows(client.database, query)[0]["outputs"]
    scores = client.artifacts.table(outputs["scores"])
    assert np.mean(scores["top1_accuracy"]) == find(detector="milgcn")["value"]
    _, attention, guilty, innocent = PICTURES.validate_json(client.artifacts.data(outputs["pictures"]))
    assert [len(series.y) for series in attention.series] == [6, 6]
    assert sum(sum(series.y) for series in attention.series) == pytest.approx(1)
    assert np.diagonal(guilty.values).tolist() == np.diagonal(innocent.values).tolist() == [1] * 12


def test_validation_deals_other_covers(run, client, covers):
    first, _ = run()
    data = {"covers": str(covers), "part": "validation"}
    second, _ = run(data=data)
    drawn = [client.cells(handle.id)[0]["warnings"][0].split()[5] for handle in (first, second)]
    assert drawn == ["56", "25"]


def test_matched_training_and_other_settings_run(run):
    detectors = [
        {"name": "milgcn", "inputs": "standardised", "optimiser": "sgd", "paired": False, "epochs": 1},
        {"name": "sagcn", "readout": "flatten", "images": 5, "epochs": 1, "bags": 8},
    ]
    train = {"payloads": 0.1, "shares": [0.5, 1], "matched": True}
    _, find = run(detectors=detectors, train=train, trials={"count": 40, "users": 10, "images": 5, "distinct": True})
    assert find(detector="milgcn")["value"] > 0.8 and find(detector="sagcn")["value"] > 0.8


@pytest.mark.parametrize("name", ["xunet", "ssgan"])
def test_a_network_is_trained_and_extracts_from_mixed_sizes(run, name):
    features = {"name": name, "epochs": 4 if name == "xunet" else 1, "batch": 8}
    _, find = run(features=features, detectors="mean-score")
    assert find()["value"] > 0.6


def test_jpeg_training_carries_over_to_another_embedder(run, photo, tmp_path):
    for seed in range(120):
        Image.fromarray(photo(seed, 64, 64, grain=4)).save(tmp_path / f"{seed}.jpg", quality=85)
    train = {"embedder": "uerd", "payloads": 0.6}
    keys = {"embedders": ["j-uniward", "uerd"], "detectors": "mean-score", "screen": {"epochs": 20}}
    _, find = run(data={"covers": str(tmp_path)}, features="dctr", train=train, **keys)
    assert find(embedder="j-uniward")["value"] > 0.4 and find(embedder="uerd")["value"] > 0.6


def test_tiles_of_one_photograph_stay_in_one_part(photo, tmp_path):
    cells = []
    for seed in range(60):
        buffer = io.BytesIO()
        Image.fromarray(photo(seed)).save(buffer, "PNG")
        cells.append({"bytes": buffer.getvalue()})
    table = pa.table({"image": cells, "Photo": [f"p{row % 20}" for row in range(60)]})
    for index in range(2):
        pq.write_table(table[30 * index :][:30], tmp_path / f"{index}.parquet", row_group_size=7)
    source, data = open_source(tmp_path), CoverData(covers={"manifest": ""})
    parts = [data.rows(source, part, 0) for part in ("train", "validation", "test")]
    assert sorted(row for part in parts for row in part) == list(range(60))
    assert [len({row % 20 for row in part}) for part in parts] == [10, 3, 7]
    assert [file for file, _ in source.read(parts[2])] == [cells[row]["bytes"] for row in parts[2]]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"embedders": ["nsf5"]}, r"embedders\[0\]: nsf5 is a jpeg embedder"),
        ({"features": "jrm"}, "features: jrm reads JPEG coefficients"),
        ({"data.quality": 80}, "data.quality: is for JPEG"),
        ({"data.split": [0.5, 0.5, 0.5]}, "data.split: should add up to 1"),
        ({"data.split": [0.5, 0, 0.5], "data.part": "validation"}, "leaves 0 of the 161 photographs for validation"),
        ({"payloads": [40]}, r"payloads\[0\]: should be less than 1"),
        ({"trials.distinct": True}, "trials.distinct: needs users × images covers"),
        ({"trials.users": 5000, "trials.images": 5000}, "at most 1,000,000"),
        ({"detectors": {"name": "sagcn", "readout": "flatten"}}, "flattens bags of exactly 5"),
        ({"detectors": ["lof", "lof"]}, "the label 'lof' is taken"),
    ],
)
def test_mistakes_are_named_before_running(client, stego, overrides, message):
    with pytest.raises(QuintainError, match=message):
        client.plan(stego(), overrides)


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: f"{file.parent.name}-{file.stem}")
def test_examples_plan(client, covers, file):
    plan = client.plan(file, {"data.covers": str(covers), "trials.count": 1})
    assert plan["name"] == f"milgcn-{file.stem}-{file.parent.name}"
    assert len({tuple(cell.values()) for cell in plan["cells"]}) == len(plan["cells"]) > 0
