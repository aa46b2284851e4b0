"""Each attack's own maths, against what can be worked out for the sandbox's linear victim."""

import numpy as np
import pytest
import scipy.fft
import torch
from torch import nn
from torch.nn import functional

from quintain.tasks.blackbox import probes
from quintain.tasks.blackbox.attack import Attack
from quintain.tasks.blackbox.attacks.adam import Adam
from quintain.tasks.blackbox.attacks.decoders import stretch
from quintain.tasks.blackbox.attacks.directions import Directions
from quintain.tasks.blackbox.attacks.one_pixel import paint
from quintain.tasks.blackbox.attacks.poba_ga import visibility
from quintain.tasks.blackbox.attacks.square import bumps
from quintain.tasks.blackbox.attacks.stealing import augment
from quintain.tasks.blackbox.defenses.sat import Sat
from quintain.tasks.blackbox.harness.batch import Answers, Batch
from quintain.tasks.blackbox.harness.driver import Answer
from quintain.tasks.blackbox.harness.meter import Meter
from quintain.tasks.blackbox.sample import Sample
from quintain.tasks.blackbox.sandbox import Sandbox, weights
from quintain.tasks.blackbox.threat import Threat
from quintain.tasks.images.defense import Defense
from quintain.tasks.images.victims.classifier import Classifier
from quintain.tasks.nn.gradients import Ball

W = weights()[0] - weights()[1]


def attack(name, **settings):
    return Attack.parse({"name": name, **settings})


def sample(shape=W.shape, **threat):
    image = np.full(shape, 0.5, np.float32)
    return Sample(0, image, 0, None, Threat(**{"eps": 0.05, **threat}), np.random.default_rng(0))


def follow(search, margin, yields):
    """Answer a search with the loss `margin + W·δ`. Returns what it yielded, and what it returned."""
    blocks, answer = [], None
    try:
        while len(blocks) < yields:
            blocks.append(search.send(answer).copy())
            loss = margin + np.tensordot(blocks[-1].astype(float) - 0.5, W, 3)
            answer = Answer(loss < 0, (loss < 0).astype(int), None, loss, 1000 - sum(map(len, blocks)))
    except StopIteration as end:
        return blocks, end.value
    return blocks, None


def queries(attack, margin, **threat):
    """Every query that a batched attack sends about one grey image, whose margin is `margin + W·δ`."""
    sandbox, sent, victim = Sandbox(), [], sample(**threat)

    def answer(x, row_seeds):
        sent.append(x.numpy().copy())
        loss = margin + np.tensordot(sent[-1].astype(float) - 0.5, W, 3)
        return torch.tensor(np.stack([loss, 0 * loss], axis=1)), (loss < 0).astype(int), {}

    sandbox.system.answer = answer
    attack.craft(Meter(sandbox.system, [victim], victim.threat, attack.access, 0), sandbox)
    return np.concatenate(sent)


def estimated(search, margin):
    """What a search returns after one yield of `Candidates`."""
    query = next(search)
    loss = margin + torch.tensordot(query.make(slice(None), slice(None)).double() - 0.5, torch.tensor(W).double(), 3)
    with pytest.raises(StopIteration) as end:
        search.send(Answers(loss < 0, loss, None, None))
    return end.value.value.numpy()


def batch_at(x):
    victim = sample()
    batch = Batch([victim], victim.threat, torch.tensor(victim.image[None]), torch.zeros(1, dtype=torch.int64))
    batch.x = torch.tensor(x, dtype=torch.float32)
    return batch


def cosine(a, b):
    return np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)


def craft(sandbox, attack, threat, count=20):
    meter = sandbox.meter(threat, attack.access, count)
    return meter, sandbox.prepare(attack, threat).craft(meter, sandbox)


@pytest.mark.slow
def test_adam_agrees_with_torch_and_keeps_a_clock_per_coordinate():
    ours, x, gradients = Adam(3), np.zeros(3), np.random.default_rng(0).normal(size=(5, 3))
    reference = torch.zeros(2, dtype=torch.float64)
    optimiser = torch.optim.Adam([reference], 1, eps=0)
    for gradient in gradients:
        x[:2] -= ours.step(gradient[:2], [0, 1])
        reference.grad = torch.tensor(gradient[:2])
        optimiser.step()
    assert x[:2] == pytest.approx(reference.numpy())
    assert ours.step(np.array([-1e-9]), [2]) == pytest.approx([-1])


def test_stretch_is_bilinear_resizing():
    z = torch.rand(1, 3, 4, 3)
    expected = functional.interpolate(z, (10, 8), mode="bilinear").numpy()
    assert stretch(4, 10) @ z.numpy() @ stretch(3, 8).T == pytest.approx(expected, abs=1e-6)


