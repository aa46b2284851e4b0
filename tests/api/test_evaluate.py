import collections
import copy
import functools
import os
import random
import subprocess
import sys
import threading
from collections.abc import Callable

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import quintain
from quintain import Client, Defense, ScoreAttack
from quintain.core import live
from quintain.core.errors import QuintainError
from quintain.db import mirror

EPS = 0.02
PGD = {"name": "pgd", "steps": 20}
attack = functools.partial(quintain.evaluate, eps=EPS, attacks=[PGD], progress=False)


def outcomes(result):
    return result.samples["outcome"].to_pylist()


def test_the_result_is_true_and_its_examples_are_aligned_with_x(model, data, exact):
    x, y = data
    result = attack(model, x, y, attacks=[PGD, "square"], budget=50)
    correct, robust = model(x).argmax(1) == y, exact(model, x, y, EPS)
    assert 0 < robust.sum() < correct.sum() < 24
    found = result.robust_accuracy
    assert (found.value, found.n) == (
        pytest.approx(robust.double().mean().item()),
        24,
    ) and found.low < found.value < found.high
    assert result.clean_accuracy.value == pytest.approx(correct.double().mean().item())
    assert (result.adversarial - x).abs().max() <= EPS + 1e-6
    assert torch.equal(model(result.adversarial).argmax(1) == y, robust)
    assert torch.equal((result.adversarial != x).flatten(1).any(1), correct & ~robust)
    assert result.select(attack="square").samples["sample"].to_pylist() == list(range(24))
    assert torch.equal(result.select(attack="worst-case").adversarial, result.adversarial)
    assert result.id in Client().history(victim="Sequential")["campaign"].to_pylist()
    assert not live._objects


def test_the_views_show_intervals_and_keep_text_as_text(model, data):
    result = attack(model, *data, label="<b>mine</b>")
    assert repr(result.robust_accuracy) in repr(result) and "<b>mine</b>" in repr(result)
    assert "&lt;b&gt;mine" in result._repr_html_() and "<b>" not in result._repr_html_()


def test_a_doubt_travels_with_the_figure(model, data):
    with pytest.warns(UserWarning, match="in doubt: No adaptive attack"):
        result = attack(model, *data, defenses="sat", attacks="square", budget=2)
    assert result.robust_accuracy.doubts == tuple(result.doubts) and not result.clean_accuracy.doubts
    assert "in doubt" in repr(result.robust_accuracy) and f"Doubt: {result.doubts[0]}" in repr(result)


def test_a_row_in_doubt_says_why_though_the_worst_case_is_not(model, data):
    attacks = ["square", {"name": "square", "adaptive": True, "label": "adapted"}]
    result = attack(model, *data, defenses="sat", attacks=attacks, budget=2)
    assert not result.doubts and repr(result).count("in doubt") == 2
    assert "Doubt about square alone: No adaptive attack" in repr(result)


def test_several_defenses_or_radii_must_be_told_apart(model, data, exact):
    result = attack(model, *data, eps={"grid": [0.01, "5/255"]})
    with pytest.raises(QuintainError, match=r"select\(eps=0.01\)"):
        _ = result.robust_accuracy
    assert result.select(eps="5/255").robust_accuracy.value == pytest.approx(
        exact(model, *data, 5 / 255).double().mean().item()
    )


