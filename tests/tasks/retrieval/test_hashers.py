import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from quintain.tasks.images.data.split import Frame
from quintain.tasks.nn.gradients import Ball, pgd
from quintain.tasks.nn.objectives import likelihood
from quintain.tasks.retrieval.attack import Batch
from quintain.tasks.retrieval.hashers.cpah import Refiner
from quintain.tasks.retrieval.hashers.dadh import label_gains, triplets
from quintain.tasks.retrieval.hashers.hardened import mainstay
from quintain.tasks.retrieval.hashers.pairwise import Dph, balanced, priority
from quintain.tasks.retrieval.hashers.training import TrainingData, without_head
from quintain.tasks.retrieval.hashers.unsupervised import Dgcpn, Djsrh
from quintain.tasks.retrieval.words import vectors


def data(labels):
    torch.manual_seed(0)
    features, texts = torch.rand(10, 6), torch.rand(10, 5)
    image = nn.Sequential(nn.Identity(), nn.Linear(6, 4))
    outputs = image(features).detach()
    return TrainingData(image, features.__getitem__, labels, features, outputs, nn.Linear(5, 4), texts, None)


def test_the_likelihood_is_finite_and_has_the_logistic_gradient():
    theta, alike = torch.tensor([-1000.0, 1000, 0.3], requires_grad=True), torch.tensor([1.0, 0, 1])
    loss = likelihood(theta, alike)
    assert loss.tolist()[:2] == [1000, 1000]
    torch.testing.assert_close(torch.autograd.grad(loss.sum(), theta)[0], theta.sigmoid() - alike)


def test_dph_is_zero_for_equal_and_opposite_codes():
    labels, codes = torch.eye(2)[[0, 0, 1]], torch.tensor([[1.0, -1], [1, -1], [-1, 1]])
    pairs = SimpleNamespace(bank=codes, data=SimpleNamespace(labels=labels))
    assert Dph(bits=2).loss(100 * codes, labels, pairs) == 0 < Dph(bits=2).loss(-100 * codes, labels, pairs)


def test_pair_weights():
    alike = torch.tensor([1.0, 0, 0, 0])
    assert balanced(alike, alike) == balanced(1 - alike, alike) == 1
    easy, hard = priority(torch.tensor([0.9, -0.9]), torch.ones(2))
    assert easy < 1 < hard


def test_dadh_ranks_by_shared_labels_and_bears_an_unlabelled_row():
    gains = label_gains(torch.tensor([[1.0, 1], [1, 0], [0, 0]]))
    assert gains[0].tolist() == pytest.approx(np.array([3, 1, 0]) / (3 + 1 / np.log2(3)))
    right = torch.tensor([[1, 0.5, 0], [1, 1, 0], [0, 0, 0]])
    assert triplets(right, gains) == 0 < triplets(-right, gains)


def test_dgcpns_neighbours_sum_to_one_and_its_target_is_symmetric():
    objective = Dgcpn().objective(data(torch.eye(10)))
    torch.testing.assert_close(objective.graph.sum(1), torch.ones(10))
    assert not objective.graph.diagonal().any() and (objective.graph > 0).sum(1).tolist() == [4] * 10
    torch.testing.assert_close(objective.target(torch.arange(10)), objective.target(torch.arange(10)).T)


@pytest.mark.parametrize("design", [Dgcpn, Djsrh])
def test_labels_never_reach_an_unsupervised_loss(design):
    def losses(labels):
        objective, rows = design().objective(data(labels)), torch.arange(6)
        return list(objective.losses(rows, objective.data.images(rows)))

    assert losses(torch.eye(10)) == losses(torch.ones(10, 1))


def test_cpahs_parts_add_up():
    head, x = Refiner(6, 8, 4), torch.rand(3, 6)
    torch.testing.assert_close(sum(head.split(x)), head.embed(x))


def test_a_mainstay_is_near_similar_codes_and_far_from_the_rest():
    codes = torch.tensor([[1.0, 1, -1], [1, -1, -1], [-1, -1, 1]])
    assert mainstay(torch.eye(2)[:1], torch.eye(2)[[0, 0, 1]], codes).tolist() == [[1, 1, -1]]


def test_the_anchor_has_the_least_summed_distance():
    codes = np.random.default_rng(0).random((9, 7)) < 0.5
    collection = SimpleNamespace(targets=lambda *_: [np.arange(9)])
    target = SimpleNamespace(codes=SimpleNamespace(read=lambda _: codes), collection=collection)
    anchor = Batch(None, target, (0,), Ball(torch.zeros(1), 1)).anchors(9).numpy() > 0
    assert (codes != anchor).sum() == min((codes != code).sum() for code in itertools.product([0, 1], repeat=7))


@pytest.mark.parametrize(("norm", "expected"), [("linf", [0.4, 0.6]), ("l2", [0.44, 0.58])])
def test_pgd_ends_at_the_lowest_point_of_the_ball(norm, expected):
    centre, gradient = torch.full((2, 1, 1, 2), 0.5), torch.tensor([[3e-30, -4e-30], [0, 0]]).view(2, 1, 1, 2)
    found = pgd(lambda *_: gradient, Ball(centre, 0.1, norm), centre, 5, 0.04)
    assert found.flatten().tolist() == pytest.approx([*expected, 0.5, 0.5])


def test_a_backbone_loses_only_its_classifier():
    frame = Frame(channels=3, height=4, width=4)
    assert without_head(nn.Sequential(nn.Flatten(), nn.Linear(48, 7), nn.ReLU(), nn.Linear(7, 2)), frame, "cpu")[1] == 7
    assert without_head(nn.Sequential(nn.Flatten(), nn.Linear(48, 7), nn.LayerNorm(7)), frame, "cpu")[1] == 7


def test_texts_are_bags_of_words_or_of_character_pairs():
    bags = np.expm1(vectors(["Ship, ship  SAIL", "sail ship ship", "", "北京大学", "大学"], 4096)).round()
    assert (bags[0] == bags[1]).all() and sorted(bags[0][bags[0] > 0]) == [1, 2] and not bags[2].any()
    assert bags[3].sum() == 3 and bags[3] @ bags[4] == 1
