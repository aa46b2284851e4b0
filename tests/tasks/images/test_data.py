import hashlib
import io
import json
import shutil
import struct
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from quintain.core.errors import QuintainError
from quintain.tasks.images.victims.imagenet import imagenet_classes

PIXELS = np.random.default_rng(0).integers(256, size=(6, 8, 8, 3), dtype=np.uint8)
EXPECTED = PIXELS.transpose(0, 3, 1, 2) / np.float32(255)
LABELS = np.array([0, 0, 1, 1, 2, 2])


def save(path, image=PIXELS[0], **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)


def folders(root, *names):
    for name in names:
        save(root / name / "a.png")
    return str(root)


def parquet(path, labels=LABELS, names=None, pixels=PIXELS, columns=("image", "label"), **options):
    cells = []
    for image in pixels[: len(labels)]:
        Image.fromarray(image).save(file := io.BytesIO(), "PNG")
        cells.append({"bytes": file.getvalue()})
    info = {"huggingface": json.dumps({"info": {"features": {columns[1]: {"names": names}}}})}
    pq.write_table(pa.table(dict(zip(columns, (cells, labels), strict=True)), metadata=info), path, **options)
    return path.name


def same(loaded, images=EXPECTED, labels=LABELS):
    np.testing.assert_allclose(loaded[0], images, atol=1e-6)
    assert loaded[0].dtype == np.float32 and loaded[1].tolist() == list(labels)


def test_a_folder_with_strays_and_upper_case_extensions(desk, tmp_path):
    for index, (image, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        save(tmp_path / "set" / "abc"[label] / f"{index}.{('PNG', 'bmp')[index % 2]}", image)
    for stray in ("README.txt", "index.parquet", "a/Thumbs.db", "a/._0.png", "__MACOSX/a/0.png", "cover.png"):
        (tmp_path / "set" / stray).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "set" / stray).write_text("no image")
    same(desk.load("set", outputs=3))


def test_every_mode_gives_the_colour_that_it_shows(desk, tmp_path):
    palette = Image.new("P", (8, 8))
    palette.putpalette([51, 102, 153])
    save(tmp_path / "set/a/0.png", palette, transparency=b"\x80")
    save(tmp_path / "set/a/1.png", Image.new("RGBA", (8, 8), (51, 102, 153, 9)))
    save(tmp_path / "set/a/2.png", Image.new("RGB", (20, 11), (51, 102, 153)))
    save(tmp_path / "set/b/3.png", Image.new("L", (8, 8), 51))
    save(tmp_path / "set/b/4.png", np.full((8, 8), 1000, np.uint16))
    save(tmp_path / "set/b/5.png", np.full((9, 12), 1000, np.uint16))
    colours = [[0.2, 0.4, 0.6]] * 3 + [[0.2] * 3] + [[1000 / 65535] * 3] * 2
    same(desk.load("set"), np.broadcast_to(np.reshape(colours, (6, 3, 1, 1)), (6, 3, 8, 8)), [0, 0, 0, 1, 1, 1])
    assert "brought to 8×8" in desk.notes[0]


