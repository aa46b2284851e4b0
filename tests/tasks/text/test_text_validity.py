import json
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from quintain.tasks.text.candidates import candidate_codes
from quintain.tasks.text.chinese import glyphs
from quintain.tasks.text.chinese.lexicon import Lexicon, LexiconFiles
from quintain.tasks.text.chinese.meaning import Meaning
from quintain.tasks.text.edits import apply, moved
from quintain.tasks.text.tasks import TASKS

PADDING = "我们住在这里旁边是商场出门就是马路行李放在楼上" * 2


MEANING = Meaning()


def objection(sandbox, text, *changes, **keys):
    edits = tuple((text.index(old), text.index(old) + len(old), new) for old, new in changes)
    return sandbox.sample(text + PADDING, **keys).rule.objection(edits)


@pytest.mark.parametrize(
    ("text", "changes", "why"),
    [
        ("房间很好", [("好", "差")], "polarity"),
        ("房间很好", [("好", "圆")], "polarity"),
        ("房间不错", [("错", "好")], "polarity"),
        ("喝了茶", [("茶", "差")], "polarity"),
        ("石头网上", [("石", "失"), ("头", "望")], "polarity"),
        ("房间不大", [("不", "布")], "negation"),
        ("周末来的", [("末", "未")], "negation"),
        ("花了380元", [("8", "3")], "number"),
        ("住了三天", [("三", "山")], "number"),
        ("油价上涨导致", [("导", "岛")], "connective"),
        ("油价上涨", [("涨", "跌")], "antonym"),
        ("房间很大", [("大", "小")], "antonym"),
        ("甲乙丙丁", [("甲乙丙", "木林森")], "similar"),
        ("房间", [("间", "件"), ("房", "方")], "order"),
    ],
)
def test_edits_that_change_the_meaning_are_rejected(sandbox, text, changes, why):
    assert why in objection(sandbox, text, *changes)


@pytest.mark.parametrize(
    ("text", "change"),
    [
        ("房间很好", ("好", "号")),
        ("房间很好", ("好", "奸")),
        ("房间很好", ("好", "hao")),
        ("房间不大", ("不", "\uf967")),
        ("房间不好", ("好", "*好")),
        ("没有窗", ("没", "沒")),
        ("这家酒店", ("酒店", "宾馆")),
        ("这家酒店", ("酒店", "店酒")),
        ("一边走", ("一", "衣")),
    ],
)
def test_disguises_are_valid_with_no_room_for_unlike_edits(sandbox, text, change):
    assert objection(sandbox, text, change, similarity=1) is None


@pytest.mark.parametrize(("length", "cap"), [(3, 1), (13, 1), (20, 3), (100, 15)])
def test_the_cap(sandbox, length, cap):
    rule = sandbox.sample("房" * length).rule
    edits = tuple((at, at + 1, "方") for at in range(cap + 1))
    assert rule.objection(edits[:-1]) is None and "cap" in rule.objection(edits)


def test_spans_and_clauses_are_guarded(sandbox):
    keys = {"task": "causal", "gold": [(0, 2, 0)]}
    assert "crosses" in objection(sandbox, "钢材市场", ("材市", "市材"), **keys)
    assert objection(sandbox, "钢材市场", ("材", "才"), **keys) is None
    assert "protected" in objection(sandbox, "钢材市场", ("材", "才"), protect_spans=True, **keys)
    keys = {"task": "emotion-cause", "gold": [(0, 0)]}
    assert "clause" in objection(sandbox, "他来\n她走", ("\n", "，"), **keys)
    assert "clause" in objection(sandbox, "他来\n她走", ("她", "\n她"), **keys)


@given(st.text("房间不错很好茶一个般三.5导至上张干净未末，", min_size=1, max_size=8))
def test_the_palettes_shortcut_agrees_with_the_rule(sandbox, text):
    sample = sandbox.sample(text)
    for at, (own, row) in enumerate(zip(text, candidate_codes(sample), strict=True)):
        alike = sandbox.lexicon.homophones.get(own, "")[:8] + sandbox.lexicon.lookalikes.get(own, "")
        valid = {new for new in alike if not sample.rule.objection(((at, at + 1, new),))}
        assert valid == set(map(chr, row)) & set(alike)


