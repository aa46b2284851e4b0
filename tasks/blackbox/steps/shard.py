"""The step that attacks and judges one shard of images."""

import functools
from typing import Any

import numpy as np
import pyarrow as pa

from quintain.core import seeds, stored_examples
from quintain.core.doubts import NOTHING_TO_TRY
from quintain.core.steps import Array, Context, Output
from quintain.tasks.blackbox.attack import Attack
from quintain.tasks.blackbox.harness.judge import Judge
from quintain.tasks.blackbox.harness.meter import Meter
from quintain.tasks.blackbox.harness.rejection import REJECTED
from quintain.tasks.blackbox.harness.system import System
from quintain.tasks.blackbox.sample import Sample
from quintain.tasks.blackbox.steps.defended import DefendedStep
from quintain.tasks.blackbox.steps.hosted import hosted_runner
from quintain.tasks.blackbox.steps.samples import load_samples
from quintain.tasks.blackbox.threat import Threat
from quintain.tasks.nn.devices import to_device

Rows = dict[int, dict[str, Any]]

SAMPLES = pa.schema(
    {
        "sample": pa.int64(),
        "outcome": pa.string(),
        "queries": pa.int64(),
        "distance": pa.float64(),
        "label": pa.int64(),
        "target": pa.int64(),
        "clean_correct": pa.bool_(),
        "clean_rejected": pa.bool_(),
        "prediction": pa.int64(),
        "ever_seen": pa.bool_(),
        "control": pa.bool_(),
        "zero_gradient": pa.bool_(),
        "error": pa.string(),
        "doubt": pa.string(),
        "note": pa.string(),
        "stage": pa.string(),
        "as_png": pa.string(),
    }
)


class Shard(DefendedStep, name="blackbox.shard"):
    attack: Attack
    threat: Threat

    @property
    def queries_per_image(self) -> int:
        """The judge sees an image clean, attacked and as a PNG. Where labels are random, so does the control."""
        random = self.network.random is not False or self.defense.randomises_labels
        judged = (2 if self.threat.levels else 3) * (self.threat.draws if random else 1)
        budget = 0 if self.attack.transfers or self.attack.name == "none" else self.threat.budget
        return judged + budget * (1 + random)

    @property
    def edits(self) -> bool:
        return self.attack.edits_locally(self.threat) and self.defense.keeps_inputs

    def run(self, context: Context) -> Output:
        return self.attack_on(self.system(context, System))

    def attack_on(self, system: System) -> Output:
        samples = load_samples(system, self.split, self.rows, self.threat, self.seed)
        rows: Rows = {sample.row: {"label": sample.label, "target": sample.target} for sample in samples}
        judge, examples = Judge(system, self.threat, self.seed), {}
        for result in judge.evaluate(samples, [s.image for s in samples], functools.partial(self._attack, judge, rows)):
            sample, row = result.sample, rows[result.sample.row]
            row.update(result.row, prediction=(result.judgement or result.clean).prediction)
            if row["outcome"] != "success":
                row["stage"] = None
            if system.rejects and not result.clean.error:
                row["clean_rejected"] = result.clean.prediction == REJECTED
            if result.example is not None:
                examples[sample.row] = result.example
                row["distance"] = float(self.threat.distance(result.example[None], sample.image)[0])
        if not self.threat.levels:
            broken = [sample for sample in samples if rows[sample.row]["outcome"] == "success"]
            for sample, fate in zip(broken, judge.as_png(broken, [examples[s.row] for s in broken]), strict=True):
                rows[sample.row]["as_png"] = fate
        return {"samples": pa.Table.from_pylist(list(rows.values()), SAMPLES), **self._store(samples, examples)}

    def _attack(self, judge: Judge, rows: Rows, samples: list[Sample]) -> tuple[Meter, dict[int, Array]]:
        system = judge.system
        meter = Meter(system, samples, self.threat, self.attack.access, self.seed)
        if system.remote:
            meter.host = functools.partial(hosted_runner, self.split, self.seed)
        crafted = self.attack.craft(meter, system.context)
        shown = min(meter.classes, self.threat.top_k) if meter.access == "top-k" else meter.classes
        if (shown < 2 or meter.classes < 3) and getattr(self.attack, "loss", None) == "scale-free":
            why = f"{NOTHING_TO_TRY} (the scale-free loss needs three classes, and the scores of two)"
            meter.doubts.update(dict.fromkeys(range(len(samples)), why))
        examples = dict(meter.seen)
        # Where labels are random, only an attack that searches by asking for them can be held against the control.
        compared = (meter.asked & (meter.access != "gradients")) | (not system.random)
        for owner, (sample, example) in enumerate(zip(samples, crafted, strict=True)):
            nearest = float(meter.nearest[owner])
            rows[sample.row].update(
                distance=nearest if np.isfinite(nearest) else None,
                ever_seen=owner in meter.seen if compared[owner] else None,
                zero_gradient=owner in meter.flat if meter.access == "gradients" else None,
                stage=meter.stages.get(owner),
            )
            if example is not None:
                examples[owner] = np.asarray(example, np.float32)
        if system.random:
            lucky = self._control(meter, compared)
            for owner in np.flatnonzero(compared).tolist():
                rows[samples[owner].row]["control"] = bool(lucky[owner])
        return meter, {owner: judge.sendable(samples[owner], example) for owner, example in examples.items()}

    def _control(self, attacked: Meter, compared: Array) -> Array:
        """Whether resubmitting each clean image also fools the model, given the chances that the attack had."""
        meter = Meter(attacked.system, attacked.samples, self.threat, "label", seeds.derive(self.seed, "control"))
        stopped = np.isin(np.arange(len(meter.samples)), list(attacked.seen))  # It would have gone on but for its luck.
        meter.limits = np.where(stopped, meter.limits, attacked.queries) * compared
        lucky = np.zeros(len(meter.samples), bool)
        while len(going := np.flatnonzero((meter.remaining() > 0) & ~lucky)):
            owners = going.repeat(np.minimum(meter.remaining()[going], max(1, meter.batch_size // len(going))))
            lucky[owners[meter.query(owners, meter.images[to_device(owners, meter.device)]).fooled]] = True
        return lucky

    def _store(self, samples: list[Sample], examples: dict[int, Array]) -> dict[str, pa.Table]:
        return stored_examples.outputs(examples, {sample.row: sample.image for sample in samples}, self.threat.eps)
