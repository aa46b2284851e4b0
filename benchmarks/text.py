"""Time the attack `whd` beside TextAttack's greedy word swap, on one victim, in CPU seconds on one thread.

    python benchmarks/text.py DATA/ChnSentiCorp_htl_all.csv --text review

TextAttack's ChineseRecipe is its GreedyWordSwapWIR over swaps that download HowNet and XLM-R. Here that search gets
Quintain's homophones, validity rule, budget and loaded victim, so the two differ only in their machinery. It runs
with words ranked by deletion, as `whd` ranks them, and by the recipe's own weighted saliency. It is timed on the
attack calls alone. Quintain is timed on a whole campaign whose victim is already trained: planning, attacking,
judging, perplexity and storing.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from scipy import special

from quintain.core.files import Files
from quintain.core.metrics import rate
from quintain.jobs import Client
from quintain.tasks.blackbox.sandbox import Sandbox
from quintain.tasks.text.chinese.lexicon import Lexicon, LexiconFiles
from quintain.tasks.text.data.corpus import Corpus, Source
from quintain.tasks.text.models.loaded import boxed
from quintain.tasks.text.palette import HOMOPHONES
from quintain.tasks.text.tasks import TASKS, LabelledText
from quintain.tasks.text.threat import Threat
from quintain.tasks.text.validity import Rule
from quintain.tasks.text.victims.victim import PlanContext, Victim

THREAT = Threat()


class LocalSandbox(Sandbox):
    """Runs the campaign's own steps in this process, to hand the peer the same victim and lexicon."""

    def __init__(self) -> None:
        self._outputs, self._models = {}, {}

    def fetch(self, files: Files) -> Path:
        return Path(files.origin)


def import_textattack(cache: Path) -> Any:
    """Without its downloads at first import, or the English-language packages that this attack does not use."""
    (cache / "corpora/stopwords").mkdir(parents=True)
    (cache / "corpora/stopwords/english").touch()
    (cache / "post_install_check_3").touch()
    for module in ("flair", "flair.data", "flair.models", "bert_score"):
        sys.modules[module] = mock.MagicMock()
    with mock.patch.dict(os.environ, TA_CACHE_DIR=str(cache), NLTK_DATA=str(cache)):
        import textattack

    return textattack


def with_textattack(
    textattack: Any, ranking: str, model: Any, lexicon: Lexicon, documents: list[LabelledText]
) -> dict[str, Any]:
    now: dict[str, Any] = {"rows": 0}

    def valid(text: str) -> bool:
        pairs = enumerate(zip(now["text"], text, strict=False))
        edits = tuple((at, at + 1, new) for at, (old, new) in pairs if old != new)
        return len(text) == len(now["text"]) and not now["rule"].objection(edits)

    class Wrapper(textattack.models.wrappers.ModelWrapper):
        def __call__(self, texts: list[str]) -> Any:
            now["rows"] += len(texts)
            return special.softmax(np.concatenate(model(boxed(texts)), dtype=float), axis=1)

    class Homophones(textattack.transformations.WordSwap):
        def _get_replacement_words(self, word: str) -> list[str]:
            options = (lexicon.homophones.get(character, "")[:HOMOPHONES] for character in word)
            return [word[:at] + new + word[at + 1 :] for at, each in enumerate(options) for new in each]

    class Valid(textattack.constraints.Constraint):
        def _check_constraint(self, transformed: Any, reference: Any) -> bool:
            return valid(transformed.text)

    wrapper = Wrapper()
    wrapper.model = model.reader
    goal = textattack.goal_functions.UntargetedClassification(wrapper, query_budget=THREAT.budget, model_batch_size=256)
    constraints = [textattack.constraints.pre_transformation.RepeatModification(), Valid(True)]
    attack = textattack.Attack(goal, constraints, Homophones(), textattack.search_methods.GreedyWordSwapWIR(ranking))
    textattack.shared.AttackedText("房间很好").words  # noqa: B018  Loading jieba is not the peer's time.
    broken, start = 0, time.process_time()
    for document in documents:
        ((label,),) = document.gold
        now.update(text=document.text, rule=Rule(document, TASKS["sentiment"], THREAT, lexicon))
        text = attack.attack(document.text, label).perturbed_result.attacked_text.text
        broken += valid(text) and int(model(boxed([text]))[0].argmax()) != label
    return {"seconds": time.process_time() - start, "broken": broken, "queries": now["rows"]}


