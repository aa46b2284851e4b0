import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from quintain.core.errors import QuintainError
from quintain.tasks.images.data.split import Frame
from quintain.tasks.images.victims.layers import IMAGENET, Normalise
from quintain.tasks.images.victims.pt2 import load_program
from quintain.tasks.images.victims.victim import Victim, count_weights

IMAGES = np.random.default_rng(0).random((12, 3, 32, 32), np.float32) ** np.arange(1, 13)[:, None, None, None]
IMAGES = IMAGES.astype(np.float32)


class Trap:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def lively(module, head, forward=None):
    """The module with its batch norms fitted to IMAGES and its head centred, so that it tells them apart."""
    forward = forward or module
    for part in module.modules():
        if isinstance(part, nn.BatchNorm2d):
            part.momentum = 1
    with torch.no_grad():
        module.train()
        forward(torch.tensor(IMAGES))
        module.eval()
        head.bias -= forward(torch.tensor(IMAGES)).mean(0)
        return forward(torch.tensor(IMAGES)).argmax(1).numpy()


def small():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, 5))


@pytest.fixture
def agrees(evaluate, tmp_path):
    """Checks that a victim, run through a campaign, gives IMAGES the labels that its source gives them."""

    def check(victim, labels, **data):
        assert len(set(labels)) > 1
        np.savez(tmp_path / "images.npz", x=IMAGES, y=labels)
        data = {"test": str(tmp_path / "images.npz"), **data}
        rows, _ = evaluate(victims=[victim], data=data, threat={"eps": 0.01, "budget": 1})
        assert [row["clean_correct"] for row in rows] == [True] * len(IMAGES)
        assert "error" not in {row["outcome"] for row in rows}

    return check


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "vgg19", "alexnet"])
@pytest.mark.parametrize("shape", [(1, 5, 5), (1, 28, 28), (3, 65, 97)])
def test_architectures_take_any_size(name, shape):
    frame = Frame(channels=shape[0], height=shape[1], width=shape[2])
    module = Victim.parse({"name": name, "width": 2}).architecture(frame, 7)
    assert module(torch.rand(2, *shape)).shape == (2, 7)


@pytest.mark.parametrize(
    ("name", "reference"), [("resnet18", "resnet18"), ("resnet50", "resnet50"), ("vgg19", "vgg19_bn")]
)
def test_architectures_have_torchvisions_parameters(name, reference):
    from torchvision import models

    with torch.device("meta"):
        ours = Victim.parse(name).architecture(Frame(channels=3, height=224, width=224), 1000)
        theirs = models.get_model(reference)
    assert {k: v.shape for k, v in ours.state_dict().items()} == {k: v.shape for k, v in theirs.state_dict().items()}


def test_alexnet_has_the_published_size():
    with torch.device("meta"):
        module = Victim.parse("alexnet").architecture(Frame(channels=3, height=224, width=224), 1000)
    assert count_weights(module) == pytest.approx(61_100_840, rel=1e-4)


def test_a_trainable_architecture_and_a_factory_from_a_checkpoint(agrees, victim, tmp_path):
    torch.manual_seed(0)
    module = Victim.parse({"name": "resnet18", "width": 2}).architecture(Frame(channels=3, height=32, width=32), 5)
    labels = lively(module, module.fc, lambda x: module(2 * x - 1))
    safetensors.torch.save_file(module.state_dict(), tmp_path / "a.safetensors")
    keys = {"checkpoint": str(tmp_path / "a.safetensors"), "mean": 0.5, "std": 0.5}
    agrees({"name": "resnet18", "width": 2, **keys}, labels)
    source = """
    from quintain.tasks.images.data.split import Frame
    from quintain.tasks.images.victims.resnet import ResNet18
    build = lambda: ResNet18(width=2).architecture(Frame(channels=3, height=32, width=32), 5)
    """
    agrees(victim(source, **keys), labels)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["torchvision/shufflenet_v2_x0_5", "timm/resnet10t"])
