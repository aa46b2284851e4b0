"""What a named model is fed equals what its library would feed it."""

import numpy as np
import pytest
import torch
from PIL import Image

from quintain.tasks.images.victims.victim import Victim

SIZES = [(301, 420), (333, 250), (224, 224)]
PHOTOS = [Image.fromarray(np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)) for size in SIZES]


@pytest.fixture
def fed(desk, tmp_path):
    """The deployed victim, and the pixels that it gets for some photos."""

    def run(entry, photos=PHOTOS):
        (tmp_path / "set/0").mkdir(parents=True)
        for index, photo in enumerate(photos):
            photo.save(tmp_path / f"set/0/{index}.png", compress_level=0)
        data = desk.data("set")
        deployed = desk.parse(Victim, entry).deploy(desk, data, 0)
        return deployed, data.split(desk, "test", deployed.frame, None).load(desk, range(len(photos)))[0]

    return run


def same(deployed, pixels, expected):
    mean, std = (np.reshape(each, (-1, 1, 1)) for each in (deployed.network.mean, deployed.network.std))
    pixels = pixels[:, ::-1] if getattr(deployed.network, "bgr", False) else pixels
    assert np.abs(pixels - (np.asarray(expected) * std + mean)).max() < 0.01 / 255


@pytest.mark.parametrize("name", ["resnet10t.c3_in1k", "convnext_tiny.fb_in22k_ft_in1k_384"])
def test_timm(fed, name):
    import timm

    transform = timm.data.create_transform(**timm.data.resolve_data_config({}, timm.get_pretrained_cfg(name).to_dict()))
    same(*fed(f"timm/{name}"), torch.stack(list(map(transform, PHOTOS))))


def test_torchvision(fed):
    from torchvision.models import ResNet50_Weights

    same(*fed("torchvision/resnet50"), torch.stack(list(map(ResNet50_Weights.DEFAULT.transforms(), PHOTOS))))


def test_images_that_all_have_the_models_size_are_left_alone(fed, desk):
    _, pixels = fed("torchvision/resnet50", PHOTOS[2:])
    assert np.array_equal((pixels[0] * 255).round(), np.transpose(PHOTOS[2], (2, 0, 1)))
    assert "not resized" in desk.notes[0]


@pytest.mark.parametrize(
    ("kind", "options"),
    [("Perceiver", {}), ("Levit", {}), ("ConvNext", {}), ("MobileViT", {}), ("ViT", {"resample": 0})],
)
def test_hugging_face(fed, tmp_path, kind, options):
    transformers = pytest.importorskip("transformers")
    getattr(transformers, f"{kind}ImageProcessor")(**options).save_pretrained(tmp_path / "model")
    transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1]).save_pretrained(tmp_path / "model")
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / "model")
    expected = torch.cat([processor(photo, return_tensors="pt")["pixel_values"] for photo in PHOTOS])
    same(*fed({"name": "huggingface", "path": "model"}), expected)