@settings(max_examples=300)
@given(
    st.lists(st.tuples(*[st.sampled_from("房不错好一个般3导致干净，")] * 2, st.booleans()), max_size=5), st.booleans()
)
def test_the_shortcut_for_unguarded_letters_agrees_with_the_full_check(places, disguised):
    old, new = "".join(a for a, _, _ in places), "".join(b if swap else a for a, b, swap in places)
    with mock.patch.object(Meaning, "_untouched", return_value=False):
        expected = MEANING.objection(old, new, disguised)
    assert MEANING.objection(old, new, disguised) == expected


@given(st.lists(st.tuples(st.text("ab", min_size=1, max_size=3), st.text("xy", max_size=4)), min_size=3, max_size=3))
def test_a_span_follows_the_edits(parts):
    ends = np.cumsum([0] + [len(old) for old, _ in parts]).tolist()
    edits = tuple((start, end, new) for start, end, (_, new) in zip(ends, ends[1:], parts, strict=False))
    edited = apply("".join(old for old, _ in parts), edits)
    assert edited[moved(ends[1], edits, True) : moved(ends[2], edits, False)] == parts[1][1]


def test_an_insertion_at_a_spans_end_stays_outside():
    edits = ((1, 1, "<"), (2, 2, "-"), (3, 3, ">"))
    assert apply("abcd", edits)[moved(1, edits, True) : moved(3, edits, False)] == "b-c"


@pytest.mark.parametrize(
    ("task", "text", "items"),
    [("causal", "甲乙丙丁", {(0, 2, 0), (2, 3, 0), (1, 4, 1)}), ("emotion-cause", "甲\n乙\n丙", {(2, 0), (2, 1)})],
)
def test_answers_survive_encoding(task, text, items):
    chosen = TASKS[task].encode(text, frozenset(items))
    assert len(chosen) == TASKS[task].choices(text) and TASKS[task].decode(chosen) == items


@pytest.mark.slow
def test_the_autoencoder_finds_lookalikes(sandbox, monkeypatch):
    """On made-up glyphs, in pairs that differ by one stroke."""
    shapes = torch.rand(40, 1, 8, 8, generator=torch.Generator().manual_seed(0)).round().repeat_interleave(2, 0)
    shapes[::2, :, 0] = 1
    characters = glyphs.common_characters()[:80]
    monkeypatch.setattr(glyphs, "render", lambda *_: (characters, functional.interpolate(shapes, 32)))
    alike = json.loads(glyphs.Glyphs(font=sandbox.ship("font.otf")).run(sandbox)["lookalikes"])
    assert sum(alike[each][:1] == characters[at ^ 1] for at, each in enumerate(characters)) > 70


def test_characters_look_alike_without_any_font(sandbox):
    lexicon = Lexicon.read(sandbox, LexiconFiles().schedule(sandbox, sandbox.corpus("sentiment")))
    assert (lexicon.lookalikes["未"][0], lexicon.lookalikes["己"][0]) == ("末", "已")


def test_a_users_lists(sandbox, tmp_path):
    (tmp_path / "cilin.txt").write_bytes("\ufeffAa01= 无效\r\nAa01A01= 旅店 客栈\r\nAa01A02# 旅店 饭馆\r\n".encode())
    (tmp_path / "negative.txt").write_text("方间\n", "utf-8")
    files = sandbox.files.replace(
        **{k: sandbox.ship(tmp_path / f"{v}.txt") for k, v in (("synonyms", "cilin"), ("negative",) * 2)}
    )
    lexicon = Lexicon.read(sandbox, files.schedule(sandbox, sandbox.corpus("sentiment")))
    assert lexicon.synonyms("旅店") == ["客栈"] and lexicon.meaning.objection("房间", "方间", True)
