import json
import shutil
from collections import Counter

import pytest
from engine_kit import bowl_search, quintain, write

from quintain.core.errors import QuintainError
from quintain.db import mirror
from quintain.jobs import Client

pytestmark = pytest.mark.slow

GRID = {"algorithm": "grid", "trials": None, "space": {"guard.x": {"choice": [3, 0.5, 6, 2]}}}


@pytest.fixture(scope="module")
def searched(client, tmp_path_factory):
    trace = tmp_path_factory.mktemp("trace")
    return client.search(bowl_search(trace, trials=12)), trace


def test_the_worst_case_over_attacks_is_optimised_and_confirmed_on_unseen_samples(client, searched):
    found = searched[0].findings()
    assert found["best"]["params"]["guard.x"] == pytest.approx(3, abs=0.7), "the weak attack alone would ask for 6"
    [difference] = found["test"]["differences"]
    assert difference["n"] == 64 and 0.4 < difference["low"] < difference["value"] < difference["high"] < 0.47
    assert "The winner is better" in found["verdict"]

    def samples(campaign):
        return set(client.results(campaign, samples=True)["sample"].to_pylist())

    seen = set().union(*(samples(trial["campaign"]) for trial in found["trials"]))
    assert len(seen) == 64 and seen.isdisjoint(samples(found["test"]["winner"]))


def test_halving_stops_poor_trials_and_a_promoted_one_keeps_its_shards(searched):
    handle, trace = searched
    sizes = Counter((trial["size"], trial["complete"]) for trial in handle.findings()["trials"])
    assert sizes.keys() == {(16, False), (64, True)} and sizes.total() == 12 and sizes[64, True] <= 5
    assert set(Counter(path.name.rpartition("_")[0] for path in trace.iterdir()).values()) == {1}


def test_trials_are_a_table_and_stay_out_of_the_list_of_campaigns(client, searched):
    table = searched[0].results()
    assert table["trial"].to_pylist() == list(range(12)) and {"guard.x", "score", "state"} <= set(table.column_names)
    assert set(table["campaign"].to_pylist()).isdisjoint(client.list()["id"].to_pylist())


def test_trials_nest_under_their_search_in_mlflow(client, searched):
    found = searched[0].findings()
    store = mirror.Mirror(client.database, client.settings.mlflow_uri, client.settings.home).client
    experiment = [store.get_experiment_by_name("quintain/search").experiment_id]
    [search] = store.search_runs(experiment, f"tags.`quintain.id` = '{found['id']}'")
    children = store.search_runs(experiment, f"tags.`mlflow.parentRunId` = '{search.info.run_id}'")
    logged = {(float(r.data.params["trial.guard.x"]), r.data.metrics["score"]) for r in children if r.data.metrics}
    assert logged >= {(trial["params"]["guard.x"], trial["value"]) for trial in found["trials"]}
    assert search.data.metrics["score.difference"] == found["test"]["differences"][0]["value"]


def test_history_is_inherited_and_not_tried_again(client, searched):
    handle, trace = searched
    earlier = [trial["params"] for trial in handle.findings()["trials"]]
    again = client.search(bowl_search(trace, trials=2, history=True)).findings()["trials"]
    assert len(again) == 14 and all(trial["params"] in earlier for trial in again[:12])
    assert not any(trial["params"] in earlier for trial in again[12:])
    other = bowl_search(trace, trials=1, history=True, set={"guard.high": 2})
    assert len(client.search(other).findings()["trials"]) == 1


def test_a_setting_that_changes_nothing_is_called_noise_and_refused_draws_cost_no_trial(client):
    space = {"guard.low": {"uniform": [0, 2]}, "guard.high": {"uniform": [0, 1]}}
    found = client.search(bowl_search(space=space, trials=6, set={"data.limit": 16})).findings()
    assert [t["params"]["guard.low"] <= t["params"]["guard.high"] and t["complete"] for t in found["trials"]] == [
        True
    ] * 6
    assert "within noise" in found["verdict"]


@pytest.mark.parametrize(("x", "mode", "kept"), [(0, "max", True), (3, "max", True), (3, "min", False)])
def test_when_all_trials_tie_the_default_is_kept_unless_it_is_worse(client, x, mode, kept):
    space = {"guard.x": {"choice": [x]}, "guard.high": {"choice": [2, 3]}}
    objective = {"metric": "clean", "mode": mode, "where": {"defense": "guard"}}
    found = client.search(bowl_search(**GRID | {"space": space}, objective=objective)).findings()
    assert "the settings have no effect" in found["verdict"]
    assert found["best"]["params"] == ({} if kept else found["trials"][0]["params"])
    assert ("guard" in found["campaign"], found["best"]["number"]) == ((False, None) if kept else (True, 0))


@pytest.mark.parametrize("bound", [{"max_drop": 0.25}, {"min": 0.75}])
def test_a_constraint_rules_out_the_best_trial(client, bound):
    constraint = {"metric": "clean", "where": {"defense": "guard"}, **bound}
    found = client.search(bowl_search(**GRID, constraints=[constraint])).findings()
    assert [trial["feasible"] for trial in found["trials"]] == [False, True, False, True]
    assert found["best"]["params"] == {"guard.x": 2}


def test_constraints_that_nothing_meets_give_no_winner(client):
    handle = client.search(bowl_search(**GRID, constraints={"metric": "clean", "max": 0}))
    assert handle.findings()["best"] is None and "no winner" in handle.findings()["verdict"]


