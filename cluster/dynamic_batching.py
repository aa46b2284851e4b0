"""Dynamic batching: calls that arrive while a model is busy go through it together."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from quintain.core.work import Json


@dataclass(eq=False)
class _Call:
    reference: str
    inputs: Any
    seeds: Any
    arguments: Json
    answer: Future[Any] = field(default_factory=Future)

    @property
    def form(self) -> tuple[Any, ...]:
        return self.reference, self.inputs.shape[1:], self.inputs.dtype, self.seeds is None, self.arguments


class DynamicBatcher:
    """Serialises calls to `forward`. There is no timer, so a lone caller never waits."""

    def __init__(self, forward: Callable[[str, Any, Any, Json], Any], merge: bool) -> None:
        self._forward, self._merge = forward, merge
        self._waiting: list[_Call] = []
        self._busy = threading.Lock()
        self.merged: set[str] = set()
        """The models whose batches have been merged, which can change the last bits of their answers."""

    def __call__(self, reference: str, inputs: Any, seeds: Any, arguments: Json) -> Any:
        call = _Call(reference, inputs, seeds, arguments)
        self._waiting.append(call)
        with self._busy:
            if not call.answer.done():
                batch = [other for other in list(self._waiting) if other.form == call.form] if self._merge else [call]
                for other in batch:
                    self._waiting.remove(other)
                self._answer(batch)
        return call.answer.result()

    def _answer(self, batch: list[_Call]) -> None:
        first = batch[0]
        try:
            inputs, seeds = first.inputs, first.seeds
            if len(batch) > 1:
                inputs = np.concatenate([call.inputs for call in batch])
                seeds = None if seeds is None else np.concatenate([call.seeds for call in batch])
            answers = self._forward(first.reference, inputs, seeds, first.arguments)
        except Exception as error:
            if len(batch) == 1:
                first.answer.set_exception(error)
            else:  # One task's bad row must not fail another task.
                for call in batch:
                    self._answer([call])
            return
        if len(batch) > 1:
            self.merged.add(first.reference)
        ends = np.cumsum([len(call.inputs) for call in batch])
        for call, answer in zip(batch, np.split(answers, ends[:-1]), strict=True):
            call.answer.set_result(answer)
