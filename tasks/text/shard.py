"""The step that attacks and judges one shard of texts."""

import functools
import json
from typing import Any

import pyarrow as pa

from quintain.core import seeds
from quintain.core.errors import require
from quintain.core.steps import Context, Model, Output, Ref, Step
from quintain.tasks.text.attack import Attack
from quintain.tasks.text.chinese.lexicon import Lexicon
from quintain.tasks.text.data.corpus import Corpus, PartName
from quintain.tasks.text.defense import Defense, Preprocessor
from quintain.tasks.text.edits import Edits, apply, dump_edits
from quintain.tasks.text.judge import Judge
from quintain.tasks.text.meter import Meter
from quintain.tasks.text.models.language import SentenceModel
from quintain.tasks.text.sample import Sample
from quintain.tasks.text.system import System
from quintain.tasks.text.tasks import TASKS, Items
from quintain.tasks.text.threat import Threat
from quintain.tasks.text.validity import Rule

SAMPLES = pa.schema(
    {
        "sample": pa.int64(),
        "outcome": pa.string(),
        "queries": pa.int64(),
        "distance": pa.float64(),
        "gradient_calls": pa.int64(),
        "clean_correct": pa.bool_(),
        "without_unk": pa.bool_(),
        "zero_gradient": pa.bool_(),
        "text": pa.string(),
        "adversarial": pa.string(),
        "edits": pa.string(),
        "gold": pa.string(),
        "clean_prediction": pa.string(),
        "adversarial_gold": pa.string(),
        "prediction": pa.string(),
        "rejected": pa.string(),
        "error": pa.string(),
        "doubt": pa.string(),
        "note": pa.string(),
    }
)
Rows = dict[int, dict[str, Any]]


class Shard(Step, name="text.shard"):
    network: Model
    surrogate: Model | None = None
    encoder: SentenceModel | None = None
    defense: Defense
    attack: Attack
    threat: Threat
    lexicon: Ref
    corpus: Corpus
    part: PartName
    rows: tuple[int, ...]

    def run(self, context: Context) -> Output:
        task, seed, lexicon = TASKS[self.corpus.task], self.corpus.seed, Lexicon.read(context, self.lexicon)
        documents = self.corpus.read(context).parts[self.part]
        samples = [
            Sample(
                documents[row],
                Rule(documents[row], task, self.threat, lexicon),
                lexicon,
                seeds.stream(seed, row, "attack"),
            )
            for row in self.rows
        ]
        system = System(context, self.network, task, self.defense.preprocessor(context, self.corpus, lexicon))
        judge = Judge(system, seed, self.encoder, self.threat.cosine)
        target = System(context, self.surrogate, task, Preprocessor()) if self.surrogate else system
        rows: Rows = {sample.row: {"gradient_calls": 0, "text": sample.text} for sample in samples}
        distance, successes = require("rapidfuzz.distance", "text").Levenshtein.distance, []
        for result in judge.evaluate(samples, [()] * len(samples), functools.partial(self._attack, target, rows)):
            sample, row = result.sample, rows[result.sample.row]
            row.update(result.row, rejected=result.objection)
            if not result.clean.error:
                row |= dict.fromkeys(("gold", "adversarial_gold"), _dump(sample.document.gold))
                row |= dict.fromkeys(("clean_prediction", "prediction"), _dump(result.clean.prediction))
            # A text whose attack failed stays as it was.
            if (edits := result.example) and result.judgement and result.judgement.fooled:
                successes.append((sample, edits))
                text = apply(sample.text, edits)
                row.update(
                    distance=distance(sample.text, text) / len(sample.text),
                    adversarial=text,
                    edits=dump_edits(edits),
                    adversarial_gold=_dump(task.gold(sample.document, edits)),
                    prediction=_dump(result.judgement.prediction),
                )
        self._set_unknowns_aside(judge, successes, rows)
        return {"samples": pa.Table.from_pylist(list(rows.values()), SAMPLES)}

    def _attack(self, system: System, rows: Rows, samples: list[Sample]) -> tuple[Meter, dict[int, Edits]]:
        meter = Meter(system, samples, self.threat.budget, self.attack.gradients)
        crafted = self.attack.craft(meter, system.context)
        for owner, sample in enumerate(samples):
            rows[sample.row].update(
                gradient_calls=int(meter.gradient_calls[owner]),
                zero_gradient=owner in meter.flat if self.attack.gradients else None,
            )
        return meter, {owner: edits for owner, edits in crafted.items() if edits}

    @staticmethod
    def _set_unknowns_aside(judge: Judge, successes: list[tuple[Sample, Edits]], rows: Rows) -> None:
        """Record whether each success still stands once the edits that the victim reads as [UNK] are undone."""
        written = sorted({new for _, edits in successes for *_, new in edits})
        known = dict(zip(written, judge.system.knows(written), strict=True))
        if None in known.values():
            return
        samples = [sample for sample, _ in successes]
        kept = [tuple(edit for edit in edits if known[edit[2]]) for _, edits in successes]
        for sample, verdict in zip(samples, judge.ask(samples, kept, "known"), strict=True):
            rows[sample.row]["without_unk"] = verdict.fooled


def _dump(items: Items) -> str:
    return json.dumps(sorted(items))