def test_two_objectives_give_the_pareto_front(client):
    objectives = [{"metric": name, "mode": "max", "where": {"defense": "guard"}} for name in ("score", "clean")]
    found = client.search(bowl_search(**GRID, objective=objectives)).findings()
    assert [found["trials"][number]["params"]["guard.x"] for number in found["front"]] == [3, 2, 0.5]
    assert found["test"]["differences"][1]["low"] is None, "`clean` has no scores to pair"


def test_a_failed_trial_does_not_end_the_search(client):
    found = client.search(bowl_search(**GRID), {"guard.fails_above": 5}).findings()
    assert found["trials"][2]["state"] == "failed" and "x is too large" in found["trials"][2]["error"]
    assert found["best"]["params"] == {"guard.x": 3}


def test_a_misspelt_metric_ends_the_search_at_the_first_trial(client):
    handle = client.search(bowl_search(), {"objective.metric": "scor"})
    assert handle.status()["state"] == "failed" and len(handle.findings()["trials"]) == 1
    assert "Did you mean 'score'" in handle.logs()["message"][-1].as_py()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"space": {"guard.xx": {"uniform": [0, 1]}}}, "Did you mean 'x'"),
        ({"space": {"guard.x": {"uniform": [1, 0]}}}, "lower end"),
        ({"space": {"guard.x": {"loguniform": [0, 1]}}}, "greater than 0"),
        ({"space": {"guard.x": {"unifrom": [0, 1]}}}, "Did you mean 'uniform'"),
        ({"space": {"data.limit": {"choice": [16]}}}, "itself"),
        ({"objective": {"metric": "score", "mode": "max", "where": {"defense": "gaurd"}}}, "Did you mean 'guard'"),
        ({"objective": {"metric": "score", "mode": "max", "where": {"defence": "guard"}}}, "Did you mean 'defense'"),
        ({"constraints": [{"metric": "clean"}]}, "exactly one"),
        ({"algorithm": "grid"}, "continuous"),
        ({"space": {"guard.x": {"randint": [0, 10**22]}}}, "less than or equal to"),
        ({"trails": 3}, "Did you mean 'trials'"),
    ],
)
def test_a_mistake_is_named_before_anything_is_queued(client, keys, message):
    before = len(client.list())
    with pytest.raises(QuintainError, match=message):
        client.search(bowl_search(**keys))
    assert len(client.list()) == before


def test_an_interrupted_search_resumes_on_either_database(db_url, tmp_path):
    client = Client(home=tmp_path / "home", db_url=db_url, executor="inline")
    (trace := tmp_path / "trace").mkdir()

    def interrupt(status):
        if status["steps_done"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        client.search(bowl_search(trace, trials=4, history=True), watch=interrupt)
    [search] = client.list()["id"].to_pylist()
    before = [trial["params"] for trial in client.findings(search)["trials"][:2]]
    assert client.status(search)["state"] == "cancelled"
    after = client.resume(search).findings()
    assert [trial["params"] for trial in after["trials"][:2]] == before and len(after["trials"]) == 4 and after["best"]
    early = Counter(path.name.rpartition("_")[0] for path in trace.iterdir())
    assert [early[f"{params['guard.x']}_strong_0"] for params in before] == [1, 1]


def test_where_takes_a_swept_radius_as_it_was_written(client, campaign):
    swept = campaign(defenses=["sat"], threat={"eps": {"grid": ["2/255", "8/255"]}, "budget": 2})
    objective = {"metric": "success_rate", "mode": "min", "where": {"eps": "8/255"}}
    search = {"campaign": swept, "space": {"defenses.sat.high": {"choice": [2]}}, "objective": objective}
    [trial] = client.search(search, {"data.limit": 4}).findings()["trials"]
    assert [cell["coordinates"]["eps"] for cell in client.cells(trial["campaign"])] == [8 / 255]


def test_the_winners_paths_are_absolute_and_its_names_are_left_alone(client, campaign, toy, tmp_path):
    for name in ("test", "other"):
        (tmp_path / name).mkdir()
        shutil.copy(toy / "test.parquet", tmp_path / name)
    data = {"test": {"path": "test", "part": "test"}, "train": "test", "limit": 4}
    search = {
        "campaign": campaign(name="test", data=data, threat={"eps": 0.04, "budget": 2}),
        "space": {"data.train": {"choice": ["other"]}},
        "objective": {"metric": "success_rate", "mode": "min"},
    }
    winner = client.export(client.search(write(tmp_path / "search.yaml", search)).id)
    assert (winner["name"], winner["data"]["train"]) == ("test", str(tmp_path / "other"))
    assert winner["data"]["test"] == {"path": str(tmp_path / "test"), "part": "test"}


def test_the_command_writes_a_winner_that_runs_from_another_folder(toy, campaign, tmp_path):
    relative = {"data": {"test": "test.parquet"}, "victims": [{"name": "factory", "call": "model.py:build"}]}
    write(toy / "base.yaml", campaign(**relative, defenses=["rnd"], threat={"eps": 0.04, "budget": 20}))
    search = {
        "campaign": "base.yaml",
        "space": {"defenses.rnd.sigma": {"uniform": [0.01, 0.9]}},
        "objective": {"metric": "success_rate", "mode": "min"},
    }
    winner = tmp_path / "winner.yaml"
    words = ("search", write(toy / "search.yaml", search), "--inline", "--json", "-o", winner, "--set", "trials=2")
    found = json.loads(quintain(*words, home=tmp_path).stdout)
    assert [trial["complete"] for trial in found["trials"]] == [True, True]
    client = Client(home=tmp_path, executor="inline")
    [cell] = client.cells(client.run(winner).id)
    assert cell["params"]["defense"]["sigma"] == found["best"]["params"]["defenses.rnd.sigma"]
