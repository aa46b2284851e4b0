"""The control for defenses that change scores, and the script that takes the means beside it."""

import runpy
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from quintain.tasks.images.defense import Defense

MEANS = Path(__file__).parents[3] / "examples" / "sat" / "means.py"
SEEDS = np.random.default_rng(0).integers(2**63, size=200, dtype=np.uint64)


def shown(logits, row_seeds=SEEDS, **settings):
    defended = Defense.parse({"name": "score-blind", **settings}).wrap(lambda *_: logits.copy(), None)
    return defended(np.zeros((len(logits), 1, 2, 2), np.float32), row_seeds)


@pytest.mark.parametrize("random", [True, False])
def test_the_scores_depend_on_nothing_but_the_label(random):
    first, second = np.random.default_rng(1).normal(0, 4, (2, len(SEEDS), 10))
    second[np.arange(len(SEEDS)), first.argmax(1)] = 99
    scores = shown(first, random=random)
    assert np.array_equal(scores, shown(second, random=random))
    assert np.array_equal(scores.argmax(1), first.argmax(1))
    assert np.array_equal(scores, shown(first, SEEDS + np.uint64(1), random=random)) != random


def test_a_victim_that_fails_is_not_hidden():
    logits = np.ones((len(SEEDS), 3))
    logits[7, 1] = np.nan
    assert np.flatnonzero(np.isnan(shown(logits)).any(1)).tolist() == [7]


def test_the_means_leave_out_skipped_images_and_then_label_only_attacks(tmp_path, monkeypatch, capsys):
    def run(rows):
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
        monkeypatch.setattr("sys.argv", ["means.py", str(tmp_path / "rows.parquet")])
        runpy.run_path(str(MEANS), run_name="__main__")

    rows = [
        {"attack": attack, "defense": "sat", "sample": sample, "outcome": outcome}
        for attack, broken in {"zoo": 1, "nes": 2, "hopskipjump": 9}.items()
        for sample, outcome in enumerate(["success"] * broken + ["failure"] * (10 - broken) + ["skipped"] * 5)
    ]
    run(rows)
    printed = capsys.readouterr().out
    assert "Mean of all 3 | **40.0**" in printed and "Mean of the 2 on scores | **15.0**" in printed
    with pytest.raises(SystemExit, match="no result for nes against none"):
        run([*rows, rows[0] | {"defense": "none"}])
