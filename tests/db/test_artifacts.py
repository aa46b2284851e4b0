import errno
import os

import pyarrow as pa
import pytest
from engine_kit import until
from moto.server import ThreadedMotoServer

from quintain.core.errors import QuintainError
from quintain.db.artifacts import Artifacts
from quintain.jobs import Client


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    options = f"endpoint_override=127.0.0.1:{server.get_host_and_port()[1]}&scheme=http&region=us-east-1"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        uri = f"s3://key:hunter2@bucket/quintain?{options}&allow_bucket_creation=true"
        pa.fs.FileSystem.from_uri(uri)[0].create_dir("bucket")
        yield uri
    server.stop()


@pytest.fixture(params=["local", "s3"])
def artifacts(request, tmp_path):
    return Artifacts(str(tmp_path / "store") if request.param == "local" else request.getfixturevalue("s3"))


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


def test_a_full_disk_leaves_no_half_written_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(QuintainError, match="is full"):
        Artifacts(str(tmp_path)).put(b"result")
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


@pytest.mark.slow
def test_a_campaign_on_s3_gives_the_rows_of_a_local_one(s3, tmp_path, campaign, evaluate):
    handle = Client(home=tmp_path, artifacts=s3, executor="inline").run(campaign())
    assert handle.results(samples=True).drop_columns("campaign").to_pylist() == evaluate()[0]
    assert not (tmp_path / "artifacts").exists()
    handle.client.collect(grace=0)
    assert handle.client.query("SELECT count(*) AS n FROM samples").to_pylist() == [{"n": 64}]
    handle.client.delete(handle.id)
    assert handle.client.collect(grace=0)["removed"] and not handle.client.artifacts.files("objects")
