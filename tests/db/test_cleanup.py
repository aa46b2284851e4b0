import os
import time

import pytest
from engine_kit import bowl_search
from history_kit import held, store

from quintain.core.errors import QuintainError
from quintain.db import campaigns, schema
from quintain.jobs import Client

NES = ("nes", "sat")


@pytest.fixture
def past(db_url, tmp_path):
    client = Client(home=tmp_path, db_url=db_url, executor="inline")
    yield client
    client.database.engine.dispose()


def names(client):
    return {file.base_name for file in client.artifacts.files("objects")}


def age(client):
    for file in client.artifacts.files("objects"):
        os.utime(file.path, (time.time() - 7200,) * 2)


def test_collecting_takes_only_what_the_deleted_campaign_alone_used(past):
    kept = store(past, {NES: held(10)})
    wanted = names(past)
    with pytest.raises(QuintainError, match="cannot be empty"):
        past.delete("")
    gone = store(past, {NES: held(10), ("pgd", "sat"): held(20)})
    assert past.collect()["removed"] == 0
    assert past.delete(gone) == 1 and past.list()["id"].to_pylist() == [kept]
    everything = names(past)
    foretold = past.collect(dry_run=True)
    assert names(past) == everything and len(campaigns.rows(past.database, schema.cache.select())) == 4
    assert past.collect() == foretold and foretold["removed"] == 3
    assert names(past) == wanted and len(campaigns.rows(past.database, schema.cache.select())) == 2


def test_what_work_under_way_may_want_is_spared(past):
    running = store(past, {NES: None}, state="running")
    [key, _] = [row["key"] for row in campaigns.rows(past.database, schema.steps.select())]
    past.artifacts.save_checkpoint(key, b"weights")
    shipped_again, _ = past.artifacts.put(b"data"), past.artifacts.put(b"forgotten")
    age(past)
    past.artifacts.put(b"data")
    uncommitted = past.artifacts.put(b"result")
    assert past.collect()["spared"] == 2 and names(past) == {shipped_again, uncommitted}
    past.collect(grace=0)
    assert not names(past) and past.artifacts.checkpoint(key) == b"weights"

    ended = store(past, {NES: held(1)})
    with pytest.raises(QuintainError, match="is running"):
        past.delete(ended, running)
    assert len(past.list()) == 2


@pytest.mark.slow
def test_a_real_campaign_keeps_its_inputs_and_leaves_nothing_behind(tmp_path, campaign):
    client = Client(home=tmp_path, executor="inline")
    first = client.run(campaign(threat={"eps": 0.04, "budget": 5}))
    second = client.run(client.export(first.id), {"seed": 1})
    client.delete(first.id)
    assert client.collect(grace=0)["removed"]
    assert client.run(client.export(second.id), {"seed": 0}).status()["state"] == "done"

    search = client.search(bowl_search(trials=2, halving=False))
    trial = search.findings()["trials"][0]["campaign"]
    assert trial not in client.history()["campaign"].to_pylist()
    assert trial in client.history(trials=True)["campaign"].to_pylist()
    assert client.query("SELECT campaign FROM trials WHERE number = 0")["campaign"].to_pylist() == [trial]
    with pytest.raises(QuintainError, match="is a trial"):
        client.delete(trial)

    assert client.delete(*client.list()["id"].to_pylist()) == 2 + 1 + 4
    client.collect(grace=0)
    assert not names(client) and not list(tmp_path.glob("inputs/*/*"))

    stranger = Client(home=tmp_path, db_url=f"sqlite:///{tmp_path}/other.db")
    with pytest.raises(QuintainError, match=r"also holds the artifacts of .*quintain\.db"):
        stranger.collect()
    assert stranger.collect(alone=True) == stranger.collect()
