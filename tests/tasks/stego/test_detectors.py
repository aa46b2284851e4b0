import math

import numpy as np
import pytest
import torch
from scipy.spatial import distance
from sklearn.neighbors import LocalOutlierFactor

from quintain.tasks.stego.detector import Detector
from quintain.tasks.stego.detectors import diffpool, graphs, means, milgcn, sagcn

NETWORKS = ["milgcn", "sagcn", "gcn", "gat", "graphsage", "agnn", "diffpool", "milnn"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_score_ignores_order_and_the_other_bags(name):
    network, bags = Detector.parse(name).build(7).eval(), torch.randn(3, 20, 7)
    scores = network(bags)["score"]
    assert scores.shape == (3, 1) and scores.std() > 0
    torch.testing.assert_close(network(bags[:1, torch.randperm(20)])["score"], scores[:1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("images", [1, 2, 60])
def test_bags_of_any_size_and_of_equal_images_have_finite_gradients(name, images):
    detector = Detector.parse(name)
    network = detector.build(7)
    detector.loss(network(torch.ones(4, images, 7)), torch.tensor([0, 0, 1, 1.0])).backward()
    assert all(each.grad.isfinite().all() for each in network.parameters())


def test_milgcn_follows_the_papers_equations():
    network, v = milgcn.Milgcn(blocks=1, width=6).build(4).double(), torch.randn(5, 4).double()
    [block] = network.blocks
    h = block.nodes(v).relu()
    a = (h @ h.T).sigmoid() * (1 - torch.eye(5)) + torch.eye(5)
    d = a.sum(1).rsqrt().diag()
    r = d @ a @ d @ h @ block.mix.weight.T
    z = h + (r / r.norm(dim=1, keepdim=True) - r.mean(0)).relu()
    p = network.attend(z)[:, 0].softmax(0)
    rho = (network.output.weight @ (p @ z) + network.output.bias).softmax(0)[1]
    views = network(v[None])
    torch.testing.assert_close((views["adjacency"][0], views["attention"][0]), (a, p))
    torch.testing.assert_close(views["score"].sigmoid()[0, 0], rho)


def test_only_mean_first_normalisation_ignores_a_common_shift():
    r = torch.randn(2, 9, 5)
    torch.testing.assert_close(milgcn.normalise(r, False).norm(dim=-1), torch.ones(2, 9))
    torch.testing.assert_close(milgcn.normalise(r + 3, False), milgcn.normalise(r, False))
    assert (milgcn.normalise(r + 3, True) - milgcn.normalise(r, True)).abs().min() > 1


@pytest.mark.parametrize(("margin", "contrast"), [(None, (3 - 4 - 5) / 3), (4.5, (3 + 0.5 + 0) / 3)])
def test_milgcns_three_losses(margin, contrast):
    bags = torch.tensor([[0, 0], [3, 0], [0, 4.0]])
    views = {"score": torch.zeros(3, 1), "attention": torch.full((3, 8), 1 / 8), "bag": bags}
    loss = milgcn.Milgcn(entropy=-0.1, contrast=0.2, margin=margin).loss(views, torch.tensor([0, 0, 1.0]))
    assert float(loss) == pytest.approx(math.log(2) - 0.1 * math.log(8) + 0.2 * contrast, abs=1e-5)


def test_graph_units_at_their_limits():
    x = torch.randn(2, 6, 4)
    torch.testing.assert_close(sagcn.heat_kernel(x), (-torch.cdist(x, x) / 2).exp())

    convolution, far_apart = graphs.Convolution(4, 3, bias=False), 1000 * x
    torch.testing.assert_close(convolution(far_apart), far_apart @ convolution.weight.T)
    torch.testing.assert_close(sagcn.Accumulation(4, 3, (0.05,) * 3)(far_apart), 2 * far_apart[..., :3])

    cosine = graphs.Cosine(4, 3)
    cosine.beta.data.zero_()
    torch.testing.assert_close(cosine(x), (x.mean(1, keepdim=True) @ cosine.weight.T + cosine.bias).expand(2, 6, 3))

    attention = graphs.Attention(4, 3)
    attention.project.weight.data[0] = torch.tensor([1.0, 0, 0, 0])
    torch.testing.assert_close(attention(x.index_fill(2, torch.tensor(0), 1))[..., 0], torch.ones(2, 6))

    sampling = graphs.Sampling(4, 3, neighbours=25)
    torch.testing.assert_close(sampling(x), sampling.own(x) + sampling.others((x.sum(1, keepdim=True) - x) / 5))

    pooling = diffpool.Pooling(4, 3, clusters=2)
    pooled, _, _ = pooling(x, torch.eye(6).expand(2, 6, 6))
    torch.testing.assert_close(pooled.mean(1), pooling.convolve(x)[..., :3].mean(1))


@pytest.mark.parametrize("settings", [{}, {"pooling": "max"}, {"variant": "git"}])
def test_milnn_ignores_duplicating_the_bag(settings):
    network, bags = Detector.parse({"name": "milnn", **settings}).build(7), torch.randn(2, 9, 7)
    torch.testing.assert_close(network(bags.repeat(1, 2, 1)), network(bags))


def test_lof_equals_scikit_learns():
    users = np.random.default_rng(0).normal(size=(40, 6))
    reference = LocalOutlierFactor(10, metric="precomputed").fit(distance.cdist(users, users))
    np.testing.assert_allclose(means.Lof().scores(users, None), -reference.negative_outlier_factor_)


def test_clustering_accuses_the_smaller_group_first():
    users = np.array([[0], [0.1], [0.3], [2], [9], [9.5]])
    scores = means.MmdCluster().scores(users, np.random.default_rng(0))
    assert scores[4] == scores[5] > scores[3] > scores[2] > scores[:2].max()
