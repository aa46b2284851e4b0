"""The step that attacks and judges one shard of images."""

import functools
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from quintain.core import seeds
from quintain.core.errors import QuintainError
from quintain.core.steps import Array, Context, Output, Ref, Step
from quintain.tasks.blackbox.attack import Attack
from quintain.tasks.blackbox.harness.judge import Judge
from quintain.tasks.blackbox.harness.meter import Meter
from quintain.tasks.blackbox.harness.system import Findings, System
from quintain.tasks.blackbox.sample import Sample
from quintain.tasks.blackbox.threat import Threat
from quintain.tasks.images.data.split import Split
from quintain.tasks.images.defense import Defense
from quintain.tasks.images.victims.victim import Network

S = TypeVar("S", bound=System)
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
        "prediction": pa.int64(),
        "ever_seen": pa.bool_(),
        "control": pa.bool_(),
        "zero_gradient": pa.bool_(),
        "error": pa.string(),
    }
)


class Shard(Step, name="blackbox.shard"):
    network: Network
    check: Ref
    defense: Defense
    attack: Attack
    threat: Threat
    split: Split
    rows: tuple[int, ...]
    seed: int

    def run(self, context: Context) -> Output:
        return self.attack_on(self.system(context, System))

    def system(self, context: Context, kind: type[S]) -> S:
        edits = self.attack.edits_locally(self.threat) and self.defense.keeps_inputs
        return kind(context, self.network, Findings.read(context, self.check), self.defense, edits)

    def attack_on(self, system: System) -> Output:
        samples = self._samples(system.context, system.findings.classes)
        rows: Rows = {sample.row: {"label": sample.label, "target": sample.target} for sample in samples}
        attack, examples = functools.partial(self._attack, system, rows), {}
        for result in Judge(system, self.threat, self.seed).evaluate(samples, [s.image for s in samples], attack):
            sample, row = result.sample, rows[result.sample.row]
            row.update(result.row, prediction=(result.judgement or result.clean).prediction)
            if result.example is not None:
                examples[sample.row] = result.example
                row["distance"] = float(self.threat.distance(result.example[None], sample.image)[0])
        return {"samples": pa.Table.from_pylist(list(rows.values()), SAMPLES), "examples": self._store(examples)}

    def _samples(self, context: Context, classes: int) -> list[Sample]:
        if isinstance(self.threat.target, int) and self.threat.target >= classes:
            raise QuintainError(f"The target is class {self.threat.target}, but the victim has {classes} classes.")
        images, labels = self.split.load(context, self.rows)
        images.flags.writeable = False
        samples = []
        for row, image, label in zip(self.rows, images, labels.tolist(), strict=True):
            target = self.threat.target
            if isinstance(target, str):
                ahead = 1 if target == "next" else int(seeds.stream(self.seed, row, "target").integers(1, classes))
                target = (label + ahead) % classes
            exemplars = functools.partial(self._exemplars, context, row, label, target)
            rng = seeds.stream(self.seed, row, "attack")
            samples.append(Sample(row, image, label, target, self.threat, rng, exemplars))
        return samples

    def _exemplars(self, context: Context, row: int, label: int, target: int | None) -> Array:
        labels = self.split.labels(context)
        rows = np.flatnonzero(labels != label if target is None else labels == target)
        chosen = seeds.stream(self.seed, row, "exemplars").permutation(rows[:64])[:8].tolist()
        return self.split.load(context, chosen)[0] if chosen else np.empty(0, np.float32)

    def _attack(self, system: System, rows: Rows, samples: list[Sample]) -> tuple[Meter, dict[int, Array]]:
        meter = Meter(system, samples, self.threat, self.attack.access, self.seed)
        crafted = self.attack.craft(meter, system.context)
        examples = dict(meter.seen)
        for owner, (sample, example) in enumerate(zip(samples, crafted, strict=True)):
            nearest = float(meter.nearest[owner])
            rows[sample.row].update(
                distance=nearest if np.isfinite(nearest) else None,
                ever_seen=owner in meter.seen,
                zero_gradient=owner in meter.flat if meter.access == "gradients" else None,
            )
            if example is not None:
                examples[owner] = np.array(example, np.float32)
        if system.random:
            self._control(system, samples, meter.queries, rows)
        return meter, examples

    def _control(self, system: System, samples: list[Sample], asked: Array, rows: Rows) -> None:
        """Record whether resubmitting the clean image, as often as the attack asked, also fools the model."""
        meter = Meter(system, samples, self.threat, "label", seeds.derive(self.seed, "control"))
        while going := [
            o for o in range(len(samples)) if meter.queries[o] < asked[o] and meter.left(o) and o not in meter.seen
        ]:
            meter.ask(np.array(going), np.stack([samples[owner].image for owner in going]))
        for owner, sample in enumerate(samples):
            rows[sample.row]["control"] = owner in meter.seen

    def _store(self, examples: dict[int, Array]) -> pa.Table:
        frame = self.split.frame
        kind = pa.fixed_shape_tensor(pa.float32(), (frame.channels, frame.height, frame.width))
        values = np.concatenate([np.empty(0, np.float32), *(example.ravel() for example in examples.values())])
        images = pa.FixedSizeListArray.from_arrays(pa.array(values), type=kind.storage_type)
        return pa.table({"sample": pa.array(list(examples), pa.int64()), "image": kind.wrap_array(images)})
