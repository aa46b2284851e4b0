"""Feeding a loaded model batches of a size that suits it and fits in memory."""

from typing import Any

import numpy as np

from quintain.core.errors import out_of_memory
from quintain.core.steps import Array, Loaded


class Batcher:
    """A `Forward` for any number of rows. Running out of memory halves the batch from then on."""

    def __init__(self, loaded: Loaded) -> None:
        self.loaded = loaded
        self.ceiling: int | None = None

    @property
    def notes(self) -> list[str]:
        halved = [f"batch halved to {self.ceiling} after running out of memory"] if self.ceiling else []
        return self.loaded.notes + halved

    def __call__(self, inputs: Array, seeds: Array | None = None, **arguments: Any) -> Array:
        answers = self.parts(inputs, seeds, **arguments)
        return answers[0] if len(answers) == 1 else np.concatenate(answers)

    def parts(self, inputs: Any, seeds: Array | None = None, **arguments: Any) -> list[Any]:
        """The answer to each batch."""
        answers = []
        start = 0
        while start < len(inputs):
            left = len(inputs) - start
            most = self.ceiling or self.loaded.batch_size(inputs)
            size = -(-left // -(-left // most))  # Equal parts, so that no sliver is left for the last call.
            rows = slice(start, start + size)
            try:
                answers.append(self.loaded(inputs[rows], None if seeds is None else seeds[rows], **arguments))
            except (MemoryError, RuntimeError) as error:
                if size == 1 or not out_of_memory(error):
                    raise
                self.ceiling = size // 2
            else:
                start += size
        return answers
