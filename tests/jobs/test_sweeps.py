import pytest

from quintain.core.errors import QuintainError
from quintain.jobs.planning import sweeps
from quintain.jobs.planning.document import read_yaml


def grid(size):
    return {"grid": list(range(size))}


def test_the_limit_counts_all_grids_together():
    def swept(seeds):
        attacks = ["square", {"name": "nes", "pairs": grid(60)}, {"name": "zoo", "batch": grid(40)}]
        return {"seed": grid(seeds), "attacks": attacks, "defenses": {"name": "sat", "high": grid(50)}}

    variants, origins = sweeps.expand(swept(2), ["attacks", "defenses"])
    assert (len(variants), len(origins["attacks"]), len(origins["defenses"])) == (2, 101, 50)
    with pytest.raises(QuintainError, match="together have at most 10,000 points"):
        sweeps.expand(swept(3), ["attacks", "defenses"])


def test_reading_stops_at_the_limit_of_values(monkeypatch):
    monkeypatch.setattr("quintain.jobs.planning.document.MAX_VALUES", 4)
    assert read_yaml("{a: 1, b: 2, c: 3}", "mine") == {"a": 1, "b": 2, "c": 3}
    with pytest.raises(QuintainError, match="mine has more than 4 values"):
        read_yaml("[1, 2, 3, 4, 5, 6]\n]never read", "mine")