def test_exif_rotation_is_applied(desk, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # Shown turned a quarter clockwise.
    save(tmp_path / "set/a/0.png", np.rot90(PIXELS[0, :5]), exif=exif)
    same(desk.load("set"), EXPECTED[:1, :, :5], [0])


def test_one_colour_image_among_many_grey_ones_keeps_its_colour(desk, tmp_path):
    grey = [PIXELS[0, :, :, 0]] * 200
    assert desk.load(parquet(tmp_path / "grey.parquet", [0] * 200, pixels=grey))[0].shape[1] == 1
    images, _ = desk.load(parquet(tmp_path / "mixed.parquet", [0] * 200, pixels=[grey[0], PIXELS[1], *grey]))
    assert np.array_equal(images[1], EXPECTED[1])


def test_a_corrupt_image_is_named_at_planning(desk, tmp_path):
    folders(tmp_path / "set", "a", "b")
    (tmp_path / "set/b/cut.png").write_bytes((tmp_path / "set/b/a.png").read_bytes()[:100])
    with pytest.raises(QuintainError, match=r"data\.test: Cannot read the image b/cut\.png"):
        desk.data("set").rows(desk, 0)


def test_training_images_are_never_taken_for_test_images(desk, tmp_path):
    folders(tmp_path / "tree", "train/a", "train/b", "train/c", "val/b", "val/c")
    assert desk.load("tree", train="tree", outputs=3)[1].tolist() == [1, 2]
    parquet(tmp_path / "train-00000.parquet", [5, 5])
    parquet(tmp_path / "test-00000.parquet")
    same(desk.load("*.parquet"))
    np.savez(tmp_path / "keras.npz", x_train=PIXELS[:2], y_train=[5, 5], x_test=PIXELS, y_test=LABELS[:, None])
    same(desk.load("keras.npz"))


def test_parquet_with_text_labels_and_other_column_names(desk, tmp_path):
    name = parquet(tmp_path / "a.parquet", ["dog", "dog", "cat", "cat", "ant", "ant"], columns=("img", "Label"))
    same(desk.load(name, classes=["dog", "cat", "ant"], outputs=3))


def test_parquet_parts_that_number_their_classes_differently(desk, tmp_path):
    train = parquet(tmp_path / "a.parquet", names=["cat", "dog", "ant"])
    test = parquet(tmp_path / "b.parquet", names=["ant", "cat", "dog"])
    same(desk.load(test, train=train, outputs=3), labels=[2, 2, 0, 0, 1, 1])
    with pytest.raises(QuintainError, match="numbers its classes differently"):
        desk.load("*.parquet")


def test_parquet_rows_in_any_order_across_calls(desk, tmp_path):
    pixels = np.arange(200, dtype=np.uint8)[:, None, None].repeat(2, 1).repeat(2, 2)
    data = desk.data(parquet(tmp_path / "a.parquet", [0] * 200, pixels=pixels, row_group_size=150))
    split = data.split(desk, "test", data.frame(desk, "test"), None)
    for rows in ([3, 70], [71, 199, 149, 150], [0, 130], [129], [64, 63]):
        assert (split.load(desk, rows)[0][:, 0, 0, 0] * 255).round().tolist() == rows


MEAN, STD = np.reshape([[0.4, 0.5, 0.6], [0.2, 0.3, 0.25]], (2, 3, 1, 1))


@pytest.mark.parametrize(
    ("images", "labels", "keys"),
    [
        (PIXELS, LABELS, {}),
        (np.asfortranarray(PIXELS.transpose(0, 3, 1, 2)), np.eye(3)[LABELS], {}),
        (EXPECTED, LABELS.astype(float), {}),
        (PIXELS.astype(np.float64), LABELS, {}),
        (PIXELS.astype(np.uint16) * 257, np.array(list("aabbcc")), {}),
        (np.concatenate([PIXELS, PIXELS[..., :1]], axis=3), LABELS, {}),
        (2 * EXPECTED - 1, LABELS, {"mean": 0.5, "std": 0.5}),
        ((EXPECTED - MEAN) / STD, LABELS, {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.25]}),
    ],
)
def test_npz_in_every_layout_and_range(desk, tmp_path, images, labels, keys):
    np.savez_compressed(tmp_path / "a.npz", images, labels)
    same(desk.load({"path": "a.npz", **keys}))


def test_float_pixels_are_not_rounded_to_bytes(desk, tmp_path):
    images = np.random.default_rng(1).random((6, 5, 7), np.float32)
    np.savez(tmp_path / "a.npz", images=images, labels=LABELS, ids=np.arange(6))
    assert np.array_equal(desk.load("a.npz")[0][:, 0], images)


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        ((EXPECTED - MEAN) / STD, LABELS, "give the source the `mean` and `std`"),
        (16 * EXPECTED, LABELS, "not pixels in"),
        (EXPECTED * np.nan, LABELS, "not finite"),
        (EXPECTED[..., :3], LABELS, "not clearly NHW"),
        (PIXELS, LABELS + 0.5, "whole numbers or names"),
        (PIXELS, LABELS.astype(object), "Object arrays"),
        (PIXELS, LABELS[:4], "no array of labels"),
    ],
)
def test_npz_that_has_no_one_reading_is_refused(desk, tmp_path, images, labels, message):
    np.savez(tmp_path / "a.npz", x=images, y=labels)
    with pytest.raises(QuintainError, match=message):
        desk.load("a.npz")


@pytest.mark.parametrize(
    ("head", "line"),
    [
        ("path,label\n", "../pictures/{0}.png,{1}\n"),
        ("\ufeffMy test set;;\r\n\r\nClass;Note;File\r\n", '{1}.0;"a, b";..\\pictures\\{0}.png\r\n;;\r\n'),
        (",filename,target\n", "{0},{2}/pictures/{0}.png,{1}\n"),
        ("", "../pictures/{0}.png {1}.00E+00\n"),
    ],
)
def test_a_csv_travels_with_the_images_that_it_names(desk, tmp_path, head, line):
    for index, image in enumerate(PIXELS):
        save(tmp_path / f"pictures/{index}.png", image)
    (tmp_path / "lists").mkdir()
    rows = "".join(line.format(index, label, tmp_path) for index, label in enumerate(LABELS))
    (tmp_path / "lists/a.CSV").write_bytes((head + rows).encode())
    same(desk.load("lists/a.CSV"))
    before = desk.data("lists/a.CSV").test
    save(tmp_path / "pictures/0.png", PIXELS[1])
    assert desk.data("lists/a.CSV").test.path.manifest != before.path.manifest
    shutil.rmtree(tmp_path / "pictures")
    assert np.array_equal(next(before.open(desk).images([0])), PIXELS[0])


@pytest.mark.parametrize(
    ("line", "message"),
    [("b.png,1", "Line 3 of a.csv names b.png"), ("a.png,", "Line 3 .* label"), (",1", "Line 3 .* does not fit")],
)
def test_a_bad_line_of_a_csv_is_named(desk, tmp_path, line, message):
    save(tmp_path / "pictures/a.png")
    (tmp_path / "a.csv").write_text(f"path,label\na.png,0\n{line}\n")
    with pytest.raises(QuintainError, match=message):
        desk.load({"path": "a.csv", "folder": "pictures"})


