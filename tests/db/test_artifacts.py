import errno
import io
import os

import pyarrow as pa
import pytest
from engine_kit import until

from quintain.core.errors import QuintainError
from quintain.db.artifacts import Artifacts
from quintain.jobs import Client


@pytest.fixture(params=["local", "s3"])
def artifacts(request, tmp_path):
    return Artifacts(
        str(tmp_path / "store") if request.param == "local" else request.getfixturevalue("s3").url("quintain")
    )


def test_round_trips(artifacts, tmp_path):
    table = pa.table({"a": [1, None], "b": ["=x", "é"]})
    assert artifacts.table(artifacts.put(table)).equals(table)
    assert artifacts.put(b"one") == artifacts.put(b"one") != artifacts.put(b"two")
    artifacts.place(artifacts.put(b"one"), tmp_path / "placed")
    assert (tmp_path / "placed").read_bytes() == b"one"
    assert artifacts.checkpoint("key") is None
    for state in (b"first", b"second"):
        artifacts.save_checkpoint("key", state)
    assert artifacts.checkpoint("key") == b"second"
    artifacts.drop_checkpoint("key")
    assert artifacts.checkpoint("key") is None


def test_storing_a_file_again_makes_it_new_and_removing_it_leaves_nothing(artifacts):
    name = artifacts.put(b"again")
    [file] = [file for file in artifacts.files("objects") if file.base_name == name]
    first = artifacts.last_wanted(file)
    until(lambda: artifacts.put(b"again") and artifacts.last_wanted(file) > first, 10)
    artifacts.remove(file)
    assert not artifacts.has(name) and name not in [mark.base_name for mark in artifacts.files("renewals")]


def test_a_missing_artifact_points_at_the_setting_without_its_password(artifacts):
    with pytest.raises(QuintainError, match="QUINTAIN_ARTIFACTS") as caught:
        artifacts.data("0" * 64)
    assert "hunter2" not in str(caught.value)


def test_a_large_file_is_uploaded_in_parts_and_never_copied(s3):
    """S3 refuses to copy an object of more than 5 GiB."""
    artifacts, content = Artifacts(s3.url("large")), os.urandom(11 * 2**20)
    with s3.counting() as requests:
        name = artifacts.put(content)
    assert requests["UploadPart"] == 2 and not requests["Copy"]
    assert artifacts.data(name) == content


def test_an_upload_that_breaks_off_leaves_nothing(s3):
    class Failing(io.BytesIO):
        def read(self, size=-1):
            if self.tell():
                raise OSError(errno.EIO, "Input/output error")
            return super().read(4)

    artifacts = Artifacts(s3.url("broken"))
    with pytest.raises(OSError, match="Input/output"):
        artifacts.put_file(Failing(b"half of it"))
    assert artifacts.files("objects") == []


def test_a_full_disk_leaves_no_half_written_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(QuintainError, match="is full"):
        Artifacts(str(tmp_path)).put(b"result")
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


@pytest.mark.slow
def test_a_campaign_on_s3_gives_the_rows_of_a_local_one(s3, tmp_path, campaign, evaluate):
    handle = Client(home=tmp_path, artifacts=s3.url("campaign"), executor="inline").run(campaign())
    assert handle.results(samples=True).drop_columns("campaign").to_pylist() == evaluate()[0]
    assert not (tmp_path / "artifacts").exists()
    handle.client.collect(grace=0)
    assert handle.client.query("SELECT count(*) AS n FROM samples").to_pylist() == [{"n": 64}]
    handle.client.delete(handle.id)
    assert handle.client.collect(grace=0)["removed"] and not handle.client.artifacts.files("objects")
