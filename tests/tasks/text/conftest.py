"""Tiny made-up corpora for the three tasks, and campaigns on them that need no font and no download."""

import csv
import json

import numpy as np
import pytest

pytest.importorskip("pypinyin")

THINGS = ["房间", "早餐", "前台", "大堂", "位置", "环境", "设施", "都市"]
OPINIONS = [["很差", "太脏", "陈旧", "吵闹", "失望"], ["很好", "干净", "舒适", "方便", "满意"]]
ASIDES = ["我们住在这里", "朋友也来了", "旁边是商场", "出门就是马路", "行李放在楼上"]
GOODS = ["钢材", "煤炭", "原油", "玉米", "猪肉", "水泥"]
LOOKALIKES = "好 奸妤\n干 于千\n净 挣\n很 恨垠\n间 问\n差 羞\n脏 肚\n未 末\n适 括\n满 螨\n"

KEYWORDS = """
import numpy as np

WORDS = {"差": -2, "脏": -2, "旧": -2, "吵": -2, "失": -2, "好": 2, "净": 2, "舒": 2, "便": 2, "满": 2}

def score(text):
    return sum(WORDS.get(character, 0) for character in text) - 0.5

def build():
    return lambda texts: np.array([[0, score(text)] for text in texts])
"""


def reviews(count):
    rng = np.random.default_rng(0)
    for row in range(count):
        parts = [rng.choice(THINGS) + rng.choice(OPINIONS[row % 2]), *rng.choice(ASIDES, 2, replace=False)]
        yield "，".join(rng.permutation(parts)), row % 2


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("texts"), np.random.default_rng(1)
    with (folder / "sentiment.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *reviews(240)])
    causal, ecpe = [], []
    for row in range(160):
        cause, effect = rng.choice(GOODS, 2, replace=False)
        text = f"{rng.choice(ASIDES)}，{cause}价格上涨导致{effect}成本增加，{rng.choice(THINGS)}"
        causal.append(json.dumps({"text": text, "result": [{"reason_product": cause, "result_product": effect}]}))
        clauses, at = [f"null,null,{each} {rng.choice(THINGS)}" for each in rng.choice(ASIDES, 4)], rng.integers(1, 4)
        clauses[at] = "happiness,激动,他 非常 激动"
        ecpe += [f"{row} 4", f" ({at + 1},{at})", *(f"{n},{clause}" for n, clause in enumerate(clauses, 1))]
    files = {"causal.jsonl": "\n".join(causal), "emotion-cause.txt": "\n".join(ecpe)}
    for name, content in {**files, "lookalikes.txt": LOOKALIKES, "keywords.py": KEYWORDS}.items():
        (folder / name).write_text(content, "utf-8")
    return folder


@pytest.fixture(scope="session")
def text_campaign(texts):
    """Makes a small campaign; keywords replace its keys."""

    def make(task="sentiment", data=None, **keys):
        return {
            "family": "text",
            "task": task,
            "data": {"path": str(next(texts.glob(f"{task}.*"))), "limit": 12, **(data or {})},
            "embeddings": None,
            "lexicon": {"lookalikes": str(texts / "lookalikes.txt")},
            "victims": [{"name": "char-cnn", "layers": 1 + (task == "causal"), "epochs": 8}],
            "attacks": ["whd"],
            **keys,
        }

    return make


@pytest.fixture(scope="session")
def attack(client, text_campaign):
    """Runs a campaign, and returns its per-sample rows by attack and its values by (attack, defense, metric)."""

    def run(**keys):
        handle = client.run(text_campaign(**keys))
        assert handle.status()["state"] == "done", [cell["error"] for cell in client.cells(handle.id)]
        rows = {}
        for row in handle.results(samples=True).drop_columns("campaign").to_pylist():
            rows.setdefault(row.pop("attack"), []).append(row)
        return rows, {(r["attack"], r["defense"], r["metric"]): r["value"] for r in handle.results().to_pylist()}

    return run


@pytest.fixture
def own_model(tmp_path):
    """Makes a factory victim from source that follows the keyword model's."""

    def make(source="", **keys):
        path = tmp_path / f"model{len(list(tmp_path.glob('model*.py')))}.py"
        path.write_text(KEYWORDS + source, "utf-8")
        return {"name": "factory", "call": f"{path}:build", **keys}

    return make


@pytest.fixture(scope="session")
def sandbox(texts):
    """Runs steps without the engine. Its `lexicon` is compiled, and `sample` makes a text ready to attack."""
    from pathlib import Path

    from quintain.core.files import Files
    from quintain.tasks.blackbox.sandbox import Sandbox
    from quintain.tasks.text.chinese.lexicon import Lexicon, LexiconFiles
    from quintain.tasks.text.data.corpus import Corpus, Source
    from quintain.tasks.text.sample import Sample
    from quintain.tasks.text.tasks import TASKS, LabelledText
    from quintain.tasks.text.threat import Threat
    from quintain.tasks.text.validity import Rule

    class TextSandbox(Sandbox):
        def __init__(self):
            self._outputs, self._models = {}, {}
            self.files = LexiconFiles(lookalikes=self.ship(texts / "lookalikes.txt"))
            self.compiled = self.files.schedule(self, self.corpus("sentiment"))
            self.lexicon = Lexicon.read(self, self.compiled)

        def ship(self, path):
            return Files(manifest="", origin=str(path))

        def fetch(self, files):
            return Path(files.origin)

        def corpus(self, task, path=None, **keys):
            source = Source(path=self.ship(path or next(texts.glob(f"{task}.*"))), **keys)
            return Corpus(source=source, task=task, seed=0)

        def sample(self, text, gold=((1,),), task="sentiment", **threat):
            document = LabelledText(0, text, frozenset(gold))
            rule = Rule(document, TASKS[task], Threat(**threat), self.lexicon)
            return Sample(document, rule, self.lexicon, np.random.default_rng(0))

    return TextSandbox()
