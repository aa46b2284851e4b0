import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from quintain.core.errors import QuintainError
from quintain.jobs.cli import app
from quintain.tasks.stego.embedder import Embedder
from quintain.tasks.stego.planes import Plane
from quintain.tasks.stego.ranking.reference import Reference

pytestmark = pytest.mark.slow

GUILTY = "[bold]mallory"
UNFAMILIAR = ("converted", "grainy", "saved")


@pytest.fixture(scope="module")
def suspects(tmp_path_factory, photo):
    """Users with different numbers of colour images. One hides a payload in half of theirs, and three are innocent
    but unlike the covers."""
    folder = tmp_path_factory.mktemp("suspects")
    for number, user in enumerate(["ann", "bo", GUILTY, "dee", "007", "张"]):
        (folder / user / "album").mkdir(parents=True)
        for index in range(8 + 6 * number):
            plane, name = Plane(photo(1000 + 100 * number + index, 44, 50)), f"cover{index}.png"
            if user == GUILTY and index % 2:
                changes = Embedder.parse("s-uniward").prepare(plane)(0.6, np.random.default_rng(index))
                plane, name = plane.changed(changes), f"album/stego{index}.png"
            Image.fromarray(plane.values).convert("RGB").save(folder / user / name)
    for user in UNFAMILIAR:
        (folder / user).mkdir()
        for index in range(20):
            picture = Image.fromarray(photo(5000 + index, 44, 50, grain=0.6 * (user == "grainy")))
            if user == "converted":
                picture.save(file := io.BytesIO(), "JPEG", quality=100)
                picture = Image.open(file)
            picture.save(folder / user / f"{index}.{'jpg' if user == 'saved' else 'png'}", quality=95)
    (folder / "empty").mkdir()
    (folder / "ann" / "notes.txt").write_text("no image")
    Image.new("L", (8, 8)).save(folder / "bo" / "icon.png")
    return folder


@pytest.fixture
def rank(client, stego, tmp_path, monkeypatch):
    monkeypatch.setenv("QUINTAIN_HOME", str(client.settings.home))
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def invoke(folder, *options, **keys):
        (tmp_path / "stego.yaml").write_text(json.dumps(stego(**keys)))
        arguments = ["rank", str(tmp_path / "stego.yaml"), str(folder), "--inline", *options]
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    return invoke


@pytest.mark.parametrize("detector", ["milgcn", "mean-score", "lof"])
def test_the_guilty_user_and_their_images_are_named(rank, suspects, detector):
    detectors = [{"name": "milgcn", "epochs": 1}, "mean-score", "lof"]
    result = rank(suspects, "--json", "--detector", detector, detectors=detectors)
    rows = json.loads(result.stdout)
    assert [row["rank"] for row in rows[:2]] == [1, 2]
    assert [row["finding"] for row in rows] == ["suspect", *["no evidence"] * 5, *["unfamiliar"] * 3]
    assert (rows[0]["user"], rows[0]["images"]) == (GUILTY, 20) and rows[0]["p_value"] <= 0.05
    assert {row["user"]: (row["rank"], row["score"]) for row in rows[6:]} == dict.fromkeys(UNFAMILIAR, (None, None))
    assert rows[0]["noticed"].count("album/stego") == 3
    for said in ("A rank is no proof", "read from them: empty.", "first bo/icon.png"):
        assert said in result.stderr


def test_covers_of_a_users_own_source_make_them_familiar(rank, suspects, covers, photo, tmp_path):
    shutil.copytree(covers, tmp_path / "covers" / "plain")
    (tmp_path / "covers" / "grainy").mkdir()
    for seed in range(100):
        Image.fromarray(photo(9000 + seed, 44, 46, grain=0.6)).save(tmp_path / "covers" / "grainy" / f"{seed}.png")
    data = {"covers": str(tmp_path / "covers"), "source": "folder"}
    rows = json.loads(rank(suspects, "--json", data=data, detectors="mean-score").stdout)
    findings = {row["user"]: row["finding"] for row in rows}
    assert (findings[GUILTY], findings["grainy"], findings["saved"]) == ("suspect", "no evidence", "unfamiliar")


def test_users_of_another_source_are_cleared_by_reembedding_and_ranked_last(rank, suspects, monkeypatch):
    monkeypatch.setattr(Reference, "too_far", lambda _, bag: len(bag) > 14)
    # A setting of its own keeps this ranking out of the other tests' cache.
    result = rank(suspects, "--json", "--set", "suspects.named=2", detectors="lof")
    rows = {row["user"]: row for row in json.loads(result.stdout)}
    cleared = [row for row in rows.values() if "payload that was added" in row["reason"]]
    assert len(cleared) >= 2 and {row["user"] for row in cleared} <= {"dee", "007", "张"}
    assert all((row["finding"], row["p_value"]) == ("no evidence", None) and row["rank"] > 2 for row in cleared)
    assert rows[GUILTY]["finding"] == "unfamiliar"


def test_a_jpeg_that_has_no_room_for_a_payload_does_not_stop_the_ranking(rank, photo, tmp_path):
    blocks = np.random.default_rng(0).integers(50, 200, (6, 6), np.uint8).repeat(8, 0).repeat(8, 1)
    blocks[:8, :4] += 3
    for user, x in {"ann": photo(1), "bo": blocks}.items():
        (tmp_path / "users" / user).mkdir(parents=True)
        Image.fromarray(x).save(tmp_path / "users" / user / "0.jpg", quality=80)
    result = rank(tmp_path / "users", "--json", train={"embedder": "uerd"}, detectors="mean-score")
    assert {row["user"]: row["images"] for row in json.loads(result.stdout)} == {"ann": 1, "bo": 1}
    assert "calls nobody suspect" in " ".join(result.stderr.split())


def test_the_table_and_the_report_show_names_as_text(rank, suspects, client, tmp_path):
    assert GUILTY in rank(suspects).stdout.splitlines()[2]
    client.report(client.list()["id"][0].as_py(), tmp_path / "report.html")
    assert f'{GUILTY}</td><td data-label="finding">suspect</td>' in (tmp_path / "report.html").read_text()


def test_mistakes_are_named(rank, suspects, covers, tmp_path):
    with pytest.raises(QuintainError, match=r"000\.pgm is in no user's folder"):
        rank(covers)
    with pytest.raises(QuintainError, match="Did you mean 'milgcn'"):
        rank(suspects, "--detector", "milgnc")
    with pytest.raises(QuintainError, match="is not a folder"):
        rank(tmp_path / "nowhere")
    with pytest.raises(QuintainError, match="not JPEG files as this detector needs"):
        rank(suspects, train={"embedder": "uerd"}, detectors="lof")
    for user in "ab":
        (tmp_path / "users" / user).mkdir(parents=True)
        (tmp_path / "users" / user / "broken.png").write_bytes(b"not an image")
    with pytest.raises(QuintainError, match=r"Cannot read the image a/broken\.png"):
        rank(tmp_path / "users")
