import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from quintain.core.errors import QuintainError
from quintain.tasks.text.data.annotations import causal_spans
from quintain.tasks.text.data.corpus import TextData

ROWS = [('很好,"安静"', 1), ("太差\n不去", 0), ("一般", 0)]
CSV = 'text,label\n"很好,""安静""",1\n"太差\n不去",0\n一般,0\n'
ECPE = "7 2\n (2,1)\n1,null,null,他 赢 了\n2,happiness,高兴,很 高兴\n"


@pytest.fixture
def read(sandbox, tmp_path):
    def run(content, name="data.csv", task="sentiment", **keys):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}{name}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        contents = sandbox.corpus(task, path, split=(0, 0, 1), **keys).read(sandbox)
        return [(each.text, *sorted(each.gold)) for _, each in sorted(contents.parts["test"].items())], contents

    return run


def parquet():
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(dict(zip(("Text", "label"), zip(*ROWS, strict=True), strict=True))), sink)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    ("content", "keys"),
    [
        (CSV, {}),
        ("\ufeff" + CSV.replace("\n", "\r\n"), {}),
        ('Hotel reviews;\n;\n TEXT ;Label\n"很好,""安静""";1.0\n;\n\n"太差\n不去";0\nTEXT;Label\n一般 ;0.00E+00\n', {}),
        (CSV.encode("gb18030"), {"encoding": "GB18030"}),
        ('label\ttext\n1\t很好,"安静"\n0\t"太差\n不去"\n0\t一般\n', {"name": "data.tsv"}),
        ("\n\n".join(json.dumps({"text": text, "label": label}) for text, label in ROWS), {"name": "data.jsonl"}),
        (json.dumps([{"text": text, "label": str(label)} for text, label in ROWS]), {"name": "data.json"}),
        (parquet(), {"name": "data.parquet"}),
    ],
    ids=["plain", "windows", "spreadsheet", "gb18030", "tsv", "jsonl", "json", "parquet"],
)
def test_a_table_reads_the_same_however_it_was_saved(read, content, keys):
    found, contents = read(content, **keys)
    assert found == [(text, (label,)) for text, label in ROWS] and not contents.skipped


def test_a_tsv_may_hold_bare_quotes(read):
    assert read('text\tlabel\n"好"极了\t1\n差\t0\n', "data.tsv")[0] == [('"好"极了', (1,)), ("差", (0,))]


def test_stray_quotes_join_no_rows(read):
    texts = ['"好极了', "一般", '屏幕13"', "差"]
    rows = [(text, (row % 2,)) for row, text in enumerate(texts)]
    assert read("text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, (label,) in rows), "data.tsv")[0] == rows
    with pytest.raises(QuintainError, match=r"line 2: a quote opens here .* line 4"):
        read("text,label\n" + "".join(f"{text},{label}\n" for text, (label,) in rows))
    assert read('text,label\n"好,安静\n再来",1\n差,0\n')[0] == [("好,安静\n再来", (1,)), ("差", (0,))]


@pytest.mark.parametrize(
    "content", ["很好\t1\n差, 吵\t0\n", '1,很好\n0,"差, 吵"\n', "好\t很好\n不\t差, 吵\n好\t很好\n"]
)
def test_two_columns_need_no_header(read, content):
    assert read(content, "data.txt")[0][:2] == [("很好", (1,)), ("差, 吵", (0,))]


def test_a_text_keeps_its_edges(read):
    rows = [("\u3000\u3000好", (1,)), ("  差 ", (0,))]
    assert read("text,label\n" + "".join(f"{text},{label}\n" for text, (label,) in rows))[0] == rows
    assert read(json.dumps([{"text": text, "label": label} for text, (label,) in rows]), "data.json")[0] == rows


def test_a_column_of_empty_texts_is_named(read):
    _, contents = read("text,label\n,1\n ,0\n")
    with pytest.raises(QuintainError, match=r"In 2 records the text is empty\. Is 'text' the right column"):
        TextData(test={"manifest": ""}).attacked(contents)


def test_an_empty_review_is_counted_and_skipped(read):
    found, contents = read("text,label\n好,Good\n ,bad\n差,BAD\n")
    assert found == [("好", (1,)), ("差", (0,))] and contents.skipped == {"the text is empty": 1}
    assert contents.classes == ("bad", "good") and sorted(contents.parts["test"]) == [0, 2]


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        (CSV.encode("gb18030"), {}, "set `encoding`"),
        ("review,label\n好,1\n", {}, "no header with the column 'text'"),
        ("text,labels\n好,1\n", {}, "Did you mean 'labels'"),
        ("label,text\n1,好,安静\n", {}, "line 2 has more cells"),
        ('text,label\n"好,1\n差,0\n', {}, "quote"),
        ("text,label\n好,\n", {}, "line 2 has no label"),
        ("text,label\n好,1\n差,n/a\n", {}, "'n/a' among numbers"),
        ('{"text": "好", "label": 1}\n{"text"\n', {"name": "data.jsonl"}, "line 2 is not JSON"),
        ("text,label\n" + "好" * 20_001 + ",1\n", {}, "over 20,000 characters"),
        (ECPE.replace("(2,1)", "(3,1)"), {"name": "data.txt", "task": "emotion-cause"}, "from 1 to 2"),
        (ECPE.rpartition("2,h")[0], {"name": "data.txt", "task": "emotion-cause"}, "clause 2 is missing"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_refused_with_its_cause(read, content, keys, message):
    with pytest.raises(QuintainError, match=message):
        read(content, **keys)


def test_emotion_cause_pairs_in_either_form(read):
    expected = [("他赢了\n很高兴", (1, 0))]
    assert read("\ufeffMy corpus\r\n\r\n" + ECPE.replace("\n", "\r\n"), "data.txt", "emotion-cause")[0] == expected
    assert read('{"text": ["他赢了", "很高兴"], "pairs": [[2, 1]]}', "data.jsonl", "emotion-cause")[0] == expected


def test_causal_strings_are_located():
    text = "奶价稳定。国际奶粉降价，国内奶价下降"
    relation = {"reason_product": "奶粉", "reason_region": "国际", "result_product": "奶", "result_region": ""}
    assert causal_spans(text, {"result": [relation]}) == {(5, 7, 0), (7, 9, 0), (14, 15, 1)}
    assert causal_spans(text, {"cause": "奶粉", "effect": "奶价"}) == {(7, 9, 0), (14, 16, 1)}
    assert causal_spans(text, {"cause": "原油", "effect": "奶价"}) is None


def test_parts_share_no_text(sandbox):
    contents = sandbox.corpus("sentiment").read(sandbox)
    train, validation, test = ({each.text for each in part.values()} for part in contents.parts.values())
    assert sum(map(len, contents.parts.values())) == 240 > len(train | validation | test)  # Some texts have copies.
    assert not (train & test or train & validation or validation & test)
    assert len(train) == round(0.7 * len(train | validation | test))


def test_without_validation_texts_the_test_texts_are_halved(sandbox):
    corpus = sandbox.corpus("sentiment", split=(0.8, 0, 0.2))
    data, contents = TextData(path=corpus.source.path), corpus.read(sandbox)
    whole, first, second = (data.replace(part=part).attacked(contents)[1] for part in ("all", "validation", "test"))
    assert sorted(first + second) == sorted(whole) and first and second
