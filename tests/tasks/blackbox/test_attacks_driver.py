"""The driver's arithmetic, against a model whose answers are scripted."""

import numpy as np
import pytest

from quintain.tasks.blackbox.attacks.square import Square
from quintain.tasks.blackbox.harness.driver import drive
from quintain.tasks.blackbox.sandbox import Sandbox
from quintain.tasks.blackbox.threat import Threat


def run(margins, budget, rows=1, **settings):
    """Drive a search on one image of class 0. The model's nth answer has the nth margin for that class."""
    sandbox, script, answers = Sandbox(), iter(margins), []
    sandbox.system.scores = lambda x, seeds: (np.array([[next(script), 0.0, -9, -9] for _ in x]), {})
    meter = sandbox.meter(Threat(eps=0.1, budget=budget), "scores", count=1)

    def search(sample):
        while True:  # The first pixel's middle channel numbers the candidates.
            block = sample.image[None].repeat(rows, axis=0)
            block[:, 1, 0, 1] += (len(answers) * rows + np.arange(rows)) / 1000
            answers.append((yield block))

    (example,) = drive(Square(**settings), meter, search)
    number = None if example is None else round(1000 * float((example - meter.samples[0].image).sum()))
    return number, int(meter.queries[0]), answers


def test_it_stops_at_the_first_success():
    assert run([3, 2, -1, -5], 10)[:2] == (2, 3)


def test_without_a_success_it_keeps_the_lowest_loss():
    assert run([3, 1, 2, 4], 4)[:2] == (1, 4)


def test_repeats_are_averaged_and_each_is_charged():
    number, queries, answers = run([1, 2, 6, -1, 4, 3, -1, 9, -2], 20, repeats=3)
    assert [(answer.loss[0], answer.fooled[0], answer.left) for answer in answers] == [(3, False, 5), (2, False, 4)]
    assert (number, queries) == (2, 9)


def test_repeats_above_the_budget_still_ask_once():
    assert run([1, 1], 2, repeats=5)[:2] == (0, 2)


@pytest.mark.parametrize(
    ("margins", "expected"),
    [
        ([-1, -1, 1, -1, -1, -1], (0, 6)),  # One miss in five is allowed.
        ([-1, 1, 1, *[-1] * 6], (1, 9)),  # The second miss ends the asking, and the search goes on.
    ],
)
def test_confirm_needs_four_in_five(margins, expected):
    assert run(margins, 20, confirm=5)[:2] == expected


def test_confirm_never_passes_the_budget():
    assert run([-1, -1, -1], 3, confirm=50)[:2] == (0, 3)


def test_a_block_is_cut_at_the_budget_and_its_head_may_succeed():
    number, queries, answers = run([1, 1, 1, 1, 1, -1], 6, rows=4)
    assert (number, queries, len(answers)) == (5, 6, 1)
