"""The step that attacks a surrogate, for its examples to be judged on other models."""

import numpy as np
import pyarrow as pa
from torch import Tensor

from quintain.core.steps import Array, Context, Output
from quintain.tasks.blackbox.harness.meter import Meter
from quintain.tasks.blackbox.harness.rejection import REJECTED
from quintain.tasks.blackbox.harness.system import System
from quintain.tasks.blackbox.steps.samples import load_samples
from quintain.tasks.blackbox.steps.shard import SAMPLES, Shard


class Craft(Shard, name="blackbox.craft"):
    """Returns `examples` of every image, since a victim may be right where the surrogate is wrong."""

    def run(self, context: Context) -> Output:
        system = self.system(context, _Surrogate)
        samples = load_samples(system, self.split, self.rows, self.threat, self.seed)
        meter = Meter(system, samples, self.threat, self.attack.access, self.seed)
        crafted = self.attack.craft(meter, context)
        examples = {
            sample.row: np.asarray(example, np.float32)
            for owner, (sample, example) in enumerate(zip(samples, crafted, strict=True))
            if example is not None and owner not in meter.errors
        }
        doubts = dict.fromkeys(meter.flat, "the surrogate's gradient was zero") | meter.doubts
        rows = [
            {"sample": row, "doubt": doubts.get(owner), "error": meter.errors.get(owner)}
            for owner, row in enumerate(self.rows)
        ]
        return {"samples": pa.Table.from_pylist(rows, SAMPLES), **self._store(samples, examples)}


class _Surrogate(System):
    """It gives scores but no label, so that an attack does not stop at an example that barely fools it."""

    full_strength = True

    def answer(self, x: Tensor, row_seeds: Array, original: bool = False) -> tuple[Tensor, Array, dict[int, str]]:
        scores, labels, faults = super().answer(x, row_seeds, original)
        return scores, np.full_like(labels, REJECTED), faults