def test_zoo_reaches_the_best_corner_after_one_pass():
    (block, x), _ = follow(attack("zoo", coordinates=W.size, h=1e-3).search(sample()), 99, 2)
    assert np.count_nonzero(block != 0.5) == len(block) == 2 * W.size
    assert x[0] - 0.5 == pytest.approx(-0.05 * np.sign(W), abs=1e-6)


def test_autozoom_stays_in_its_small_space_and_descends():
    down, across = stretch(5, 10), stretch(4, 8)
    search = attack("autozoom").descend(lambda z: down @ z @ across.T, sample(norm="l2", eps=0.5))
    delta = follow(search, 99, 300)[0][-1][0] - 0.5
    shadow = down @ np.linalg.pinv(down) @ delta @ (across @ np.linalg.pinv(across)).T
    assert delta == pytest.approx(shadow, abs=1e-5)
    assert cosine(delta, -W) > 0.5


def test_nes_estimates_the_gradient():
    # With n directions in d dimensions, the cosine is about √(n / (n + d)).
    batch = batch_at(sample().image[None])
    estimate = estimated(attack("nes", pairs=3 * W.size).estimate(batch, Directions("normal", batch), 0), 99)
    assert cosine(estimate, W) == pytest.approx(0.75**0.5, abs=0.04)


@pytest.mark.parametrize(
    ("scores", "loss", "target", "expected"),
    [
        ([-0.5, -1.5, -2.5, -np.inf], "scale-free", False, 0.5),
        ([-np.inf, -0.5, -1.5, -2.0], "scale-free", False, -1),
        ([-0.5, -1.5, -np.inf, -np.inf], None, False, 1),
        ([-0.5, -np.inf, -np.inf, -np.inf], "scale-free", False, -0.5),  # One score is no margin.
        ([-np.inf, np.log(0.9), -np.inf, -np.inf], None, True, -np.log(0.1)),  # The target has what is left at most.
    ],
)
def test_partial_losses_read_only_the_scores_shown(scores, loss, target, expected):
    found = attack("square", partial=True, loss=loss).measure(
        torch.tensor([scores]).double(), torch.tensor([0]), target
    )
    assert found.item() == pytest.approx(expected)


def test_hopskipjump_estimates_the_normal():
    # Reading only signs keeps a share 2/π of each probe's information.
    batch = batch_at((0.5 - W / np.vdot(W, W))[None])
    normal = estimated(attack("hopskipjump", probes=3 * W.size).normal(batch, Directions("signs", batch), 1), 1)
    assert cosine(normal, -W) == pytest.approx((1 + np.pi / 6) ** -0.5, abs=0.05)


@pytest.mark.parametrize(
    ("name", "norm", "dual", "within"),
    [("hopskipjump", "l2", 2, 1.15), ("hopskipjump", "linf", 1, 1.4), ("rays", "linf", 1, 1.05)],
)
def test_label_attacks_approach_the_least_distance(name, norm, dual, within):
    victim = sample(norm=norm)
    x = queries(attack(name), 2, norm=norm, eps=1e-6, budget=1500 if name == "rays" else 4000)
    fooled = 2 + np.tensordot(x - 0.5, W, 3) < 0
    least = 2 / np.linalg.norm(W.ravel(), dual)
    assert 0.999 * least < victim.threat.distance(x[fooled], victim.image).min() < within * least


def test_simba_steps_along_single_cosines():
    x = queries(attack("simba", step=0.01), 99, norm="l2", eps=1, budget=2)
    spectrum = np.abs(scipy.fft.dctn(x[1] - 0.5, axes=(1, 2), norm="ortho"))
    assert spectrum[:, :5, :4].max() == pytest.approx(0.01, rel=1e-3)
    assert np.count_nonzero(spectrum > 1e-5) == 1


def test_pixel_simba_reaches_the_best_corner_in_one_pass():
    blocks = queries(attack("simba", basis="pixel"), 99, budget=2 * W.size + 1)
    assert min(np.vdot(x - 0.5, W) for x in blocks) == pytest.approx(-0.05 * np.abs(W).sum(), rel=1e-4)


def test_square_halves_on_the_papers_schedule():
    sides = [attack("square", p_init=0.05).side(done / 10_000, 224, 224) for done in (0, 10, 11, 51, 201, 8001)]
    assert sides == [50, 50, 35, 25, 18, 2]


def test_linf_square_moves_one_square_to_a_corner_and_wastes_no_query():
    square, x = attack("square", p_init=0.2), queries(attack("square", p_init=0.2), 99, budget=300)
    assert np.abs(x - 0.5) == pytest.approx(np.full(x.shape, 0.05), abs=1e-7)
    best = x[0]
    for spent, query in enumerate(x[1:], 1):
        down, across = (query != best).any(axis=0).nonzero()
        assert len(down) and max(np.ptp(down), np.ptp(across)) < square.side(spent / 300, 10, 8)
        best = query if np.vdot(query.astype(float) - best, W) < 0 else best


