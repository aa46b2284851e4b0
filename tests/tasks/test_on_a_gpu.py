"""Campaigns on the simulated GPU: they give the CPU's results, and wait for the GPU no more often than they must."""

# ruff: noqa: F401, F811
# The families' fixtures are imported, and then named as arguments.

import collections

import numpy as np
import pytest
import torch
from simulated_gpu import Gpu, workers_on_a_gpu
from torch import nn

from quintain.core import registry
from quintain.core.errors import Lost
from quintain.jobs import Client
from quintain.jobs.runtime.step_context import StepContext
from quintain.tasks.images.victims.classifier import Classifier
from quintain.tasks.nn.devices import to_cpu, to_device

from .retrieval.conftest import backbone, files, hasher, retpur, retrieval
from .stego.conftest import covers, stego
from .text.conftest import own_model, text_campaign, texts
from .text.test_text_pretrained import models

pytestmark = pytest.mark.slow

CNN = {"name": "small-cnn", "width": 4, "epochs": 2, "batch": 100, "threads": 1}
SUBSTITUTE = {"name": "substitute", "architecture": CNN, "images": 20, "rounds": 1, "steps": 3}
CROSS = {"words": 64, "epochs": 2, "backbone": CNN}
GENERATOR = {"width": 4, "blocks": 1, "epochs": 1, "images": 24, "prototype_updates": 3, "threads": 1}
DIFFUSION = {"pairs": 30, "training": {"updates": 5, "width": 16, "layers": 1, "batch": 8}, "draws": 1, "steps": 3}
CHARACTERS = {"name": "char-cnn", "epochs": 3}
ON_A_CPU = {"execution": {"device": "cpu"}}
BAGS = {"epochs": 1, "batches": 3, "bags": 4}
FEW_TRIALS = {"trials": {"count": 3, "users": 4, "images": 6}, "screen": {"epochs": 3}, "train": {"payloads": 0.6}}


@pytest.fixture
def gpu():
    with Gpu().present() as gpu:
        yield gpu


@pytest.mark.parametrize(
    "mistake",
    [
        lambda there, here: there + here,
        lambda there, here: torch.cat([there, here]),
        lambda there, here: torch.stack([there[0], here[0]]),
        lambda there, here: here[0].add_(there[0]),
        lambda there, here: here[there.long()],
        lambda there, here: there.__setitem__(here.long(), here),
        lambda there, here: nn.Linear(2, 2)(there),
        lambda there, here: nn.Linear(2, 2).to("cuda")(here),
        lambda there, here: there.numpy(),
        lambda there, here: np.asarray(there[1:] * 2),
        lambda there, here: torch.autograd.grad(there.requires_grad_().sum(), there)[0].numpy(),
        lambda there, here: there.normal_(generator=torch.Generator()),
        lambda there, here: torch.rand(2, generator=torch.Generator("cuda")),
    ],
)
def test_the_simulator_refuses_what_cuda_refuses(gpu, mistake):
    with pytest.raises((RuntimeError, TypeError), match=r"same device|cuda tensor|a generator on"):
        mistake(torch.ones(2, device="cuda"), torch.ones(2))


@pytest.mark.parametrize(
    ("action", "counts"),
    [
        (lambda there, here: (there * here[0] + torch.rand_like(there))[there.long()].to(there), {}),
        (lambda there, here: there.normal_(generator=torch.Generator("cuda")), {}),
        (lambda there, here: (there[0].item(), bool(there[0]), there.tolist(), there.cpu().numpy()), {"read": 4}),
        (lambda there, here: (there.nonzero(), there[there > 0], here.copy_(there).numpy()), {"read": 3}),
        (lambda there, here: (here.to(there) + there, there[here.long()], there.copy_(here)), {"upload": 3}),
        (lambda there, here: torch.tensor([1.0], device="cuda") + there.new_tensor([1]), {"upload": 2}),
        (lambda there, here: (to_device(here, "cuda") + there, here.numpy()), {"pinned": 1}),
        (lambda there, here: [part.numpy() for part in to_cpu([there, there[0]])], {"read": 1}),
    ],
)
def test_the_simulator_counts_what_waits(gpu, action, counts):
    action(torch.ones(2, device="cuda"), torch.ones(2))
    assert gpu.counts == counts


