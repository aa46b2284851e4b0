"""Searches under Ray Tune, beside a campaign, on a local cluster with two slots."""

from collections import Counter

import psutil
import pytest
from engine_kit import bowl_search, probe, until


def finished(handle):
    return [trial for trial in handle.findings()["trials"] if trial["state"] != "running"]


def kill_the_tuner(client):
    family = psutil.Process(client.cluster.status()["pid"]).children(recursive=True)
    [tuner] = [process for process in family if "_DetachedCall" in " ".join(process.cmdline())]
    tuner.kill()


def kill_the_cluster(client):
    daemon = psutil.Process(client.cluster.status()["pid"])
    for process in [daemon, *daemon.children(recursive=True)]:
        process.kill()
    until(lambda: not client.cluster.daemon.alive())
    client.cluster.up()


@pytest.mark.parametrize("fault", [kill_the_tuner, kill_the_cluster])
def test_a_killed_search_goes_on_without_redoing_a_finished_trial(cluster, tmp_path, fault):
    handle = cluster.submit(bowl_search(tmp_path, seconds=0.15))
    before = until(lambda: len(found := finished(handle)) >= 4 and found, 60)
    assert handle.status()["state"] == "running"
    fault(cluster)
    assert handle.wait(240)["state"] == "done"

    after = finished(handle)
    assert [trial["state"] != "failed" for trial in after] == [True] * 8
    assert all(after[trial["number"]]["params"] == trial["params"] for trial in before)
    runs = Counter(path.name.rpartition("_")[0] for path in tmp_path.iterdir())
    done = [(t["params"]["guard.x"], row) for t in before for row in range(0, 2 * t["size"], 32)]
    assert {runs[f"{x}_{attack}_{row}"] for x, row in done for attack in ("weak", "strong")} == {1}


def test_two_searches_and_a_campaign_share_two_slots_and_one_is_cancelled_and_resumed(cluster, tmp_path):
    first = cluster.submit(bowl_search(tmp_path, seconds=0.2, trials=4, seed=1))
    second = cluster.submit(bowl_search(trials=3, seed=2))
    campaign = cluster.submit(probe({"number": 1, "model": 2}))
    until(lambda: finished(first))
    assert first.cancel()["state"] == "cancelled"
    assert [each.wait(240)["state"] for each in (second, campaign)] == ["done", "done"]
    assert first.status()["state"] == "cancelled"
    assert first.resume().wait(240)["state"] == "done"
    assert [trial["state"] != "failed" for trial in finished(first)] == [True] * 4
