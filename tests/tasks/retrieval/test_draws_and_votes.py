import numpy as np
import pytest

pytestmark = pytest.mark.slow

PLUGIN = """
from quintain import Purifier

class Tint(Purifier, name="tint"):
    def purify(self, loaded, x, noise):
        return (x + 0.15 * noise(x[:, :, :1, :1])).clamp(0, 1)

class Dim(Purifier, name="dim"):
    @property
    def randomises_labels(self):
        return False

    def purify(self, loaded, x, noise):
        return 0.6 * x
"""


@pytest.fixture(scope="module")
def plugins(tmp_path_factory):
    path = tmp_path_factory.mktemp("plugin") / "tints.py"
    path.write_text(PLUGIN)
    return [str(path)]


def test_a_query_is_scored_by_the_mean_and_the_worst_of_its_draws(measure, plugins):
    runs = [measure(plugins=plugins, defenses=["tint"], threat={"draws": draws}) for draws in (1, 2, 3)]
    tables = [handle.results(samples=True) for handle, _ in runs]
    for name, worst in (("map", np.min), ("t_map", np.max)):
        totals = [count * table[name].to_numpy() for count, table in enumerate(tables, 1)]
        draws = np.diff(totals, axis=0, prepend=0)
        assert draws.std(axis=0).max() > 0.1
        np.testing.assert_allclose(tables[2][f"worst_draw_{name}"], worst(draws, axis=0), atol=1e-9)
    assert not any("worst" in key[3] for key in runs[0][1])


def test_a_vote_is_steadier_than_a_draw_and_costs_as_many_passes(measure, plugins):
    _, found = measure(plugins=plugins, defenses=["tint", {"name": "tint", "votes": 9, "label": "voted"}])
    one, voted = ({key[3]: value for key, value in found.items() if key[2] == name} for name in ("tint", "voted"))
    assert voted["map"] > one["map"] + 0.1 and voted["worst_draw_map"] > one["worst_draw_map"] + 0.1
    assert voted["purify_ms"] > one["purify_ms"]


def test_an_adaptive_attack_takes_the_gradient_of_every_vote(client, measure, plugins):
    def examples(votes, draws):
        attack = {"name": "pgd-eot", "steps": 2, "draws": draws}
        handle, _ = measure(plugins=plugins, limit=4, attacks=[attack], defenses=[{"name": "tint", "votes": votes}])
        assert set(handle.results(samples=True)["queries"].to_pylist()) == {2 * max(votes, draws)}
        return next(iter(client.examples(handle.id)))["image"]

    assert examples(3, 1) == examples(1, 3) != examples(1, 1)


def test_a_tuned_model_reads_purified_images_as_well_as_clean_ones(measure, hasher, plugins):
    base = hasher("dph")
    tuned = {"name": "purifier-tuned", "base": base, "purifier": "dim", "images": 64, "epochs": 10, "threads": 1}
    victims = [base, {**tuned, "rate": 0.01}]
    _, found = measure(plugins=plugins, victims=victims, defenses=["none", "dim"])
    assert found["purifier-tuned", "none", "none", "map"] > 0.9
    assert found["purifier-tuned", "none", "dim", "map"] > 0.9 > found["dph", "none", "dim", "map"]
    assert not any("worst" in key[3] for key in found)
