import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from quintain.tasks.images.victims.classifier import Classifier
from quintain.tasks.images.victims.layers import Normalise
from quintain.tasks.nn.accelerate.fusion import Unfusable, fuse
from quintain.tasks.nn.accelerate.packing import PackedConv2d
from quintain.tasks.nn.accelerate.patching import Patcher
from quintain.tasks.nn.seeding import seeded


class Residual(nn.Module):
    def __init__(self, stride):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(4, 4, 3, stride, 1), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
        self.shortcut = nn.Conv2d(4, 4, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return torch.relu(self.body(x) + self.shortcut(x))


class Gate(nn.Module):
    """Every output depends on every input, so what is local ends here."""

    def forward(self, x):
        return x * x.mean((2, 3), keepdim=True).sigmoid()


LAYERS = {
    "residual": lambda: Residual(1),
    "strided residual": lambda: Residual(2),
    "dilated": lambda: nn.Conv2d(4, 4, 3, padding=2, dilation=2, groups=2),
    "unpadded": lambda: nn.Conv2d(4, 4, (2, 3), (1, 2)),
    "halve": lambda: nn.MaxPool2d(2),
    "pool": lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True),
    "reflected": lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
    "gate": Gate,
}


def network(names):
    with seeded(0):
        stem = [Normalise((0.4, 0.5, 0.6), (0.2,)), nn.Conv2d(3, 4, 5, padding=2)]
        return nn.Sequential(*stem, *(LAYERS[name]() for name in names), nn.Flatten()).eval().requires_grad_(False)


def edited(rng, x, most):
    query = x.copy()
    for image in query:
        side = rng.integers(1, most + 1)
        top, left = (rng.integers(size - side + 1) for size in image.shape[1:])
        image[:, top : top + side, left : left + side] = rng.random((3, 1, 1))
    return query


@pytest.mark.slow
@given(st.lists(st.sampled_from(list(LAYERS)), max_size=3), st.integers(0, 1000))
def test_recomputing_an_edit_gives_every_output_of_the_whole_network(names, seed):
    rng, module = np.random.default_rng(seed), network(names)
    x = rng.random((4, 3, 37, 44), np.float32)
    patcher = Patcher(fuse(module, torch.tensor(x)), torch.tensor(x))
    for _ in range(12):
        rows = rng.integers(4, size=rng.integers(1, 5))  # In any order, some absent and some twice.
        query = edited(rng, x[rows], rng.choice([2, 6, 37]))
        torch.testing.assert_close(patcher(query), module(torch.tensor(query)), atol=1e-4, rtol=1e-4)
        kept = rng.random(len(rows)) < 0.5
        x[rows[kept]] = query[kept]


def test_edits_of_one_image_share_its_lane():
    rng, module = np.random.default_rng(0), network(["residual"])
    x = rng.random((2, 3, 37, 44), np.float32)
    patcher = Patcher(fuse(module, torch.tensor(x)), torch.tensor(x))
    for rows in ([0, 0, 0, 1, 1, 1], [1, 0, 1, 0], [0], [0] * 6):
        x[0, :, :9] += len(rows) == 1  # The image itself moves, as at a step of ZOO.
        query = edited(rng, x[rows], 1)
        torch.testing.assert_close(patcher(query), module(torch.tensor(query)), atol=1e-4, rtol=1e-4)
    assert len(patcher._edits) == 2


def test_a_forward_with_optional_parameters_is_patched():
    class Optional(nn.Sequential):
        def forward(self, x, scale=2.0):
            return scale * super().forward(x)

    module, x = Optional(*network(["residual"])), np.random.default_rng(0).random((2, 3, 20, 20), np.float32)
    torch.testing.assert_close(Patcher(fuse(module, torch.tensor(x)), torch.tensor(x))(x), module(torch.tensor(x)))


def test_only_a_window_is_computed_whether_the_last_edit_was_kept_or_undone(monkeypatch):
    monkeypatch.setattr("quintain.tasks.nn.accelerate.patching._LAYER_COST", 0)
    rng, areas, convolve = np.random.default_rng(0), [], PackedConv2d.convolve
    classifier, x = Classifier(network(["residual"]), "cpu", True), rng.random((3, 3, 96, 96), np.float32)
    classifier(x, edits=True)
    monkeypatch.setattr(
        PackedConv2d, "convolve", lambda layer, x, rim: areas.append(x[0, 0].numel()) or convolve(layer, x, rim)
    )
    for turn in range(6):
        query = edited(rng, x, 3)
        classifier(query, edits=True)
        x[turn % 3] = query[turn % 3]
    assert len(areas) == 12 and max(areas) == 11**2


@pytest.mark.parametrize(("width", "rows", "patched"), [(4, 64, False), (128, 1, False), (128, 8, True)])
def test_only_calls_with_enough_work_are_patched(width, rows, patched):
    module = nn.Sequential(nn.Conv2d(3, width, 3), nn.ReLU(), nn.Conv2d(width, width, 3), nn.Flatten())
    classifier = Classifier(module, "cpu", True)
    classifier(np.random.default_rng(0).random((rows, 3, 16, 16), np.float32), edits=True)
    assert ("edits recomputed locally" in classifier.notes) == patched


def test_a_network_with_nothing_local_is_refused():
    x = torch.rand(2, 3, 8, 8)
    with pytest.raises(Unfusable, match="convolutions"):
        Patcher(fuse(nn.Sequential(nn.Flatten(), nn.Linear(192, 3)).eval(), x), x)


def test_bf16_changes_scores_a_little_and_no_label():
    with seeded(0):
        module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 5))
        x = torch.rand(2000, 3, 8, 8).numpy()
    module[-1].weight.data *= 20
    classifier = Classifier(module, "cpu", "bf16")
    quick, exact = classifier(x), classifier(x, original=True)
    assert 1e-4 < np.abs(quick - exact).max() < 0.1
    assert (quick.argmax(1) == exact.argmax(1)).all()
    assert (module.bfloat16()(torch.tensor(x).bfloat16()).argmax(1).numpy() != exact.argmax(1)).any()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_graphs_answer_as_the_module_does():
    classifier = Classifier(network(["residual", "halve"]), "cuda", "cuda-graphs")
    for rows in (5, 1, 7):
        x = np.random.default_rng(rows).random((rows, 3, 16, 16), np.float32)
        np.testing.assert_allclose(classifier(x), classifier(x, original=True), atol=1e-3)
    assert "CUDA graphs" in classifier.notes
