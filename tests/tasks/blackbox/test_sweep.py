from unittest import mock

import pytest

from quintain.tasks.images.victims.classifier import Classifier

BUDGETS = [15, 40, 90]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attack", "defense", "shared"),
    [
        ("nes", "none", True),
        ("rays", "none", True),
        ({"name": "square", "horizon": 90}, "sat", True),
        ("square", "none", False),
        ({"name": "simba", "repeats": 2, "confirm": 2}, "rnd", None),
        ({"name": "nes", "threat": {"budget": 50}}, "none", True),
    ],
)
def test_a_sweep_of_budgets_gives_the_rows_of_separate_runs(evaluate, toy, attack, defense, shared):
    def run(budget):
        asked, answer = [], Classifier.__call__

        def counted(classifier, inputs, seeds=None, **arguments):
            asked.append(0 if arguments["original"] else len(inputs))
            return answer(classifier, inputs, seeds, **arguments)

        with mock.patch.object(Classifier, "__call__", counted):
            data, threat = {"test": str(toy / "test.parquet"), "limit": 12}, {"eps": 0.061, "budget": budget}
            rows, _ = evaluate(data=data, threat=threat, attacks=[attack], defenses=[defense], seed=7)
        return rows, sum(asked)

    swept, cost = run({"grid": BUDGETS})
    alone = [run(budget) for budget in BUDGETS]
    assert swept == [{**row, "budget": b} for b, (rows, _) in zip(BUDGETS, alone, strict=True) for row in rows]
    assert {row["outcome"] for row in swept} >= {"success", "failure"}
    if shared is None:  # A random defense also sends the controls.
        return
    spent = [sum(row["queries"] for row in rows) for rows, _ in alone]
    assert cost == (spent[-1] if shared else sum(spent))
