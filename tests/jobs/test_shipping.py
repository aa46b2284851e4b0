"""Which files a path names, which of them are stored and read, and what a node then gets."""

import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from quintain.core.errors import Damaged, QuintainError
from quintain.core.files import Files, ImageFiles
from quintain.core.plan import WantedImages
from quintain.db.artifacts import Artifacts
from quintain.jobs.planning import known_files, packing
from quintain.jobs.planning.input_cache import InputCache
from quintain.jobs.planning.origins import Directory
from quintain.jobs.planning.pack_index import PackIndex
from quintain.jobs.planning.shipping import ship, ship_images


@pytest.fixture
def shipped(tmp_path):
    """The manifest of a path, and the names in it."""
    for name in ("cat/1.png", "cat/old/2.png", "dog/1.png", "dog/.DS_Store", "__MACOSX/cat/1.png", ".cache/3.png"):
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "photos" / name).write_text(name)
    artifacts = Artifacts(str(tmp_path / "store"))

    def run(pattern):
        stored = ship(f"images:{pattern}", tmp_path, InputCache(artifacts, tmp_path))
        return stored["manifest"], PackIndex.load(stored["packed"], artifacts).names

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


def write_files(folder, count, suffix="png"):
    """Files of 100 bytes in two class folders. Returns their contents by name."""
    rng = random.Random(str(folder.name))
    contents = {f"{number % 2}/{number:04}.{suffix}": rng.randbytes(100) for number in range(count)}
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return dict(sorted(contents.items()))


def submit(path, inputs, rows=None, kind=ImageFiles):
    """Ship an input and some of its listed images, as a client does."""
    stored = {"": ship(f"{kind.role}:{path}", Path(), inputs)}
    assert "error" not in stored[""], stored
    if rows is not None:
        ship_images([WantedImages(files=Files(**stored[""]), rows=rows)], stored, inputs)
    return kind(**stored[""])


@pytest.fixture
def machine(tmp_path):
    """Makes a process's view of a machine's cache, on a local store or on the one given."""
    return lambda name="client", store=None: InputCache(Artifacts(store or str(tmp_path / "store")), tmp_path / name)


@pytest.fixture
def settled(monkeypatch):
    """Files count as old as soon as they are written."""
    monkeypatch.setattr(known_files, "_SETTLING", 0)


def overwrite(path):
    """Other contents, with the same size and time."""
    before, content = path.stat(), path.read_bytes()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(content[::-1])
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_requests_follow_bytes_and_each_node_fetches_once(s3, machine, tmp_path):
    counts = []
    for count in (20, 1000):
        contents, store = write_files(tmp_path / f"set{count}", count), s3.url(f"store{count}")
        with s3.counting() as shipping:
            files = submit(tmp_path / f"set{count}", machine(store=store), range(count))
        workers = [files.folder(machine("node", store)) for _ in range(4)]
        with s3.counting() as reading, ThreadPoolExecutor(4) as threads:
            read = list(threads.map(lambda folder: list(folder.read(folder.names)), workers))
        assert read == [list(contents.values())] * 4 and reading["GET"] == 1
        counts.append(shipping.total())
    assert counts[0] == counts[1]


def test_a_whole_file_is_fetched_once_by_a_nodes_workers(s3, machine, tmp_path):
    (tmp_path / "weights").write_bytes(b"weights")
    files = submit(tmp_path / "weights", machine(store=s3.url("whole")), kind=Files)
    with s3.counting() as requests, ThreadPoolExecutor(4) as threads:
        paths = list(threads.map(lambda _: machine("node", s3.url("whole")).fetch(files), range(4)))
    assert [path.read_bytes() for path in paths] == [b"weights"] * 4
    assert requests["GET"] == 4 + 1  # Each reads the manifest.


def test_many_small_files_of_any_kind_travel_in_one_pack(machine, tmp_path):
    contents = write_files(tmp_path / "texts", 200, "txt")
    files = submit(tmp_path / "texts", inputs := machine(), kind=Files)
    assert len(inputs.artifacts.files("objects")) < 10
    overwrite(tmp_path / "texts/1/0077.txt")
    edited = submit(tmp_path / "texts", inputs, kind=Files)
    first, second = inputs.fetch(files), inputs.fetch(edited)
    assert {name: (first / name).read_bytes() for name in contents} == contents
    assert edited.key != files.key and (second / "1/0077.txt").read_bytes() == contents["1/0077.txt"][::-1]


def test_a_file_is_read_again_only_once_it_has_changed(machine, tmp_path, settled, monkeypatch):
    write_files(tmp_path / "set", 100)
    (tmp_path / "large").write_bytes(random.Random(0).randbytes(2**20 + 1))

    def keys():
        images = submit(tmp_path / "set", machine(), range(100))
        return images.key, submit(tmp_path / "large", machine(), kind=Files).key

    first = keys()
    with monkeypatch.context() as patch:
        for owner, name in ((Directory, "read"), (Directory, "digest"), (InputCache, "_put_file")):
            patch.setattr(owner, name, None)
        assert keys() == first
    overwrite(tmp_path / "set/1/0003.png")
    overwrite(tmp_path / "large")
    assert set(keys()).isdisjoint(first)


