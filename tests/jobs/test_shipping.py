"""Which files a path names, and so which cache key it gets."""

import json

import pytest

from quintain.db.artifacts import Artifacts
from quintain.jobs.planning.input_cache import InputCache
from quintain.jobs.planning.shipping import ship


@pytest.fixture
def shipped(tmp_path):
    """The manifest of a path, and the names in it."""
    for name in ("cat/1.png", "cat/old/2.png", "dog/1.png", "dog/.DS_Store", "__MACOSX/cat/1.png", ".cache/3.png"):
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "photos" / name).write_text(name)
    artifacts = Artifacts(str(tmp_path / "store"))

    def run(pattern):
        manifest = ship(f"images:{pattern}", tmp_path, InputCache(artifacts, tmp_path))["manifest"]
        return manifest, list(json.loads(artifacts.data(manifest))["files"])

    return run


@pytest.mark.parametrize("glob", ["photos/*", "photos/*/", "photos/**", "photos/**/*.png", "{}/photos/cat/../**/*"])
def test_a_folder_and_a_glob_over_its_files_are_one_input(shipped, tmp_path, glob):
    assert shipped(glob.format(tmp_path)) == shipped("photos")
    assert shipped("photos")[1] == ["cat/1.png", "cat/old/2.png", "dog/1.png"]


def test_a_glob_that_matches_one_class_keeps_its_folder(shipped):
    assert shipped("photos/d*/*.png")[1] == ["dog/1.png"]


def test_a_wildcard_may_also_find_the_folder_of_classes(shipped):
    assert shipped("pho*/*/1.png")[1] == ["cat/1.png", "dog/1.png"]


def test_links_are_followed_but_not_round_a_loop(shipped, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/1.png").write_text("a bird")
    (tmp_path / "photos/bird").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "photos")
    (tmp_path / "photos/dog/up").symlink_to("../..")
    assert shipped("photos")[1] == ["bird/1.png", "cat/1.png", "cat/old/2.png", "dog/1.png"]
