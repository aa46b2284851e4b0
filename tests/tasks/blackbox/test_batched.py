"""The batched contract: what stays on the device, what crosses to a host, and what a row depends on."""

import collections
import itertools
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from scipy import stats
from simulated_gpu import Gpu, on_gpu, tensors

from quintain.core.batching import Batcher
from quintain.jobs import Client
from quintain.jobs.runtime.worker import Worker
from quintain.tasks.blackbox.attack import Attack
from quintain.tasks.blackbox.attacks.directions import Directions
from quintain.tasks.blackbox.harness import search_runner
from quintain.tasks.blackbox.harness.meter import Meter
from quintain.tasks.blackbox.harness.search_runner import SearchRunner
from quintain.tasks.blackbox.sample import Sample
from quintain.tasks.blackbox.sandbox import Sandbox
from quintain.tasks.blackbox.threat import Threat
from quintain.tasks.images.defense import Defense
from quintain.tasks.nn import streams
from quintain.tasks.nn.norms import lengths, project

MOVED = [
    *((name, norm) for name in ("square", "nes", "simba", "hopskipjump") for norm in ("linf", "l2")),
    ("rays", "linf"),
]
EPS = {"linf": 0.04, "l2": 0.5}


class Watched(Gpu):
    """Also counts operations, and the images that are copied to or from the GPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        given, made = tensors(args), tensors(result)
        self.counts["operation"] += any(map(on_gpu, made))
        if given and made and on_gpu(given[0]) != on_gpu(made[0]) and made[0].dtype == torch.float32:
            self.counts["image"] += made[0].shape[-3:] == (3, 10, 8)
        return result


class OnGpu(Sandbox):
    device = "cuda"

    def forward(self, model):
        return Batcher(self.load(model))


def counts_by_step(monkeypatch, attack, threat, copies, defense="none"):
    """For a batch of copies of two images, so that every size of batch takes the same course."""
    found, step = [], SearchRunner.step
    with Watched().present() as gpu, monkeypatch.context() as patch:

        def counted(runner, numbers, left):
            before = gpu.counts.copy()
            report = step(runner, numbers, left)
            found.append(gpu.counts - before)
            return report

        patch.setattr(SearchRunner, "step", counted)
        sandbox = OnGpu(Defense.parse(defense))
        samples = sandbox.meter(threat, attack.access).samples[-2:] * copies
        attack.craft(Meter(sandbox.system, samples, threat, attack.access, 0), sandbox)
    return found[1:]  # The first step fuses the model.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "norm", "defense"), [*((*each, "none") for each in MOVED), ("square", "linf", ["rnd", "sat"])]
)
def test_a_step_costs_the_same_at_any_size_of_batch_and_moves_no_image(monkeypatch, name, norm, defense):
    attack, threat = Attack.parse(name), Threat(norm=norm, eps=EPS[norm] / 10, budget=60)
    few, many = (counts_by_step(monkeypatch, attack, threat, copies, defense) for copies in (2, 32))
    assert len(few) == len(many) >= 4
    for small, large in zip(few, many, strict=True):
        assert 0 < large["read"] == small["read"] <= 8 and not large["upload"]
        assert abs(large["operation"] - small["operation"]) <= 4  # Adjacent rows need no index.
    assert not any(step["image"] for step in many)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "norm"), MOVED)
def test_an_images_result_does_not_depend_on_its_neighbours(name, norm):
    sandbox, attack = Sandbox(Defense.parse({"name": "rnd", "sigma": 0.001})), Attack.parse(name)
    threat = Threat(norm=norm, eps=2 * EPS[norm], budget=150)
    samples = sandbox.meter(threat, attack.access).samples

    def queries(rows):
        meter = Meter(sandbox.system, [samples[row] for row in rows], threat, attack.access, 0)
        attack.craft(meter, sandbox)
        return {row: (meter.queries[owner], owner in meter.seen) for owner, row in enumerate(rows)}

    together = queries(range(20))
    assert len(set(together.values())) > 3
    assert together == queries(range(19, 0, -2)) | queries(range(0, 20, 2))


@pytest.mark.parametrize("attack", [{"name": "square", "repeats": 3, "confirm": 2}, "rays"])
def test_steps_that_share_a_call_count_and_find_the_same(monkeypatch, attack):
    sandbox, attack = Sandbox(Defense.parse({"name": "rnd", "sigma": 0.002})), Attack.parse(attack)

    def crafted(seconds):
        meter = sandbox.meter(Threat(eps=0.04, budget=61), attack.access)
        monkeypatch.setattr(search_runner, "_TURN_SECONDS", seconds)
        with mock.patch.object(SearchRunner, "advance", autospec=True, side_effect=SearchRunner.advance) as calls:
            examples = attack.craft(meter, sandbox)
        return calls.call_count, [meter.queries, meter.nearest, meter.lowest, meter.seen, examples]

    (singly, expected), (together, found) = crafted(0), crafted(np.inf)
    assert together < singly and expected[3]
    np.testing.assert_equal(found, expected)


@pytest.mark.parametrize("top_k", [1, 2])
def test_square_runs_under_top_k_access(evaluate, top_k):
    threat = {"eps": 0.04, "budget": 100}
    (_, whole), (_, partial) = (evaluate(threat=threat | more) for more in ({}, {"access": "top-k", "top_k": top_k}))
    full, found = (each["square", "none", "success_rate"] for each in (whole, partial))
    assert found["value"] == full["value"] if top_k == 2 else found["value"] > full["low"] > 0


def test_a_stage_spends_its_share_and_reports_to_its_parent():
    sandbox = Sandbox()
    meter = sandbox.meter(Threat(eps=0.04, budget=30), "gradients")
    meter.add(np.arange(20))
    with meter.stage(np.array([0, 1, 15, 19]), 12, "scores", "first") as part:
        Attack.parse("square").craft(part, sandbox)
    assert meter.queries[[14, 15, 19]].tolist() == [14, 27, 30]
    assert 0 in meter.seen and 15 not in meter.seen and part.lowest[2] > 0 > part.lowest[0]
    with pytest.raises(PermissionError), sandbox.meter(meter.threat, "label").stage(np.arange(2), 5, "scores", "x"):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("attack", [{"name": "square", "confirm": 2}, "nes", "hopskipjump"])
def test_a_task_sends_its_host_no_images_and_gets_the_same_rows(evaluate, campaign, monkeypatch, tmp_path, attack):
    keys = {"attacks": [attack], "threat": {"eps": 0.05, "budget": 45}, "defenses": [{"name": "rnd", "sigma": 0.002}]}
    expected, run, sizes = evaluate(**keys, shard=64)[0], Worker.run, collections.defaultdict(list)

    class Host:
        def __init__(self, worker):
            self.worker, self.describe = worker, worker.describe

        def forward(self, *call):
            answer = self.worker.forward(*pickle.loads(pickle.dumps(call)))
            sizes[call[3].get("method")].append(len(pickle.dumps((call[1], answer))))
            return pickle.loads(pickle.dumps(answer))

    def as_task(worker, assignment, report, host):
        return run(worker, assignment, report, Host(worker) if assignment.spec["name"] == "blackbox.shard" else None)

    monkeypatch.setattr(Worker, "run", as_task)
    monkeypatch.setattr(search_runner, "_TURN_SECONDS", 0)
    rows = Client(home=tmp_path, executor="inline").run(campaign(**keys, shard=64)).results(samples=True)
    assert rows.drop_columns("campaign").to_pylist() == expected
    assert len(sizes["advance"]) > 3 and max(sizes["advance"]) < 64 * 50  # An image has 768 bytes.


def test_shards_are_sized_for_the_device(campaign, tmp_path):
    def steps(present, device):
        client = Client(home=tmp_path, executor="inline")
        client._here.runner.device = present
        return client.plan(campaign(victims=["resnet18"], execution={"device": device}))["steps"]

    assert steps("cpu", "auto") == steps("cuda", "cpu") == steps("cuda", "auto") + 1  # Two shards of 32, or one.


def test_the_nearest_query_is_exact_on_large_images():
    sandbox, threat, rng = Sandbox(), Threat(eps=0.01), np.random.default_rng(0)
    sandbox.system.answer = lambda x, _: (torch.zeros(len(x), 4), np.ones(len(x), int), {})
    image = np.full((3, 64, 64), 0.5, np.float32)
    meter = Meter(sandbox.system, [Sample(0, image, 0, None, threat, rng)], threat, "label", 0)
    for reach, spike, nearest in (
        (0.2, 0.3, 0.3),
        (0.4, 0, 0.3),
        (0.1, 0.25, 0.25),
        (0.005, 0.1, 0.1),
        (0.005, 0, 0.005),
    ):
        x = image + np.float32(reach) * rng.choice([-1, 1], (2, *image.shape))
        x[:, 1, 5, 7] = 0.5 + spike
        assert meter.ask(np.zeros(2, int), x).hits.all() == (nearest < 0.01)
        assert meter.nearest[0] == pytest.approx(nearest, abs=1e-6)


def test_streams_belong_to_rows_and_have_their_distributions():
    own = torch.arange(200)
    assert (streams.uniform(own, 3, 50)[7] == streams.uniform(own[7:8], torch.tensor([3]), 50)[0]).all()
    assert stats.kstest(streams.uniform(own, 0, 5, 25).flatten(), "uniform").pvalue > 0.01
    assert stats.kstest(streams.normal(own, 0, 125).flatten(), "norm").pvalue > 0.01
    draws = [streams.signs(rows, counter, 99).flatten() for rows, counter in ((own, 0), (own, 1), (own + 1, 0))]
    assert set(draws[0].tolist()) == {-1, 1} and abs(draws[0].mean()) < 0.03
    assert all(abs((a * b).mean()) < 0.03 for a, b in itertools.combinations(draws, 2))


def test_a_large_projection_is_inside_the_radius_that_the_judge_allows():
    images, threat = torch.full((2, 3, 512, 512), 0.5), Threat(norm="l2", eps=3.3)
    x = project(images + 0.3 * streams.signs(torch.arange(2), 0, 3, 512, 512), images, threat.eps, "l2")
    assert lengths(x - images, "l2").max() <= threat.radius >= threat.distance(x.numpy(), images.numpy()).max()
    assert (x - images).double().flatten(1).norm(dim=1).tolist() == pytest.approx([3.3, 3.3], rel=1e-5)


def test_directions_are_the_same_one_by_one_as_gathered():
    images = torch.rand(2, 3, 112, 112)
    singly, gathered = (Directions("normal", mock.Mock(images=images)) for _ in range(2))
    gathered._singly = False
    offsets, factors = torch.randint(2**20, (2, 3)), torch.rand(2, 3) / 10
    assert singly._singly
    for method, arguments in (("probes", (images, offsets, factors[:1])), ("weighted_sum", (offsets, factors))):
        torch.testing.assert_close(*(getattr(each, method)(*arguments) for each in (singly, gathered)))
