"""Folders and label files as data sets lay them out."""

import json

import numpy as np
import pytest
from PIL import Image

from quintain.core.errors import QuintainError


@pytest.fixture
def load(desk, tmp_path):
    """Writes files: a number is an image of that grey. Returns each loaded image's grey and label."""

    def run(files, test="set", **keys):
        for name, content in files.items():
            path = tmp_path / "set" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content) if isinstance(content, str) else Image.new("L", (4, 4), content).save(path, "PNG")
        images, labels = desk.load(test, **{"outputs": 3, **keys})
        return sorted(zip(np.round(images[:, 0, 0, 0] * 255).tolist(), labels.tolist(), strict=True))

    return run


def tree(prefix, greys=(10, 20, 30)):
    return {f"{prefix}{name}/{grey}.png": grey for name, grey in zip("abc", greys, strict=True)}


RIGHT = [(10, 0), (20, 1), (30, 2)]
FLAT = {"images/v1.png": 10, "images/v2.JPEG": 20, "images/v3.png": 30}
NUMBERED = {"0.png": 30, "1.png": 20, "2.png": 10}
IDS = "ImageId,TrueLabel\nv1,0\nv2,1\nv3,2\n"
OTHER = (1, 2, 3)


@pytest.mark.parametrize(
    ("files", "test"),
    [
        (FLAT | {"a.csv": IDS}, {"path": "set/a.csv", "folder": "set/images"}),
        (FLAT | {"a.csv": IDS, "README.txt": "Three images, v1 to v3."}, "set"),
        (FLAT | {"images/a.txt": "v1 0\nv2 1\nv3 2"}, "set/images/a.txt"),
        (NUMBERED | {"a.csv": "id;label\n2;0\n1;1\n0;2\n"}, "set/a.csv"),
        (FLAT | {"a.csv": "file,label\nV1.PNG,0\nv2.jpeg,1\nv3.png,2"}, {"path": "set/a.csv", "folder": "set"}),
        (FLAT | {"a.csv": "id,label\nv1,1\nv2,2\nv3,3"}, {"path": "set", "first_label": 1}),
        (FLAT | {"images/t.png": 1, "a.csv": "id,label,split\nt,0,train\nv1,0,val\nv2,1,val\nv3,2,val"}, "set"),
        (
            {"v (1).png": 10, "x y/v 2.png": 20, "3.png": 30, "a.txt": "v (1).png 0\nx y/v 2.png 1\n3.png 2"},
            "set/a.txt",
        ),
        ({"1.png": 10, "2.png": 20, "3.png": 30, "a.txt": "1.png a cat\n2.png dog\n3.png sea lion"}, "set/a.txt"),
        (tree("images/") | {"images.txt": "1 a/10.png\n2 b/20.png\n3 c/30.png"}, "set"),
        (tree("archive/train/", OTHER) | tree("archive/test/"), "set"),
        (tree("seg_train/seg_train/", OTHER) | tree("seg_test/seg_test/"), "set"),
        (tree("train/", OTHER) | tree("val/") | {"test/1.png": 1}, "set"),
    ],
    ids=range(13),
)
def test_a_layout_gives_each_image_its_label(load, files, test):
    assert load(files, test) == RIGHT


def test_tiny_imagenet(load, desk):
    train = {f"train/n0{name}/images/{name}.png": 1 for name in "123"}
    boxes = {f"train/n0{name}/n0{name}_boxes.txt": f"{name}.png\t0\t0\t3\t3" for name in "123"}
    table = "".join(f"{name[7:]}\tn0{grey // 10}\t0\t1\t3\t3\n" for name, grey in FLAT.items())
    rest = {"val/val_annotations.txt": table, "test/images/t.png": 1, "wnids.txt": "n01\nn02\nn03"}
    assert load(train | boxes | rest | {f"val/{name}": grey for name, grey in FLAT.items()}, train="set") == RIGHT
    assert "the validation images are used" in desk.notes[-1]


@pytest.mark.parametrize("table", ["trainLabels.csv", "labels.csv", "sample_submission.csv"])
def test_test_images_never_get_the_labels_of_training_images_with_their_numbers(load, table):
    files = {f"{part}/{name}": grey for part in ("train", "test") for name, grey in NUMBERED.items()}
    with pytest.raises(QuintainError, match="test images have no labels"):
        load(files | {table: "id,label\n0,a\n1,b\n2,c"})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (FLAT, "have no labels"),
        ({"cats/1.png": 1}, "only class in the data is 'cats'"),
        (FLAT | {"a.csv": IDS.replace("v1", "v9")}, "Line 2 of a.csv names v9"),
        (FLAT | {"a.csv": IDS + "v4,0"}, "Line 5 of a.csv names v4"),
        (FLAT | {"a.csv": IDS, "b.csv": IDS}, "both list these images"),
        (FLAT | {"a.csv": IDS + "v1,0\nv2,#DIV/0!"}, "Line 6 of a.csv has the label '#DIV/0!' among numbers"),
    ],
    ids=range(6),
)
def test_a_layout_without_one_reading_is_refused(load, files, message):
    with pytest.raises(QuintainError, match=message):
        load(files)


def test_classes_that_are_numbers_give_the_labels_their_places(load):
    assert load(FLAT | {"a.csv": "id,label\nv1,1\nv2,2\nv3,5"}, classes=[1, 2, 5]) == RIGHT


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.txt", "1 c\n2 b\n3 a\n"),
        ("c.txt", "0: 'c',\n1: 'b',\n2: 'a'"),
        ("c.json", json.dumps(["c", "b", "a"])),
        ("c.json", json.dumps({"a": 2, "b": 1, "c": 0})),
        ("c.json", json.dumps({"2": ["n00000003", "a"], "0": ["n00000001", "c"], "1": ["n00000002", "b"]})),
    ],
    ids=range(5),
)
def test_a_file_of_classes(load, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert load(tree(""), classes=name) == [(10, 2), (20, 1), (30, 0)]