def test_a_captured_graph_answers_batches_of_any_size(gpu):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()).eval()
    classifier = Classifier(module, "cuda", "cuda-graphs")
    for rows in (5, 1, 7, 5):
        x = torch.rand(rows, 3, 6, 6).numpy()
        np.testing.assert_allclose(classifier(x), classifier(x, original=True), atol=1e-5)
    assert classifier.notes == ["fused", "CUDA graphs"]


@pytest.fixture(scope="module")
def gpu_client(tmp_path_factory):
    """A step's key does not hold its device, so this client has a cache of its own."""
    return Client(home=tmp_path_factory.mktemp("gpu"), executor="inline")


def rows_of(client, document):
    handle = client.run(document)
    assert handle.status()["state"] == "done", "\n".join(str(cell["error"]) for cell in client.cells(handle.id))
    rows = handle.results(samples=True).to_pylist()
    assert not any(row["outcome"] == "error" for row in rows)
    assert any(row["outcome"] != "skipped" or row.get("map") for row in rows)
    return [{key: value for key, value in row.items() if key not in ("campaign", "purify_ms")} for row in rows]


@pytest.fixture
def agree(client, gpu_client):
    """Checks that a campaign gives the same rows on both, and that these steps used the GPU."""

    def check(document, *steps):
        with workers_on_a_gpu() as counts:
            rows = rows_of(gpu_client, document)
        assert all(counts[step] for step in steps)
        assert rows == [pytest.approx(row, abs=1e-4) for row in rows_of(client, document | ON_A_CPU)]

    return check


@pytest.fixture
def counted(gpu_client):
    """The counts by step of the campaigns that `make` makes of some values. Only the first loads the models."""

    def count(make, *values):
        found = []
        for value in values:
            with workers_on_a_gpu() as counts:
                rows_of(gpu_client, make(value))
            found.append(counts)
        return found

    return count


@pytest.fixture
def blackbox(campaign):
    def make(limit=4, eps=0.04, **keys):
        threat = {"eps": eps, "budget": 10, "draws": 3}
        return campaign(data={**campaign()["data"], "limit": limit}, threat=threat, **keys)

    return make


@pytest.fixture
def exported(tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Flatten(), nn.Linear(192, 4))
    torch.export.save(torch.export.export(module, (torch.rand(2, 3, 8, 8),)), tmp_path / "model.pt2")
    return {"name": "export", "path": str(tmp_path / "model.pt2")}


@pytest.fixture
def restorers(retpur):
    common = {"features": retpur["features"], "steps": 1, "epochs": 2, "images": 16, "threads": 1}
    return [
        {"name": "patchgan", "width": 4, "guided": True, **common},
        {"name": "impure", "width": 32, "layers": 1, **common},
    ]


@pytest.fixture
def hashers(hasher):
    plain = hasher(backbone=CNN, epochs=1)
    return [
        {**plain, "backbone_rate": 0.1, "augment": True},
        *({**plain, "name": name} for name in ("dph", "hashnet")),
        *({"name": name, "base": plain, "steps": 1, "epochs": 1, "threads": 1} for name in ("saat", "atrdh")),
        hasher("dadh", hidden=[16], **CROSS),
        *(hasher(name, hidden=16, **CROSS) for name in ("cpah", "dgcpn", "djsrh")),
    ]


@pytest.fixture
def bert(models):
    masked = {"path": str(models[0] / "masked")}
    return {"name": "bert", "model": masked, "epochs": 2, "rate": 0.003}


def test_black_box_attacks(agree, blackbox):
    attacks = ["square", "pgd", SUBSTITUTE, {**SUBSTITUTE, "method": "cw", "label": "cw"}]
    attacks += [{"name": "autozoom", "decoder": "autoencoder"}, {"name": "art", "attack": "FastGradientMethod"}]
    agree(blackbox(attacks=attacks), "blackbox.shard", "blackbox.steal", "blackbox.autoencoder")


