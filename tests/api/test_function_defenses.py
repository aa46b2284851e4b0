import functools
import io

import numpy as np
import pytest
import torch
from PIL import Image

import quintain
from quintain.core.errors import QuintainError

EPS = 0.02
ADAPTIVE = {"name": "pgd", "steps": 20, "adaptive": True}
attack = functools.partial(quintain.evaluate, eps=EPS, attacks=[ADAPTIVE], progress=False)


def through_png(images):
    files = [io.BytesIO() for _ in images]
    for file, image in zip(files, images.numpy(), strict=True):
        Image.fromarray(np.uint8(image.transpose(1, 2, 0) * 255 + 0.5)).save(file, "PNG")
    return torch.stack([torch.tensor(np.array(Image.open(file))).permute(2, 0, 1) / 255 for file in files])


HARMLESS = {
    "rounded": lambda images: images.mul_(4096).round_().div_(4096),
    "outside torch": through_png,
    "softmax": lambda logits: (logits / 100).softmax(1),
    "one-hot": lambda logits: torch.eye(4)[logits.argmax(1)],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HARMLESS)
@pytest.mark.parametrize("entry", ["auto", ADAPTIVE], ids=["auto", "pgd"])
def test_a_function_that_only_hides_gradients_gains_nothing(model, data, exact, name, entry):
    result = attack(model, *data, defenses=[HARMLESS[name]], attacks=[entry])
    assert result.robust_accuracy.value == pytest.approx(exact(model, *data, EPS).double().mean().item(), abs=1 / 24)
    assert set(result.metrics["knowledge"].to_pylist()) == {"adaptive"}


def test_a_function_with_a_gradient_is_descended_through_it(model, data, exact):
    x, y = data
    result = attack(model, x.flip(3), y, defenses=[lambda images: images.flip(3)])
    assert torch.equal(model(result.adversarial.flip(3)).argmax(1) == y, exact(model, x, y, EPS))


def test_auto_gets_through_a_function_that_moves_pixels_and_rounds_them(model, data, exact):
    x, y = data
    result = attack(
        model, x.flip(3), y, defenses=[lambda images: (images.flip(3) * 4096).round() / 4096], attacks="auto"
    )
    assert torch.equal(model(result.adversarial.flip(3)).argmax(1) == y, exact(model, x, y, EPS)) and not result.doubts


def test_a_draw_for_the_whole_batch_becomes_a_draw_for_each_query(model, data):
    def sometimes_wrong(logits):
        return logits.roll(1, 1) if np.random.rand() < 0.15 else logits

    keys = {"defenses": [sometimes_wrong], "attacks": "square", "budget": 5}
    first, second = (attack(model, *data, shard=shard, **keys).samples.drop_columns("campaign") for shard in (24, 5))
    assert first["clean_correct"].to_pylist() == (model(data[0]).argmax(1) == data[1]).tolist()
    assert first.to_pylist() == second.to_pylist() and any(first["control"].to_pylist())


def test_no_image_depends_on_the_others_in_its_batch(model, data):
    def centred(images):
        return (images - images.mean(0) + 0.5).clamp(0, 1)

    assert attack(model, *data, defenses=[centred]).clean_accuracy.value == 0.25, "alone, each image turns grey"


@pytest.mark.slow
def test_a_campaign_file_names_the_function_and_sweeps_its_arguments(evaluate, tmp_path):
    (tmp_path / "defense.py").write_text("def squeeze(x, levels):\n    return (x * levels).round() / levels\n")
    entry = {"name": "on-images", "call": f"{tmp_path}/defense.py:squeeze", "label": "squeeze"}
    attacks = [{"name": "pgd", "steps": 20}, {**ADAPTIVE, "label": "adaptive"}]
    _, metrics = evaluate(defenses=["none", {**entry, "arguments": {"levels": {"grid": [1e-9, 255]}}}], attacks=attacks)
    found = {
        (attack, defense[-5:]): row["value"]
        for (attack, defense, name), row in metrics.items()
        if name == "robust_accuracy"
    }
    assert found["adaptive", "=255)"] == pytest.approx(found["pgd", "none"], abs=0.05) and found["pgd", "e-09)"] == 0.25


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda images: images[0], r"returned shape \(3, 8, 8\)"), (lambda logits: logits.oops, "raised AttributeError")],
)
def test_a_function_that_does_not_work_is_refused_before_any_attack(model, data, function, message):
    with pytest.raises(QuintainError, match=f"defenses: .*{message}"):
        attack(model, *data, defenses=[function])
