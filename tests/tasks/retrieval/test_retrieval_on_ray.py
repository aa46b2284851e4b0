import pytest


def test_ray_gives_the_inline_rows(both_ways, retrieval, retpur):
    campaign = retrieval(attacks=["none", {"name": "dhta", "steps": 10}], defenses=["none", retpur])
    inline, on_ray = both_ways(campaign, timings=["purify_ms"])
    assert len(inline) == 64 and on_ray == inline


@pytest.mark.slow
def test_a_search_crafts_its_attack_once_and_keeps_a_promoted_trials_shards(client, retrieval, retpur, files):
    campaign = retrieval(attacks=[{"name": "dhta", "steps": 11}], defenses=[retpur])
    campaign["data"] |= {"validation": str(files / "train.parquet"), "limit": 32}
    search = {
        "campaign": campaign,
        "space": {"defenses.retpur.depth": {"randint": [20, 180]}},
        "objective": {"metric": "map", "mode": "max"},
        "constraints": {"metric": "purify_ms", "max": 60_000},
        "trials": 2,
    }
    loser, winner = sorted(client.search(search).findings()["trials"], key=lambda trial: trial["size"])
    assert (loser["size"], winner["size"]) == (8, 32) and winner["feasible"]
    # Two more shards to craft and to purify for each of three draws, and a score.
    assert "running 9 steps" in " ".join(client.logs(winner["campaign"])["message"].to_pylist())