def test_black_box_defenses(agree, blackbox, retpur):
    defenses = [["rnd", "sat"], {"name": "rse", "passes": 2}, "transform", {"name": "adv-train", "steps": 1}]
    defenses += [{"name": "ensemble", "members": [{**CNN, "width": 2}]}, {**retpur, "steps": 1}]
    attacks = [{"name": "pgd", "bpda": True, "eot": 2, "steps": 2}]
    agree(blackbox(victims=[CNN], attacks=attacks, defenses=defenses), "train", "blackbox.shard")


def test_exported_victims_and_shortcuts(agree, blackbox, exported):
    victims = [exported, {**CNN, "optimize": ["bf16", "cuda-graphs"]}]
    agree(blackbox(limit=8, victims=victims, attacks=["square", "pgd"]), "blackbox.shard")


def test_hash_models(agree, retrieval, hashers, hasher, exported):
    victims = [*hashers, hasher(backbone=exported, epochs=1, label="exported")]
    agree(retrieval(limit=4, victims=victims, attacks=[{"name": "dhta", "steps": 2}]), "retrieval.train")


def test_generators(agree, retrieval, hasher):
    attacks = [{"name": "ta-dch", **GENERATOR}, {"name": "pros-gan", **GENERATOR, "bounded": True}]
    document = retrieval(limit=4, victims=[hasher("cpah", hidden=16, **CROSS)], attacks=attacks)
    agree(document, "retrieval.prototype", "retrieval.generator", "retrieval.craft")


def test_purifiers_and_attacks_through_them(agree, retrieval, hasher, retpur, restorers):
    attacks = [{"name": name, "steps": 1, "draws": 2} for name in ("pgd-eot", "bpda-eot")]
    defenses = [retpur, {**retpur, "name": "gdmp", "reference": "noised"}, *restorers]
    document = retrieval(limit=4, victims=[hasher(backbone=CNN, epochs=1)], attacks=attacks, defenses=defenses)
    agree(document, "retrieval.restorer", "retrieval.craft", "retrieval.purify")


@pytest.mark.parametrize("features", ["xunet", "ssgan"])
def test_stego_networks(agree, stego, features):
    learning = [each.registered for each in registry.everything("detector") if each.learns]
    detectors = [{"name": name, **BAGS} for name in (learning if features == "xunet" else ["milgcn"])]
    document = stego(features={"name": features, "epochs": 1, "crop": 32}, detectors=detectors, **FEW_TRIALS)
    agree(document, "stego.train-extractor", "stego.extract", "stego.train-screen", "stego.train-detector")


def test_text_attacks_and_defenses(agree, text_campaign):
    attacks = ["greedy-gradient", {"name": "diffuadv", **DIFFUSION}, {"name": "diffuseq", "snap": True, **DIFFUSION}]
    defenses = ["normalise", {"name": "adv-train", "pairs": 10}]
    document = text_campaign(victims=[CHARACTERS], attacks=attacks, defenses=defenses, data={"limit": 6})
    agree(document, "text.train", "text.train-denoiser", "text.shard")


@pytest.mark.parametrize(("task", "victim"), [("causal", "transformer"), ("emotion-cause", "bilstm")])
def test_text_extraction(agree, text_campaign, task, victim):
    victims = [{"name": victim, "epochs": 4}]
    agree(text_campaign(task, {"limit": 4}, victims=victims, attacks=["greedy-gradient"]), "text.train", "text.shard")


def test_extraction_by_bert(agree, text_campaign, bert):
    victims = [{**bert, "tuned_layers": 0, "epochs": 4, "length": 16}]
    document = text_campaign("emotion-cause", {"limit": 4}, victims=victims, attacks=["greedy-gradient"])
    agree(document, "text.train", "text.shard")


def test_transformers(agree, text_campaign, bert):
    attacks = [{"name": "bert-attack", "model": bert["model"], "candidates": 5}, "greedy-gradient"]
    threat = {"budget": 10, "encoder": bert["model"], "cosine": 0}
    agree(text_campaign(victims=[bert], attacks=attacks, threat=threat, data={"limit": 6}), "text.train", "text.shard")


