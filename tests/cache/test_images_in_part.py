"""Of a folder of images, a campaign ships and is keyed on only those that it reads."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sqlalchemy as sa
from PIL import Image

from quintain.core.errors import QuintainError
from quintain.core.submission import Submission
from quintain.db.campaigns import rows
from quintain.db.schema import steps
from quintain.jobs.planning.document import JobFile

pytestmark = pytest.mark.slow


@pytest.fixture
def project(inline_project, toy):
    """It has 400 bitmaps of one size in class folders, and the same in the same order as Parquet."""
    project = inline_project
    table = sorted(pq.read_table(toy / "train.parquet").to_pylist(), key=lambda row: row["label"])
    project.images = [project.folder / f"images/{row['label']}/{number:03}.bmp" for number, row in enumerate(table)]
    for path, row in zip(project.images, table, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.open(io.BytesIO(row["image"]["bytes"])).save(path)
    pq.write_table(pa.Table.from_pylist(table), project.folder / "same.parquet")
    project.model()
    project.keys |= {"data": {"test": "images", "limit": 8}, "shard": 4}
    [project.client] = project.workspaces
    return project


def stored_rows(project):
    objects = b"".join(Path(file.path).read_bytes() for file in project.client.artifacts.files("objects"))
    return {row for row, path in enumerate(project.images) if path.read_bytes() in objects}


def invert(path):
    Image.fromarray(255 - np.array(Image.open(path))).save(path)


def test_only_a_change_to_an_image_that_is_read_runs_anything_again(project):
    attacked = [row["sample"] for row in project.rows(project.client)]
    surveyed = set(np.linspace(0, 399, 64).astype(int).tolist())
    assert stored_rows(project) == {*attacked, *surveyed}

    for name in ("notes.txt", "predictions.csv", "features.npz", "2/sources.pdf"):
        project.write(f"images/{name}", "000.bmp,3\n001.bmp,3\n")
    shutil.copy(project.images[0], project.folder / "images/cover.bmp")
    for row in set(range(400)) - stored_rows(project):
        project.images[row].write_bytes(b"no image")
    assert project.is_cached()

    invert(project.images[edited := next(row for row in attacked[4:] if row not in surveyed)])
    assert f"{edited:03}.bmp changed" in project.client.plan(project.file())["reasons"][0]["why"]
    project.agreed()


def test_a_larger_limit_ships_and_runs_only_what_is_new(project):
    project.rows(project.client)
    handle = project.client.run(project.file(data={"test": "images", "limit": 16}))
    shards = rows(project.client.database, sa.select(steps.c["title", "attempts"]).filter_by(campaign_id=handle.id))
    assert {step["title"].split()[-1] for step in shards if "images" in step["title"] and step["attempts"]} == {
        "9-12",
        "13-16",
    }


@pytest.mark.parametrize(
    "keys",
    [
        {"attacks": ["hopskipjump", "auto"], "threat": {"eps": 0.04, "budget": 30, "access": "label"}},
        {"attacks": ["hopskipjump"], "threat": {"eps": 0.04, "budget": 30, "target": {"grid": ["random", "next", 1]}}},
        {"attacks": [{"name": "pgd", "surrogate": {"name": "factory", "call": "model.py:build"}}, "none"]},
        {"defenses": [{"name": "feature-squeezing", "median": 1}]},
    ],
    ids=["exemplars", "targets", "transfer", "calibration"],
)
def test_the_rows_are_those_of_data_that_is_shipped_whole(project, keys):
    whole = project.rows(project.client, **keys, data={"test": "same.parquet", "limit": 8})
    assert project.rows(project.client, **keys) == whole
    assert "error" not in {row["outcome"] for row in whole}


def test_an_export_runs_without_the_folder_and_needs_it_only_for_other_images(project):
    client, first = project.client, project.rows(project.client)
    exported = client.export(project.last[client].id)

    def run(**overrides):
        return client.run(exported, overrides, fresh=True).results(samples=True).drop_columns("campaign").to_pylist()

    other = project.rows(project.new_workspace(), seed=1)
    (project.folder / "images").rename(project.folder / "moved")
    client.collect(grace=0)
    shutil.rmtree(client.settings.home / "inputs")
    assert run() == first
    with pytest.raises(QuintainError, match=r"not stored yet, but cannot copy .*images/\d/\d+\.bmp"):
        run(seed=1)
    (project.folder / "moved").rename(project.folder / "images")
    assert run(seed=1) == other


def test_comparisons_see_an_edit_that_keeps_a_files_size_and_pair_two_limits(project):
    client = project.client
    first = client.run(project.file())
    larger = client.run(project.file(data={"test": "images", "limit": 16}))
    with pytest.warns(UserWarning, match="Only the|data.limit") as said:
        assert client.compare(first.id, larger.id)["paired"].to_pylist()[0]
    assert not any("data.test" in str(warning.message) for warning in said)
    invert(project.images[first.results(samples=True)["sample"][0].as_py()])
    with pytest.warns(UserWarning, match=r"The data differ: data\.test"):
        client.compare(first.id, client.run(project.file()).id)


def test_a_search_ships_both_parts_and_what_its_choices_read(project):
    def found(test):
        campaign = {**project.keys, "data": {"test": str(project.folder / test), "limit": 8}}
        campaign["victims"] = [{"name": "factory", "call": f"{project.folder}/model.py:build"}]
        search = {
            "campaign": campaign | {"attacks": ["hopskipjump"]},
            "space": {"threat.target": {"choice": ["next", 2]}},
            "objective": {"metric": "robust_accuracy", "mode": "min"},
            "trials": 2,
        }
        findings = project.client.search(search).findings()
        return [(trial["params"], trial["value"], trial["complete"]) for trial in findings["trials"]]

    trials = found("images")
    assert trials == found("same.parquet") and all(complete for *_, complete in trials)
    assert len(stored_rows(project)) < 400


def test_a_colour_image_that_is_attacked_among_grey_ones_keeps_its_colour(project):
    attacked = [row["sample"] for row in project.rows(project.client)]
    coloured = next(row for row in attacked if row not in np.linspace(0, 399, 64).astype(int))
    for path in project.images[:coloured] + project.images[coloured + 1 :]:
        Image.open(path).convert("L").save(path)
    assert not any("converted" in note for note in project.client.plan(project.file())["notes"])
    Image.open(project.images[coloured]).convert("L").save(project.images[coloured])
    assert any("converted" in note for note in project.client.plan(project.file())["notes"])


def keys_of(project, campaign):
    plan = project.client._plan(JobFile.load(project.write("other.yaml", json.dumps(campaign))), {}, Submission("test"))
    return {step.key: step.title for step in plan.steps}


def test_retrieval_ships_its_database_and_only_the_queries_that_it_asks(project):
    project.write("train.csv", "".join(f"{path},{path.parent.name}\n" for path in project.images[::10]))
    campaign = {"family": "retrieval", "victims": [{"name": "dpsh", "backbone": "small-cnn"}], "attacks": ["dhta"]}

    def steps_at(limit):
        return keys_of(project, campaign | {"data": {"train": "train.csv", "test": "images", "limit": limit}})

    small, large = steps_at(8), steps_at(16)
    assert all(title.startswith("score") for key, title in small.items() if key not in large)
    assert set(range(0, 400, 10)) < stored_rows(project) and len(stored_rows(project)) <= 40 + 64 + 16
    invert(project.images[min(set(range(400)) - stored_rows(project))])
    assert steps_at(16) == large
    invert(project.images[10])
    assert not steps_at(16).keys() & large.keys()


def test_stego_ships_only_the_covers_within_its_limit(project):
    campaign = {"family": "stego", "data": {"covers": "images", "limit": 40}, "embedders": ["hill"], "payloads": [0.4]}
    campaign |= {"detectors": ["milgcn"]}
    before = keys_of(project, campaign)
    assert set() < stored_rows(project) <= set(range(40))
    invert(project.images[40])
    project.write("images/notes.txt", "stray")
    assert keys_of(project, campaign) == before
    invert(project.images[min(stored_rows(project))])
    assert keys_of(project, campaign) != before