def test_a_named_model_from_a_checkpoint_normalises_its_input(agrees, tmp_path, name):
    import timm
    from torchvision import models

    torch.manual_seed(0)
    hub, model = name.split("/")
    module = (timm.create_model if hub == "timm" else models.get_model)(model, num_classes=5)
    labels = lively(module, module.fc, lambda x: module(Normalise(*IMAGENET)(x)))
    torch.save(module.state_dict(), tmp_path / "a.pt")
    agrees({"name": name, "checkpoint": str(tmp_path / "a.pt"), "optimize": False}, labels, size=32)


def test_a_hugging_face_folder(agrees, client, campaign, tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=5)
    model = transformers.ResNetForImageClassification(config)
    mean, std = [0.1, 0.5, 0.9], [0.5, 0.1, 0.2]
    labels = lively(model, model.classifier[1], lambda x: model(Normalise(mean, std)(x)).logits)
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32}, image_mean=mean, image_std=std)
    for name, part in (("whole", model), ("headless", model.resnet)):
        part.save_pretrained(tmp_path / name)
        processor.save_pretrained(tmp_path / name)
    agrees({"name": "huggingface", "path": str(tmp_path / "whole")}, labels)
    handle = client.run(campaign(victims=[{"name": "huggingface", "path": str(tmp_path / "headless")}]))
    assert "no trained classifier" in client.cells(handle.id)[0]["error"]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["fixed batch", "any batch", "training mode", "two outputs"])
def test_an_exported_model(agrees, tmp_path, form):
    module = small()
    labels = lively(module, module[-1])
    if form == "two outputs":
        module.forward = lambda x: (x.flatten(1), nn.Sequential.forward(module, x))
    shapes = ({0: torch.export.Dim.DYNAMIC},) if form == "any batch" else None
    program = torch.export.export(
        module.train(form == "training mode"), (torch.rand(5, 3, 32, 32),), dynamic_shapes=shapes
    )
    torch.export.save(program, tmp_path / "a.pt2")
    agrees({"name": "export", "path": str(tmp_path / "a.pt2")}, labels)


def test_an_exported_file_runs_no_code(tmp_path):
    module, sprung = small().eval(), tmp_path / "sprung"
    x = torch.rand(2, 3, 32, 32)
    torch.export.save(
        torch.export.export(module, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)), tmp_path / "a.pt2"
    )
    torch.save(Trap(sprung), tmp_path / "trap")

    def edited(suffix, edit):
        with zipfile.ZipFile(tmp_path / "a.pt2") as old, zipfile.ZipFile(tmp_path / "b.pt2", "w") as new:
            for name in old.namelist():
                new.writestr(name, edit(old.read(name)) if name.endswith(suffix) else old.read(name))
        return tmp_path / "b.pt2"

    program = load_program(edited("model.pt", lambda _: (tmp_path / "trap").read_bytes()))
    assert torch.equal(program.module()(x), module(x))
    for suffix, old, new in [
        ("weights_config.json", b'"use_pickle": false', b'"use_pickle": true'),
        ("model.json", b"torch.ops.aten.linear.default", b"torch.load"),
        ("model.json", b'"expr_str": "', f"\"expr_str\": \"open('{sprung}', 'w') and ".encode()),
    ]:
        with pytest.raises(QuintainError, match=r"pickled objects|no plain tensor operation"):
            load_program(edited(suffix, lambda content, old=old, new=new: content.replace(old, new)))
    assert not sprung.exists()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("torchvision/resnet81", "Did you mean 'resnet18'"),
        ("timm/resnet18.a1_in1", "Did you mean 'resnet18.a1_in1k'"),
        ({"name": "huggingface"}, "either `model`"),
        ({"name": "resnet18", "mean": 0.5}, "go with a `checkpoint`"),
    ],
)
def test_mistakes_surface_at_planning(client, campaign, entry, message):
    with pytest.raises(QuintainError, match=message):
        client.plan(campaign(victims=[entry]))


def test_a_narrow_resnets_shortcut_is_a_strided_convolution():
    frame = Frame(channels=1, height=28, width=28)
    shortcut = Victim.parse({"name": "resnet18", "width": 8}).architecture(frame, 10).layer2[0].downsample[0]
    x = torch.rand(2, 8, 7, 7)
    torch.testing.assert_close(shortcut(x), nn.functional.conv2d(x, shortcut.weight, stride=2))