def test_training_resumes_from_its_checkpoint(client, gpu_client, retrieval, hasher, monkeypatch):
    document = retrieval(limit=4, victims=[hasher("cpah", hidden=8, **{**CROSS, "backbone": {**CNN, "width": 3}})])
    expected, save, saved = rows_of(client, document | ON_A_CPU), StepContext.checkpoint, collections.Counter()

    def dying(context, state):
        save(context, state)
        saved[context.resumed] += 1
        if not context.resumed:
            raise Lost("its node died")

    monkeypatch.setattr(StepContext, "checkpoint", dying)
    with workers_on_a_gpu():
        assert rows_of(gpu_client, document) == expected
    assert saved == {False: 2, True: 2}  # The backbone and the hash model each learn for an epoch in each attempt.


def waits(counts):
    return counts["read"] + counts["upload"]


def test_an_update_waits_for_nothing(counted, retrieval, hashers, restorers):
    def make(batch):
        sized = [
            {**each, "batch": batch, **({"backbone": {**CNN, "batch": batch}} if "backbone" in each else {})}
            for each in hashers
        ]
        return retrieval(limit=2, victims=sized)

    few, many = counted(make, 96, 48)
    for step in ("train", "retrieval.train"):
        assert many[step]["pinned"] > few[step]["pinned"] and waits(many[step]) == waits(few[step])


def test_gradient_attacks_and_samplers_stay_on_the_gpu(counted, retrieval, blackbox, hasher, retpur):
    def purified(size):
        attacks = [{"name": "dhta", "steps": size}, {"name": "pgd-eot", "steps": size, "draws": 1, "calls": size}]
        return retrieval(size, victims=[hasher(backbone=CNN)], attacks=attacks, defenses=[{**retpur, "steps": size}])

    def transferred(size):
        attacks = [{**SUBSTITUTE, "method": method, "label": method, "steps": size} for method in ("mi-fgsm", "cw")]
        return blackbox(8 * size, attacks=attacks)

    _, few, many = counted(purified, 1, 2, 4)
    assert few["retrieval.craft"] == many["retrieval.craft"] != {}
    assert few["retrieval.purify"] == many["retrieval.purify"] != {}
    _, few, many = counted(transferred, 1, 2, 4)
    assert few["blackbox.shard"] == many["blackbox.shard"] != {}


def test_more_images_add_no_transfers(counted, blackbox):
    _, few, many = counted(lambda limit: blackbox(limit, eps=1e-4, attacks=["square", "pgd"], shard=32), 3, 4, 32)
    assert few["blackbox.shard"] == many["blackbox.shard"] != {}


TEXT_MODULE = """
import torch

class Model(torch.nn.Linear):
    def forward(self, texts):
        return super().forward(torch.tensor([[score(text)] for text in texts], device=self.weight.device))

def build():
    model = Model(1, 1, bias=False)
    model.weight.data.fill_(1)
    return model
"""


@pytest.mark.parametrize("kind", ["characters", "bert", "own"])
def test_more_texts_add_few_transfers(counted, text_campaign, bert, own_model, kind):
    victim, attacks = {
        "characters": (CHARACTERS, [{"name": "diffuadv", **DIFFUSION}]),
        "bert": (bert, ["greedy-gradient"]),
        "own": (own_model(TEXT_MODULE, batch=4096), ["whd"]),
    }[kind]
    keys = {"victims": [victim], "attacks": attacks, "threat": {"budget": 8}, "shard": 32}
    _, few, many = counted(lambda limit: text_campaign(data={"limit": limit}, **keys), 3, 4, 32)
    # A batch goes on for as long as its slowest text, so eight times the texts may take a few more rounds.
    assert 0 < many["text.shard"].total() < 2 * few["text.shard"].total()


def test_covers_of_one_size_travel_together(counted, stego):
    features = {"name": "xunet", "epochs": 1, "crop": 40}
    (counts,) = counted(lambda each: stego(features=each, detectors="mean-score", **FEW_TRIALS), features)
    assert counts["stego.extract"]["read"] == 10 * 4  # The sizes, in training and test covers and their stegos.


@pytest.mark.parametrize(("setting", "fails", "width"), [("batch", "backward", 5), ("shard", "sign", 4)])
def test_running_out_of_memory_names_the_setting(client, blackbox, monkeypatch, setting, fails, width):
    def refuse(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(torch.Tensor, fails, refuse)
    handle = client.run(blackbox(victims=[{**CNN, "width": width}], attacks=["pgd"]))
    assert f"out of memory. Lower `{setting}`" in client.cells(handle.id)[0]["error"]