def test_rays_tries_the_papers_blocks_in_turn():
    flipped = (queries(attack("rays"), 999, budget=600) < 0.5).reshape(600, -1)
    sizes = [-(-W.size // 2**stage) for stage in range(9)]
    blocks = [list(range(W.size))[start : start + size] for size in sizes for start in range(0, W.size, size)]
    assert [np.flatnonzero(row).tolist() for row in flipped] == (2 * blocks)[:600]


def test_targeted_rays_reaches_a_class_that_no_saturated_image_has():
    sandbox, threat, sent = Sandbox(), Threat(eps=0.05, budget=1000, target=1), []
    exemplar = (0.5 + 0.3 * np.random.default_rng(0).uniform(-0.5, 1, W.shape) * -np.sign(W)).astype(np.float32)
    victim = Sample(0, sample().image, 0, 1, threat, np.random.default_rng(0), lambda: exemplar[None])

    def answer(x, row_seeds):
        sent.append(x.numpy() - 0.5)
        reached = (np.tensordot(sent[-1], W, 3) < -0.03 * np.abs(W).sum()) & (np.abs(sent[-1]).max() < 0.4)
        return torch.zeros(len(x), 2).double(), reached.astype(int), {}

    sandbox.system.answer = answer
    [found] = attack("rays").craft(Meter(sandbox.system, [victim], threat, "label", 0), sandbox)
    assert sent[1][0] + 0.5 == pytest.approx(exemplar, abs=1e-6)
    assert np.ptp(np.abs(found - 0.5)) < 1e-6 and 0.03 < np.abs(found - 0.5).max() <= threat.radius


def test_l2_squares_bump_is_the_papers():
    # The outer ring of a peak of side 3 is 1/4 high, and its centre 1/4 + 1.
    upper, lower = np.array([[1, 5, 1]]) / 27**0.5, -np.array([[1, 1, 1], [1, 5, 1]]) / 30**0.5
    assert bumps(3)[0] == pytest.approx(np.concatenate([upper, lower]) / 2**0.5)


def test_l2_square_stays_on_the_sphere_and_changes_two_squares():
    blocks = queries(attack("square", p_init=0.01), 99, norm="l2", eps=0.5, budget=50)
    assert [np.linalg.norm(x - 0.5) for x in blocks] == pytest.approx([0.5] * 50, rel=1e-4)
    assert 9 <= np.count_nonzero((np.abs(blocks[1] - blocks[0]) > 1e-5).any(axis=0)) <= 18


def test_one_pixel_paints_its_genes():
    genes = np.array([[[0.25, 0.99, 0.1, 0.2, 0.3]]])
    x = paint(np.zeros((3, 10, 8), np.float32), genes, slice(0, 1))
    assert x[0, :, 2, 7] == pytest.approx([0.1, 0.2, 0.3])
    assert np.count_nonzero(x) == 3


def test_one_pixel_finds_one_of_the_best_pixels():
    blocks, _ = follow(attack("one-pixel", population=40).search(sample(norm="l0", eps=1)), 99, 60)
    reach = np.sort(np.abs(W).sum(axis=0).ravel()) / 2
    assert -np.tensordot(np.concatenate(blocks) - 0.5, W, 3).min() > 0.99 * reach[-3]


def test_poba_gas_visibility_is_the_papers():
    deltas = np.array([0, -0.58]).reshape(2, 1, 1, 1)
    assert visibility(deltas) == pytest.approx([0, 0.5 - 1 / (1 + np.exp(5.8))])


def test_poba_gas_children_share_out_their_parents_genes():
    (parents, children), _ = follow(attack("poba-ga", mutation=1e-9).search(sample()), 99, 2)
    sums = parents[:, None] + parents
    for family in children[:10] + children[10:]:
        assert (np.abs(sums - family) > 1e-6).sum(axis=(2, 3, 4)).min() <= 1  # One gene always mutates.


def test_jacobian_augmentation_climbs_the_labels_probability():
    linear = nn.Sequential(nn.Flatten(), nn.Linear(3, 2, bias=False))
    linear[1].weight.data = torch.tensor([[1.0, -2, 0], [0, 0, 1]])
    grown = augment(linear, torch.tensor([[[[0.5, 0.5, 0.05]]]]), torch.tensor([0]), 0.1)
    assert grown.flatten().tolist() == pytest.approx([0.6, 0.4, 0])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fgsm", "mi-fgsm", "cw"])
def test_attacks_on_a_linear_copy_reach_the_best_corner(method):
    substitute, images = attack("substitute", method=method, c=1000), sample().image[None]
    descend = substitute.carlini_wagner if method == "cw" else substitute.momentum
    found = descend(lambda x: x * torch.tensor(W), Ball(torch.tensor(images), 0.05))
    assert found[0].numpy() - 0.5 == pytest.approx(-0.05 * np.sign(W), abs=2e-3)


@pytest.mark.parametrize(("norm", "eps", "dual"), [("linf", 0.02, 1), ("l2", 0.2, 2)])
def test_pgd_breaks_exactly_the_images_that_can_be_broken(norm, eps, dual):
    meter, _ = craft(Sandbox(), attack("pgd", objective="margin", restarts=8), Threat(norm=norm, eps=eps))
    breakable = set()
    for owner, each in enumerate(meter.samples):
        rivals = (weights()[each.label] - np.delete(weights(), each.label, 0)).reshape(3, -1)
        if min(rivals @ (each.image.ravel() - 0.5) / np.linalg.norm(rivals, dual, axis=1)) < eps:
            breakable.add(owner)
    assert 5 < len(breakable) < 15
    assert meter.seen.keys() <= breakable
    assert len(breakable - meter.seen.keys()) <= 1  # The pixel range takes a little of the ball.
    assert meter.queries[0] < 5


class Mirror(Defense):
    """Flips the image left to right, so the bare victim's gradient points the wrong way."""

    def wrap(self, victim, context):
        return lambda x, seeds: victim(x[..., ::-1], seeds)

    def differentiable(self, victim, context):
        return lambda x: victim(x.flip(3))


def test_bpda_descends_the_stand_in():
    sandbox, threat = Sandbox(Mirror.model_construct()), Threat(eps=0.2, target="next")
    plain, adaptive = (len(craft(sandbox, attack("pgd", bpda=bpda), threat)[0].seen) for bpda in (False, True))
    assert (plain < 12, adaptive) == (True, 20)


class Hiss(Defense):
    """Drowns the gradient in noise, and leaves the answers alone."""

    def differentiable(self, victim, context):
        return lambda x: victim(x + 5 * torch.randn_like(x) * (x - x.detach()))


def test_eot_averages_noise_away_and_pays_for_each_draw():
    sandbox, threat = Sandbox(Hiss.model_construct()), Threat(eps=0.03)
    one, many = (craft(sandbox, attack("pgd", bpda=True, eot=eot, steps=10), threat)[0] for eot in (1, 50))
    assert len(many.seen) > len(one.seen) + 5
    assert (one.queries[-1], many.queries[-1]) == (10, 500)


def test_a_custom_backward_pass_survives_fusing():
    class Through(nn.Module):
        def forward(self, x):
            with torch.no_grad():
                square = x * x
            return (square + x).flatten(1)

    x = torch.full((1, 1, 2, 2), 0.25, requires_grad=True)
    Classifier(Through(), "cpu", optimize=True).differentiable(x).sum().backward()
    assert x.grad.flatten().tolist() == [1] * 4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["square", "nes", "zoo", "autozoom", "simba", "poba-ga"])
def test_the_scale_free_loss_undoes_sat(name):
    threat = Threat(eps=0.04, budget=500)
    sandbox = Sandbox(Sat())
    plain, adaptive = (len(craft(sandbox, attack(name, loss=loss), threat)[0].seen) for loss in (None, "scale-free"))
    assert adaptive >= plain + 2


@pytest.mark.parametrize("name", ["zoo", "poba-ga", "one-pixel"])
def test_blocks_of_large_images_stay_small(name):
    large = sample((3, 224, 224), **({"norm": "l0", "eps": 1} if name == "one-pixel" else {}))
    search, answer, sizes = attack(name).search(large), None, []
    while max(sizes, default=0) < 2:
        sizes.append(len(search.send(answer)))
        answer = Answer(np.ones(sizes[-1], bool), None, None, np.zeros(sizes[-1]), 999)
    assert max(sizes) * large.image.nbytes <= 2**24


def test_probes_find_a_fooling_image_and_the_boundary_on_the_way_to_it():
    _, start = follow(probes.fooling_start(sample()), 2, 99)
    _, share = follow(probes.bisect(lambda t: 0.5 + t * (start - 0.5), 1, 1e-4), 2, 99)
    assert 0 <= share + 2 / np.vdot(start - 0.5, W) < 2e-4


def test_signs_are_fair():
    drawn = probes.signs(np.random.default_rng(0), 101, 99)
    assert set(drawn.ravel()) == {-1, 1}
    assert abs(drawn.mean()) < 0.03
