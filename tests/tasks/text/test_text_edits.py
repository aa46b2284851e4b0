"""Every success of every registered attack is made of that attack's own kind of edit, and never of a probe."""

# ruff: noqa: F401, F811
# The fixture `models` is imported, and then named as an argument.

import re
import unicodedata

import pytest
from opencc import OpenCC
from pypinyin import lazy_pinyin

from quintain.core import registry
from quintain.tasks.text.chinese.synonyms import GROUPS
from quintain.tasks.text.edits import load_edits

from .conftest import LOOKALIKES
from .test_text_campaigns import SMALL, broken
from .test_text_pretrained import models, transformers

pytestmark = pytest.mark.slow

ATTACKS = [cls.registered for cls in registry.everything("text-attack") if cls.__module__.startswith("quintain.")]
TOP = 20
TO_TRADITIONAL = OpenCC("s2t").convert
BRITTLE = """
def build():
    probed = lambda text: min(map(len, text.split("，"))) < 4 or max(text) > "\\uffff"
    return lambda texts: [[0, score(text) - 9 * probed(text)] for text in texts]
"""
"""A victim that the deletion or masking of a word fools on most positive texts."""


def kinds_of(old, new, predicted):
    """What one edit is, by definitions that owe nothing to the attacks' own code."""
    single = len(old) == len(new) == 1
    kinds = {
        "homophone": single and lazy_pinyin(old) == lazy_pinyin(new),
        "look-alike": single and any(line[0] == old and new in line[2:] for line in LOOKALIKES.splitlines()),
        "compatibility": single and unicodedata.normalize("NFC", new) == old,
        "traditional": single and TO_TRADITIONAL(old) == new,
        "pinyin": len(old) == 1 and [new] == lazy_pinyin(old),
        "synonym": any({old, new} <= set(group.split(",")) for group in GROUPS.split()),
        "reordering": len(old) == 2 and new == old[::-1],
        "conjuncts": len(parts := re.split("([和与及或、])", old)) == 3 and new == "".join(reversed(parts)),
        "punctuation": not old and new == "、",
        "symbol": not old and new in ("*", "~"),
        "filler": not old and new in ("其实", "话说", "另外", "说来"),
        "prediction": single and new in predicted,
    }
    return {kind for kind, holds in kinds.items() if holds}


SUBSTITUTION = {"homophone", "look-alike", "compatibility", "traditional"}
OWN_KINDS = {
    "bert-attack": {"prediction"},
    "cwa": {"synonym", "reordering", "traditional", "pinyin", "symbol"},
    "cwc": {"look-alike", "homophone", "punctuation"},
    "diffuadv": SUBSTITUTION,
    "diffuseq": SUBSTITUTION,
    "ga": {"synonym", "conjuncts", "filler"},
    "greedy-gradient": SUBSTITUTION,
    "none": set(),
    "pgas": {"compatibility"},
    "random-substitution": SUBSTITUTION,
    "whd": {"homophone"},
}


@pytest.mark.parametrize("name", ATTACKS)
def test_a_success_is_made_of_the_attacks_own_kind_of_edit(attack, own_model, models, name):
    """A new attack fails here until `OWN_KINDS` says what it may do."""
    folder, tokenizer = models
    settings = {
        "bert-attack": {"model": {"path": str(folder / "masked")}, "candidates": TOP},
        "diffuadv": SMALL,
        "diffuseq": SMALL,
    }
    victims = {} if name in ("diffuadv", "greedy-gradient") else {"victims": [own_model(BRITTLE)]}
    threat = {"similarity": 0.5, "budget": 100}  # Under it, a deleted or masked word is valid.
    rows = attack(attacks=[{"name": name, **settings.get(name, {})}], threat=threat, data={"limit": 40}, **victims)[0]
    assert bool(broken(rows[name])) == bool(OWN_KINDS[name])
    model = transformers.BertForMaskedLM.from_pretrained(folder / "masked")
    for row in broken(rows[name]):
        likely = model(**tokenizer(row["text"], return_tensors="pt")).logits[0, 1:].topk(TOP).indices
        for start, end, new in load_edits(row["edits"]):
            old, predicted = row["text"][start:end], tokenizer.convert_ids_to_tokens(likely[start])
            assert kinds_of(old, new, predicted) & OWN_KINDS[name], (old, new)
