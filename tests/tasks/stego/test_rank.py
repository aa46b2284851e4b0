import json

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from quintain.core.errors import QuintainError
from quintain.jobs.cli import app
from quintain.tasks.stego.embedder import Embedder
from quintain.tasks.stego.planes import Plane

GUILTY = "[bold]mallory"


@pytest.fixture(scope="module")
def suspects(tmp_path_factory, photo):
    """Six users with different numbers of colour images. One hides a payload in half of theirs."""
    folder = tmp_path_factory.mktemp("suspects")
    for number, user in enumerate(["ann", "bo", GUILTY, "dee", "007", "张"]):
        (folder / user / "album").mkdir(parents=True)
        for index in range(8 + number):
            plane, name = Plane(photo(1000 + 100 * number + index, 44, 50)), f"cover{index}.png"
            if user == GUILTY and index % 2:
                changes = Embedder.parse("s-uniward").prepare(plane)(0.6, np.random.default_rng(index))
                plane, name = plane.changed(changes), f"album/stego{index}.png"
            Image.fromarray(plane.values).convert("RGB").save(folder / user / name)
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
    assert [row["rank"] for row in rows[:2]] == [1, 2] and len(rows) == 6
    assert (rows[0]["user"], rows[0]["images"]) == (GUILTY, 10)
    assert rows[0]["noticed"].count("album/stego") == 3
    for said in ("A rank is no proof", "read from them: empty.", "first bo/icon.png"):
        assert said in result.stderr


def test_the_table_shows_names_as_text(rank, suspects):
    assert GUILTY in rank(suspects).stdout.splitlines()[2]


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