FORMS = {
    "arrays": lambda x, y: (x.numpy(), y.numpy()),
    "bytes, channels last": lambda x, y: ((x * 255).round().byte().permute(0, 2, 3, 1).numpy(), y.tolist()),
    "float64, one-hot": lambda x, y: (x.double().requires_grad_(), torch.eye(4)[y]),
    "data set": lambda x, y: (TensorDataset(x, y),),
    "loader": lambda x, y: (DataLoader(TensorDataset(x, y), batch_size=23),),
    "batches": lambda x, y: (zip(x.split(5), y.split(5), strict=True),),
    "records": lambda x, y: (
        [
            {"img": Image.fromarray(np.uint8(a.permute(1, 2, 0).numpy() * 255 + 0.5)), "label": int(b)}
            for a, b in zip(x, y, strict=True)
        ],
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_images_in_any_form_give_the_same_examples_in_that_form(model, data, exact, form):
    result = attack(model, *FORMS[form](*data))
    found = torch.as_tensor(result.adversarial).float()
    if form in ("bytes, channels last", "records"):
        assert isinstance(result.adversarial, np.ndarray)
        found = found.permute(0, 3, 1, 2) / 255
    assert torch.equal(model(found).argmax(1) == data[1], exact(model, *data, EPS))


def test_normalised_images_are_attacked_in_pixels_or_refused(model, data, exact):
    x, y = data
    mean, std = torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1), torch.tensor([0.2, 0.25, 0.3]).view(3, 1, 1)

    def takes_normalised(z):
        return model(z * std + mean)

    with pytest.raises(QuintainError, match="give the `mean` and `std`"):
        attack(takes_normalised, (x - mean) / std, y)
    for given in ((x - mean) / std, x):
        result = attack(takes_normalised, given, y, mean=mean, std=std)
        judge = model if given is x else takes_normalised
        assert torch.equal(judge(result.adversarial).argmax(1) == y, exact(model, x, y, EPS))


@pytest.mark.parametrize(
    "hold", [tuple, lambda pair: [TensorDataset(*pair)], lambda pair: [DataLoader(TensorDataset(*pair), 5)]]
)
def test_a_limit_draws_from_data_that_is_sorted_by_class(model, data, hold):
    order = data[1].argsort()
    result = attack(model, *hold((data[0][order], data[1][order])), limit=6)
    rows = result.samples.to_pylist()
    assert len(rows) == 6 and len({row["label"] for row in rows}) > 1
    for row in rows:
        assert model(result.adversarial[row["sample"]][None]).argmax() == row["prediction"]


def test_a_limit_reads_no_more_of_a_data_set_than_it_needs(model, data):
    read = []
    assert attack(model, (read.append(1) or pair for pair in zip(*data, strict=True)), limit=5).clean_accuracy.n == 5
    assert len(read) == 5


class Predictor:
    def __init__(self, model):
        self.model, self.lock = model, threading.Lock()

    def probabilities(self, images):
        assert isinstance(images, np.ndarray) and images.shape[-1] == 3
        with self.lock, torch.no_grad():
            return self.model(torch.from_numpy(images).permute(0, 3, 1, 2)).softmax(1).numpy()


def test_a_function_of_arrays_is_attacked_as_the_module_behind_it(model, data):
    keys = {"attacks": "square", "budget": 30}
    found = attack(Predictor(model).probabilities, data[0].permute(0, 2, 3, 1).numpy(), data[1], **keys)
    assert outcomes(found) == outcomes(attack(model, *data, **keys)) and "success" in outcomes(found)


class Training(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.norm, self.inner = nn.BatchNorm2d(3, eps=1e-12), inner
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return {"features": x.flatten(1), "logits": self.inner(nn.functional.dropout(self.norm(x), 0.9, self.training))}


def state(model):
    return (
        [part.training for part in model.modules()],
        [(each.requires_grad, None if each.grad is None else each.grad.tolist()) for each in model.parameters()],
        {name: value.tolist() for name, value in model.state_dict().items()},
        (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        (
            torch.get_num_threads(),
            torch.backends.cudnn.allow_tf32,
            torch.is_grad_enabled(),
            dict(os.environ),
            sys.path[:],
        ),
    )


@pytest.mark.parametrize("hold", ["module", "closure", "forward", "out of sight"])
def test_a_model_in_training_is_evaluated_properly_and_left_as_it_was(model, data, exact, hold, monkeypatch):
    x, y = data
    robust, whole = exact(model, x, y, EPS), Training(model)
    model[1].bias.requires_grad_(False)
    whole(x)["logits"].sum().backward()
    whole.norm.reset_running_stats()
    monkeypatch.setattr(collections, "kept_elsewhere", whole, raising=False)
    given = {
        "module": whole,
        "closure": lambda x: whole(x),
        "forward": whole.forward,
        "out of sight": lambda x: collections.kept_elsewhere(x),
    }[hold]
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    before = state(whole)
    with torch.inference_mode():
        result = attack(given, DataLoader(TensorDataset(x, y), 7, shuffle=True))
    after = state(whole)
    torch.set_num_threads(threads)
    assert after == before and "training mode" in result.notes[0]
    assert result.robust_accuracy.value == pytest.approx(robust.double().mean().item())


def test_an_interrupted_call_also_hands_the_model_back(model, data, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("quintain.jobs.runtime.supervisor.Supervisor._on_finished", interrupt)
    before = state(model.train())
    with pytest.raises(KeyboardInterrupt):
        attack(model, *data)
    assert state(model) == before and Client().list()["state"][0].as_py() == "cancelled"


def test_whatever_changes_between_two_calls_is_seen(model, data, exact):
    x, y = data
    shift = [0]

    def shifted(x):
        return model(x).roll(shift[0], 1)

    first = [attack(each, x, y).robust_accuracy.value for each in (model, shifted)]
    assert first == [pytest.approx(exact(model, x, y, EPS).double().mean().item())] * 2
    shift[0] = 1
    assert attack(shifted, x, y).clean_accuracy.value == pytest.approx(
        (shifted(x).argmax(1) == y).double().mean().item()
    )
    model[1].bias.data[0] += 1
    assert (
        attack(model, x, y).robust_accuracy.value
        == pytest.approx(exact(model, x, y, EPS).double().mean().item())
        != first[0]
    )


def on_the_spot():
    class Guess(ScoreAttack):
        direction: Callable
        tries: int = 1

        def search(self, sample):
            for _ in range(self.tries):
                yield sample.threat.project(sample.image[None] + self.direction(sample.label), sample.image)

    class Constant(Defense, name="constant"):
        """Gives one answer. It stays in the registry, where other tests expect a summary of each method."""

        answer: int = 0

        def wrap(self, victim, context):
            return lambda x, seeds: np.eye(4)[[self.answer] * len(x)]

    return Guess, Constant


def test_attacks_and_defenses_may_be_defined_on_the_spot(model, data):
    Guess, Constant = on_the_spot()
    away = -model[1].weight.detach().view(4, 3, 8, 8).numpy()
    attacks = [Guess(direction=lambda label: away[label], tries=3), Guess(direction=lambda label: 0, label="idle")]
    result = attack(model, *data, attacks=attacks, defenses=["none", "constant", Constant(answer=1, label="one")])
    plain = result.select(defense="none")
    assert plain.select(attack="Guess").success_rate.value > plain.select(attack="idle").success_rate.value == 0
    assert max(plain.samples["queries"].to_pylist()) == 3
    for defense, label in (("constant", 0), ("one", 1)):
        assert {row["label"] for row in result.select(defense=defense).samples.to_pylist() if row["clean_correct"]} == {
            label
        }


def test_the_same_call_runs_on_a_cluster(model, data, cluster):
    Guess, _ = on_the_spot()
    inner, scale = Training(model), torch.tensor(0.9)
    keys = {"attacks": [PGD, Guess(direction=lambda label: 1)], "defenses": [lambda images: images * scale]}
    here, there = (attack(lambda x: inner(x), *data, client=client, **keys) for client in (None, cluster))
    assert outcomes(there) == outcomes(here) and torch.allclose(there.adversarial, here.adversarial)
    pids = cluster.database.engine.connect().exec_driver_sql(
        f"SELECT provenance ->> 'pid' FROM steps WHERE campaign_id = '{there.id}'"
    )
    assert os.getpid() not in pids.scalars().all()
    with pytest.raises(QuintainError, match="cannot travel"):
        attack(Predictor(model).probabilities, data[0].permute(0, 2, 3, 1), data[1], client=cluster)


SCRIPT = """
import os, sys, torch
from quintain import ScoreAttack, evaluate

class Net(torch.nn.Module):
    def forward(self, x):
        return x.mean((2, 3))

class Dim(ScoreAttack, name="dim"):
    def search(self, sample):
        yield sample.threat.project(1 - sample.image[None], sample.image)

before = dict(os.environ)
x = 0.45 + 0.1 * torch.eye(3).view(3, 3, 1, 1).expand(3, 3, 4, 4)
result = evaluate(Net(), x, [0, 1, 2], eps=0.2, attacks=["dim"])
assert dict(os.environ) == before and not {"mlflow", "ray", "alembic"} & sys.modules.keys()
print(result.id, result.robust_accuracy.value)
"""


@pytest.mark.slow
def test_a_script_with_its_own_classes_shows_progress_and_reaches_mlflow(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        env={**os.environ, "QUINTAIN_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    campaign, robust = done.stdout.split()
    assert float(robust) == 0 and f"{campaign} evaluate: 0%" in done.stderr
    client = Client(home=tmp_path)
    store = mirror.Mirror(client.database, client.settings.mlflow_uri, tmp_path).client
    runs = store.search_runs([store.get_experiment_by_name("quintain/blackbox").experiment_id])
    assert [run.data.metrics["clean_accuracy"] for run in runs if run.data.metrics] == [1]
    with pytest.raises(QuintainError, match="unknown attack 'dim@"):
        Client(home=tmp_path, executor="inline").run(client.export(campaign))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m, x, y: attack(m, x, y, epsilon=1), "no keyword 'epsilon'"),
        (lambda m, x, y: attack(m, x, y, eps=8), "Try 8/255"),
        (lambda m, x, y: attack(m, x, y, limit=0), "limit: "),
        (lambda m, x, y: attack(m, x * 255, y), "std=1/255"),
        (lambda m, x, y: attack(m, x, y[:5]), "24 images and 5 labels"),
        (lambda m, x, y: attack(m, x), "Give labels"),
        (lambda m, x, y: attack(m, x.flatten(1), y), "must be NCHW"),
        (lambda m, x, y: attack(m, x * torch.nan, y), "finite"),
        (lambda m, x, y: attack(m, x, y + 1), "has the label 4"),
        (lambda m, x, y: attack(m, x[:, :, :4], y), "the model raised RuntimeError"),
        (lambda m, x, y: attack(lambda x: m(x).argmax(1), x, y), "whole numbers"),
        (lambda m, x, y: attack(m.state_dict(), x, y), "an nn.Module or a function"),
        (lambda m, x, y: attack(m, x, y, attacks=[copy.copy]), "is no attack"),
        (lambda m, x, y: attack(m, x, y, defenses=[lambda t: t]), "say what the function acts on"),
    ],
)
def test_a_mistake_is_named(model, data, change, message):
    with pytest.raises(QuintainError, match=message):
        change(model, *data)


def made_for_inference(model):
    with torch.inference_mode():
        return copy.deepcopy(model)


HELD = {
    "weights from inference mode": made_for_inference,
    "frozen TorchScript": lambda model: torch.jit._freeze.freeze(torch.jit._script.script(model)),
    "in inference mode": lambda model: torch.inference_mode()(lambda x: model(x)),
    "without gradients": lambda model: torch.no_grad()(lambda x: model(x).softmax(1)),
    "through NumPy": lambda model: lambda x: model(torch.from_numpy(x.numpy())).detach().numpy(),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("way", HELD)
def test_by_default_the_figure_is_the_exact_one_however_the_model_is_held(model, data, exact, way):
    result = quintain.evaluate(HELD[way](model), *data, eps=EPS, progress=False)
    assert torch.equal(model(result.adversarial).argmax(1) == data[1], exact(model, *data, EPS))
    assert bool(result.robust_accuracy.doubts) == (way == "through NumPy") and not result.errors


def test_a_large_model_is_attacked_with_the_callers_threads(model, data):
    seen, before = [], torch.get_num_threads()
    model.register_parameter("ballast", nn.Parameter(torch.zeros(1).expand(10**8)))
    model.register_forward_pre_hook(lambda *_: seen.append(torch.get_num_threads()))
    torch.set_num_threads(3)
    attack(model, *data, limit=2, attacks="square", budget=2)
    torch.set_num_threads(before)
    assert seen[-1] == 3