def test_submitting_again_stores_nothing_and_a_small_part_gets_a_pack_of_its_own(
    machine, tmp_path, settled, monkeypatch
):
    monkeypatch.setattr(packing, "_PACK_BYTES", 2000)
    contents = write_files(tmp_path / "set", 100)
    first = submit(tmp_path / "set", inputs := machine(), range(100))
    assert submit(tmp_path / "set", inputs, range(100)) == first
    assert list(first.folder(inputs).read(list(contents))) == list(contents.values())
    few = submit(tmp_path / "set", inputs, range(0, 100, 20))
    assert [len(PackIndex.load(files.packed, inputs.artifacts).packs) for files in (first, few)] == [5, 1]


def test_a_large_files_stored_copy_is_compared_again_once_it_is_written_to(machine, tmp_path, settled):
    (tmp_path / "large").write_bytes(content := random.Random(0).randbytes(2**20 + 1))
    submit(tmp_path / "large", inputs := machine(), kind=Files)
    overwrite(Path(max(inputs.artifacts.files("objects"), key=lambda file: file.size).path))
    assert inputs.fetch(submit(tmp_path / "large", inputs, kind=Files)).read_bytes() == content


@pytest.mark.parametrize("damage", [overwrite, Path.unlink])
def test_a_damaged_pack_gives_way_to_the_users_files_and_is_shipped_again(machine, tmp_path, settled, damage):
    contents = write_files(tmp_path / "set", 100)
    files = submit(tmp_path / "set", inputs := machine(), range(100))
    damage(Path(max(inputs.artifacts.files("objects"), key=lambda file: file.size).path))
    assert list(files.folder(inputs).read(list(contents))) == list(contents.values())
    assert "missing or damaged" in inputs.repairs[0]
    (tmp_path / "set").rename(tmp_path / "moved")
    with pytest.raises(Damaged):
        list(files.folder(machine()).read(list(contents)))
    (tmp_path / "moved").rename(tmp_path / "set")
    submit(tmp_path / "set", machine(), range(100))
    shutil.rmtree(tmp_path / "set")
    assert list(files.folder(machine()).read(list(contents))) == list(contents.values())


def test_files_on_a_shared_disk_have_the_keys_of_copies_and_may_not_change(machine, tmp_path, settled):
    contents = write_files(tmp_path / "a set", 100)
    table = tmp_path / "a set/0/0000.png"
    images = submit((tmp_path / "a set").as_uri(), client := machine(), range(100))
    whole = submit(table.as_uri(), client, kind=Files)
    stored = b"".join(Path(file.path).read_bytes() for file in client.artifacts.files("objects"))
    assert not any(content in stored for content in contents.values())
    assert images.key == submit(tmp_path / "a set", client, range(100)).key

    node, modified = machine("node"), table.stat().st_mtime_ns
    assert list(images.folder(node).read(list(contents))) == list(contents.values())
    assert node.fetch(whole).resolve() == table and table.stat().st_mtime_ns == modified
    node.confirm()
    overwrite(table)
    for use in (
        node.confirm,
        lambda: machine("node").fetch(whole),
        lambda: next(images.folder(node).read(["0/0000.png"])),
    ):
        with pytest.raises(QuintainError, match=r"0000\.png has changed since the campaign was submitted"):
            use()


@pytest.mark.slow
def test_objects_on_s3_are_read_in_place_and_once_on_a_node(s3, machine):
    contents = {f"{kind}/{number}.png": f"{kind} {number}".encode() for kind in ("cat", "dog") for number in range(3)}
    for name, content in {**contents, ".cache/x.png": b"hidden", "notes.md": b"stray"}.items():
        s3.write(f"pets/{name}", content)
    url = s3.url("pets", keys="")
    with s3.counting() as requests:
        files = submit(url, machine(), [1, 4])
    assert requests["GET"] <= 2  # They list the folder.
    assert submit(s3.url("pe*/*/?.png", keys=""), machine()).manifest == files.manifest
    with s3.counting() as requests:
        for _ in range(2):
            assert list(files.folder(machine("node")).read(["cat/1.png", "dog/1.png"])) == [b"cat 1", b"dog 1"]
    assert requests["GET"] == 2
    assert machine("node").fetch(submit(s3.url("pets/notes.md", keys=""), machine(), kind=Files)).read_text() == "stray"

    s3.write("pets/cat/1.png", b"cat X")
    assert submit(url, machine(), [1, 4]).key != files.key
    with pytest.raises(QuintainError, match=r"s3://bucket/pets/cat/1\.png has changed"):
        list(files.folder(machine("other")).read(["cat/1.png"]))


@pytest.mark.parametrize(
    ("url", "message"),
    [("s3://key:hunter2@bucket/pets", "may hold no keys"), ("gs://bucket/a", "gs://"), ("file://a", "absolute path")],
)
def test_a_url_that_cannot_be_used_is_refused(machine, url, message):
    error = ship(f"images:{url}", Path(), machine())["error"]
    assert message in error and "hunter2" not in error
