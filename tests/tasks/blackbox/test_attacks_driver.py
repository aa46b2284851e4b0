"""The drivers' arithmetic, against a model whose answers are scripted."""

import types

import numpy as np
import pytest
import torch

from quintain.tasks.blackbox.attack import ScoreAttack
from quintain.tasks.blackbox.harness.batch import Candidates
from quintain.tasks.blackbox.sandbox import Sandbox
from quintain.tasks.blackbox.threat import Threat


class OneImage(ScoreAttack):
    """The first row's second pixel numbers the candidates."""

    def search(self, sample):
        while True:
            block = sample.image[None].repeat(SCRIPT.rows, axis=0)
            block[:, 1, 0, 1] += (len(SCRIPT.losses) * SCRIPT.rows + np.arange(SCRIPT.rows)) / 1000
            SCRIPT.losses.append((yield block).loss[0])


class Batched(ScoreAttack):
    def search_batch(self, batch):
        while True:
            block = batch.images.repeat(SCRIPT.rows, 1, 1, 1)
            block[:, 1, 0, 1] += (len(SCRIPT.losses) * SCRIPT.rows + torch.arange(SCRIPT.rows)) / 1000
            query = Candidates(lambda _, columns, block=block: block[columns], SCRIPT.rows)
            SCRIPT.losses.append((yield block if SCRIPT.rows == 1 else query).loss.flatten()[0].item())


SCRIPT = types.SimpleNamespace()


@pytest.fixture(params=[OneImage, Batched])
def run(request):
    """Drives a search on one image of class 0. The model's nth answer has the nth margin for that class."""

    def run(margins, budget, rows=1, **settings):
        sandbox, script = Sandbox(), iter(margins)
        SCRIPT.rows, SCRIPT.losses = rows, []

        def answer(x, row_seeds):
            scores = torch.tensor([[next(script), 0.0, -9, -9] for _ in x])
            return scores, scores.argmax(1).numpy(), {}

        sandbox.system.answer = answer
        meter = sandbox.meter(Threat(eps=0.1, budget=budget), "scores", count=1)
        (example,) = request.param.model_construct(**settings).craft(meter, sandbox)
        number = None if example is None else round(1000 * float((example - meter.samples[0].image).sum()))
        return number, int(meter.queries[0]), SCRIPT.losses

    return run


def test_it_stops_at_the_first_success(run):
    assert run([3, 2, -1, -5], 10)[:2] == (2, 3)


def test_without_a_success_it_keeps_the_lowest_loss(run):
    assert run([3, 1, 2, 4], 4)[:2] == (1, 4)


def test_repeats_are_averaged_and_each_is_charged(run):
    number, queries, answers = run([1, 2, 6, -1, 4, 3, -1, 9, -2], 20, repeats=3)
    assert answers == [3, 2]
    assert (number, queries) == (2, 9)


def test_repeats_above_the_budget_still_ask_once(run):
    assert run([1, 1], 2, repeats=5)[:2] == (0, 2)


@pytest.mark.parametrize(
    ("margins", "expected"),
    [
        ([-1, -1, 1, -1, -1, -1], (0, 6)),  # One miss in five is allowed.
        ([-1, 1, 1, *[-1] * 6], (1, 9)),  # The second miss ends the asking, and the search goes on.
    ],
)
def test_confirm_needs_four_in_five(run, margins, expected):
    assert run(margins, 20, confirm=5)[:2] == expected


def test_confirm_never_passes_the_budget(run):
    assert run([-1, -1, -1], 3, confirm=50)[:2] == (0, 3)


def test_a_block_is_cut_at_the_budget_and_its_head_may_succeed(run):
    number, queries, answers = run([1, 1, 1, 1, 1, -1], 6, rows=4)
    assert (number, queries, len(answers)) == (5, 6, 1)
