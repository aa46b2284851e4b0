import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from quintain.core.errors import QuintainError

SETS = [[1, 0, 1], [0, 1, 0], [0, 0, 0]]
LIST = "a.png 1 0 1\nb.png 0 1 0\nc.png 0 0 0\n"


def table(folder, **columns):
    buffer = io.BytesIO()
    Image.new("RGB", (4, 4)).save(buffer, "PNG")
    pq.write_table(pa.table({"image": [buffer.getvalue()] * 3, **columns}), folder / "t.parquet")
    return "t.parquet"


def listed(folder, text):
    for name in "abc":
        Image.new("RGB", (4, 4)).save(folder / f"{name}.png")
    (folder / "t.txt").write_bytes(text.encode())
    return "t.txt"


def opened(desk, path):
    return desk.data(path).test.open(desk)


@pytest.mark.parametrize("labels", [[[0, 2], [1], []], [["c", "a"], ["b"], []], SETS, np.array(SETS, bool).tolist()])
def test_parquet_lists_of_numbers_names_or_flags(desk, tmp_path, labels):
    assert opened(desk, table(tmp_path, labels=labels)).sets.tolist() == SETS


def test_a_main_label_beside_the_full_set_serves_both_families(desk, tmp_path):
    path = table(tmp_path, label=[2, 1, 0], labels=[[0, 2], [1], []])
    assert desk.load(path)[1].tolist() == [2, 1, 0]
    assert opened(desk, path).sets.tolist() == SETS


@pytest.mark.parametrize(
    "text",
    [
        LIST,
        LIST.replace(" ", "\t"),
        LIST.replace(" ", "  ").replace("\n", " \r\n\r\n"),
        "\ufeffThe images that we hold out\n" + LIST,
        "My four word title\n" + LIST,
        LIST.replace("1", "1.0"),
        "path;sky;sea;sun\n" + LIST.replace(" ", ";"),
    ],
)
def test_list_files_as_people_save_them(desk, tmp_path, text):
    reader = opened(desk, listed(tmp_path, text))
    assert reader.sets.tolist() == SETS
    assert reader.classes == (("sky", "sea", "sun") if "sky" in text else None)


@pytest.mark.parametrize("row", ["c.png 0 0", "c.png 0 2 0", "c.png 0 0 0 1", "c.png"])
def test_a_ragged_list_names_its_line(desk, tmp_path, row):
    with pytest.raises(QuintainError, match=r"Line 3 of t\.txt"):
        opened(desk, listed(tmp_path, LIST.replace("c.png 0 0 0", row)))


def test_a_classifier_takes_one_hot_lists_and_refuses_others(desk, tmp_path):
    assert desk.load(listed(tmp_path, "a.png 0 0 1\nb.png 1 0 0\n"))[1].tolist() == [2, 0]
    with pytest.raises(QuintainError, match="must give every image one label"):
        desk.load(listed(tmp_path, LIST))


def test_texts_are_strings_captions_or_vectors(desk, tmp_path):
    def texts(**column):
        return opened(desk, table(tmp_path, label=[0, 1, 0], **column)).texts().tolist()

    assert texts(text=["a", None, "c"]) == ["a", "", "c"]
    assert texts(Caption=[["a", "b"], [], ["c"]]) == ["a b", "", "c"]
    assert texts(text=SETS) == SETS
    csv = 'path,label,text\na.png,0,"one, two"\nb.png,1,three\n'
    assert opened(desk, listed(tmp_path, csv)).texts().tolist() == ["one, two", "three"]
    with pytest.raises(QuintainError, match="Set `text`"):
        texts(words=["a", "b", "c"])
