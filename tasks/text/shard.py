"""The step that attacks and judges one shard of texts."""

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
from quintain.tasks.text.models.loaded import boxed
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
        judge = Judge(system, seed)
        rows: Rows = {}
        for sample, clean in zip(samples, judge.ask(samples, [()] * len(samples), "clean"), strict=True):
            row = rows[sample.row] = {"sample": sample.row, "queries": 0, "gradient_calls": 0, "text": sample.text}
            row |= {"outcome": "error" if clean.error else "skipped", "error": clean.error}
            if not clean.error:
                row |= dict.fromkeys(("gold", "adversarial_gold"), _dump(sample.document.gold))
                row |= dict.fromkeys(("clean_prediction", "prediction"), _dump(clean.prediction))
                row["clean_correct"] = clean.correct

        attacked = [sample for sample in samples if rows[sample.row].get("clean_correct")]
        target = System(context, self.surrogate, task, Preprocessor()) if self.surrogate else system
        examples = self._attack(context, Meter(target, attacked, self.threat.budget, self.attack.gradients), rows)
        valid = []
        for sample, edits in examples:
            rows[sample.row]["rejected"] = judge.objection(sample, edits) or self._too_far(context, sample, edits)
            valid += [] if rows[sample.row]["rejected"] else [(sample, edits)]
        self._set_unknowns_aside(judge, self._judge(judge, valid, rows), rows)
        return {"samples": pa.Table.from_pylist(list(rows.values()), SAMPLES)}

    def _attack(self, context: Context, meter: Meter, rows: Rows) -> list[tuple[Sample, Edits]]:
        crafted = self.attack.craft(meter, context) if meter.samples else {}
        for owner, sample in enumerate(meter.samples):
            rows[sample.row].update(
                outcome="error" if owner in meter.errors else "failure",
                error=meter.errors.get(owner),
                queries=int(meter.queries[owner]),
                gradient_calls=int(meter.gradient_calls[owner]),
                zero_gradient=owner in meter.flat if self.attack.gradients else None,
            )
        return [
            (meter.samples[owner], edits) for owner, edits in crafted.items() if edits and owner not in meter.errors
        ]

    def _too_far(self, context: Context, sample: Sample, edits: Edits) -> str | None:
        if not self.encoder:
            return None
        old, new = context.forward(self.encoder)(boxed([sample.text, apply(sample.text, edits)]))
        return "the sentence encoder finds it too far" if old @ new < self.threat.cosine else None

    @staticmethod
    def _judge(judge: Judge, examples: list[tuple[Sample, Edits]], rows: Rows) -> list[tuple[Sample, Edits]]:
        """Record each verdict, and return the successes. A text whose attack failed stays as it was."""
        distance = require("rapidfuzz.distance", "text").Levenshtein.distance
        verdicts = judge.ask([sample for sample, _ in examples], [edits for _, edits in examples], "judge")
        for (sample, edits), verdict in zip(examples, verdicts, strict=True):
            if verdict.error:
                rows[sample.row].update(outcome="error", error=verdict.error)
            elif verdict.fooled:
                text = apply(sample.text, edits)
                rows[sample.row].update(
                    outcome="success",
                    distance=distance(sample.text, text) / len(sample.text),
                    adversarial=text,
                    edits=dump_edits(edits),
                    adversarial_gold=_dump(judge.system.task.gold(sample.document, edits)),
                    prediction=_dump(verdict.prediction),
                )
        return [example for example, verdict in zip(examples, verdicts, strict=True) if verdict.fooled]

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