def test_a_folder_and_a_table_as_the_first_release_stored_them(desk, tmp_path):
    def stored(files, main=""):
        manifest = {"main": main, "files": {name: desk.inputs.put(content) for name, content in files.items()}}
        return {"path": {"manifest": desk.inputs.put(json.dumps(manifest).encode()), "origin": "/gone"}}

    images = {}
    for index, (image, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        save(tmp_path / "a.png", image)
        images[f"{label}/{index}.png"] = (tmp_path / "a.png").read_bytes()
    same(desk.load(stored(images)))
    listed = {f"listed/{hashlib.sha256(name.encode()).hexdigest()[:32]}": image for name, image in images.items()}
    table = "".join(f"{name},{name[0]}\n" for name in images).encode()
    same(desk.load(stored(listed | {"a.csv": table}, "a.csv")))


def test_row_numbers_are_never_taken_for_labels(desk, tmp_path):
    save(tmp_path / "a.png")
    (tmp_path / "a.csv").write_text("id,path\n1,a.png\n")
    with pytest.raises(QuintainError, match=r"Cannot tell where a\.csv keeps its labels"):
        desk.load("a.csv")


def test_a_torchvision_data_set_by_name(desk, tmp_path):
    raw = tmp_path / "root/FashionMNIST/raw"
    raw.mkdir(parents=True)
    for part, count in (("train", 2), ("t10k", 6)):
        images, labels = PIXELS[:count, :, :, 0].tobytes(), bytes(LABELS[:count].tolist())
        (raw / f"{part}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 0x803, count, 8, 8) + images)
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 0x801, count) + labels)
    source = {"name": "torchvision/fashion-mnist", "root": "root"}
    same(desk.load(source), EXPECTED[:, :1])
    assert len(desk.data(source, train=source).reader(desk, "train").labels) == 2
    with pytest.raises(QuintainError, match="cannot open CIFAR10"):
        desk.load({**source, "name": "torchvision/cifar10"})


@pytest.mark.parametrize(
    ("names", "keys", "labels"),
    [
        (["n01443537", "n02099601"], {"victim": "imagenet"}, [1, 207]),
        (["n01443537_goldfish", "n02099601-golden_retriever"], {"victim": "imagenet"}, [1, 207]),
        (["Golden_Retriever", "tench"], {"victim": "imagenet"}, [207, 0]),
        (["10", "9"], {"victim": "imagenet"}, [10, 9]),
        (["3", "7"], {"outputs": 10}, [3, 7]),
        (["1", "2", "3"], {"outputs": 3}, [0, 1, 2]),
        (["cat", "dog"], {"outputs": 2}, [0, 1]),
        (["cat", "dog"], {"outputs": 3, "classes": ["Dog", "ant", "cat"]}, [2, 0]),
        (["10", "2"], {"outputs": 2, "classes": [2, 10]}, [1, 0]),
        (["cat", "dog"], {"outputs": 3, "classes": "classes.txt"}, [2, 0]),
    ],
)
def test_labels_agree_with_the_victims_outputs(desk, tmp_path, names, keys, labels):
    (tmp_path / "classes.txt").write_bytes(b"dog\r\nant\r\ncat\r\n\r\n")
    keys = {"victim": imagenet_classes()} if "victim" in keys else keys
    assert desk.load(folders(tmp_path / "set", *names), **keys)[1].tolist() == labels


@pytest.mark.parametrize(
    ("names", "keys", "message"),
    [
        (["cat", "dog"], {"outputs": 10}, "names 2 classes and the victim has 10 outputs"),
        (list(map(str, range(12))), {"outputs": 12}, "as ImageFolder sorts them"),
        (["3", "12"], {"outputs": 10}, "which is which is unknown"),
        (["cat", "dog"], {"victim": ("cat", "dogs", "ant")}, "no class 'dog'. Did you mean 'dogs'"),
        (["crane"], {"victim": ("crane, bird", "crane, machine")}, "may be the victim's"),
        (["cat"], {"outputs": 3, "classes": ["cat", "dog"]}, "lists 2, but the victim has 3"),
    ],
)
def test_ambiguous_classes_are_refused(desk, tmp_path, names, keys, message):
    with pytest.raises(QuintainError, match=message):
        desk.load(folders(tmp_path / "set", *names), **keys)


def test_a_large_archive_is_never_held_in_memory(desk, tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=np.full((4000, 64, 64, 3), 9, np.uint8), y=np.arange(4000) % 2)
    tracemalloc.start()
    try:
        images, _ = desk.load("a.npz", limit=4)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.allclose(images, 9 / 255) and peak < 4000 * 64 * 64 * 3 / 4


def test_two_spellings_of_a_class_do_not_pass_for_two_of_the_victims_outputs(desk, tmp_path):
    for name in ("Cat", "cat", "dog"):
        (tmp_path / "pets" / name).mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(tmp_path / "pets" / name / "1.png")
    with pytest.raises(QuintainError, match="'Cat' and 'cat' may be one class"):
        desk.load("pets", outputs=3)