def tally(rows: list[dict[str, Any]], seconds: float) -> dict[str, Any]:
    broken = sum(row["outcome"] == "success" for row in rows)
    return {"seconds": seconds, "broken": broken, "queries": sum(row["queries"] for row in rows)}


def with_command(campaign: dict[str, Any], home: Path) -> dict[str, Any]:
    (home / "campaign.yaml").write_text(json.dumps(campaign))
    environment = {**os.environ, "QUINTAIN_HOME": str(home), "QUINTAIN_EXECUTOR": "inline"}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = ["quintain", "run", str(home / "campaign.yaml"), "--json"]
    printed = subprocess.run(command, env=environment, check=True, capture_output=True).stdout
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    rows = Client(home=home, executor="inline").results(json.loads(printed)[0]["campaign"], samples=True).to_pylist()
    return tally(rows, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)


def bare_seconds(model: Any, rows: list[dict[str, Any]]) -> float:
    """The victim alone, on each text as many times as it was queried."""
    start = time.process_time()
    for row in rows:
        model(boxed([row["text"]] * row["queries"]))
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--text", default="text", help="The column of texts.")
    parser.add_argument("--victim", default="char-cnn")
    parser.add_argument("--limit", type=int, default=100)
    parser.add_argument("--rankings", nargs="+", default=["delete", "weighted-saliency"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        home, path = Path(folder), str(options.data.resolve())
        lookalikes = home / "lookalikes.txt"  # Neither side uses them.
        lookalikes.write_text("未 末", "utf-8")
        campaign = {
            "family": "text",
            "data": {"path": path, "text": options.text, "limit": options.limit},
            "embeddings": None,
            "lexicon": {"lookalikes": str(lookalikes)},
            "victims": [options.victim],
            "attacks": ["whd"],
        }
        client = Client(home=home, executor="inline")
        client.run({**campaign, "attacks": ["none"]})
        start = time.process_time()
        rows = client.run(campaign).results(samples=True).to_pylist()
        results = {"Quintain, Python client": tally(rows, time.process_time() - start)}
        # Another size of shard gives the same work new keys, so that nothing of it is cached.
        results["Quintain, whole command"] = with_command({**campaign, "shard": 49}, home)

        sandbox = LocalSandbox()
        source = Source(path=Files(manifest="", origin=path), text=options.text)
        planning = PlanContext(sandbox, Corpus(source=source, task="sentiment", seed=0), None)
        model = sandbox.load(Victim.parse(options.victim).deploy(planning).network)
        files = LexiconFiles(lookalikes=Files(manifest="", origin=str(lookalikes)))
        lexicon = Lexicon.read(sandbox, files.schedule(sandbox, planning.corpus))
        documents = [planning.contents.parts["test"][row["sample"]] for row in rows if row["clean_correct"]]
        textattack = import_textattack(home / "textattack")
        for ranking in options.rankings:
            results[f"TextAttack, {ranking}"] = with_textattack(textattack, ranking, model, lexicon, documents)
        bare = bare_seconds(model, rows)

    ours = results["Quintain, Python client"]["seconds"]
    print("| | CPU seconds | Times Quintain's | Success (95%) | Rows at the model |\n|---|---|---|---|---|")
    for name, result in results.items():
        success = rate("success", result["broken"], len(documents))
        interval = f"{success.value:.1%} ({success.low:.1%} to {success.high:.1%})"
        seconds, queries = result["seconds"], result["queries"]
        print(f"| {name} | {seconds:.1f} | {seconds / ours:.1f} | {interval} | {queries:,} |")
    print(f"\n{len(documents)} texts. The bare victim answers Quintain's queries in {bare:.1f} s.")


if __name__ == "__main__":
    main()
