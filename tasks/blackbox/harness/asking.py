"""Sending one step's queries of a batched search to the model, a batch at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from quintain.core import seeds
from quintain.core.steps import Array
from quintain.tasks.blackbox.harness.batch import Answers, Candidates, Searching
from quintain.tasks.blackbox.harness.losses import FLOOR
from quintain.tasks.blackbox.harness.oracle import INVALID, Oracle, in_range
from quintain.tasks.nn.devices import to_device

_PART_VALUES = 2**21
"""In a smaller part, checking and counting would cost more than making the images."""


@dataclass(slots=True)
class Report:
    """What one step or several did, with a value for every sample."""

    queries: Array
    fooled: Array
    """Whether most answers to some query fooled the model from inside the radius."""
    nearest: Array
    errors: dict[int, str] = field(default_factory=dict)
    ended: bool = False
    """Whether the search has nothing more to ask."""


class Asker:
    """Checks queries, repeats them, measures their loss, and holds those that hit on the device."""

    report: Report

    def __init__(self, oracle: Oracle, attack: Searching, defense_seeds: Array) -> None:
        self._oracle, self._attack, self._seeds, self._device = oracle, attack, defense_seeds, oracle.device
        self._part_rows = max(oracle.batch_size, _PART_VALUES // oracle.samples[0].image.size)
        self.repeats = min(attack.repeats, oracle.threat.budget)
        self.hits: Tensor | None = None
        """For each sample that is `seen`, its latest query that fooled the model from inside the radius."""
        self.seen = np.zeros(len(oracle.samples), bool)

    def begin(self, numbers: Array) -> None:
        """Start a step, given the number of each sample's next query."""
        self._numbers, count = numbers, len(numbers)
        self.report = Report(np.zeros(count, np.int64), np.zeros(count, bool), np.full(count, np.inf))

    def valid(self, owners: Array, values: Tensor) -> Array:
        valid = in_range(values)
        if not valid.all():
            self.report.errors |= dict.fromkeys(owners[~valid].tolist(), INVALID)
        return valid

    def ask(self, owners: Array, query: Candidates, allowed: Array, checked: bool = False) -> Answers:
        """Send at most the `allowed` queries of each row. `checked` ones exist already, and are known to be valid."""
        count, size = query.count or 1, len(owners) if checked else self._part_rows
        fooled = np.zeros((len(owners), count), bool)
        places, measured = [], []
        for rows, columns, x in self._parts(query, np.minimum(allowed, count), size):
            if not checked and not (valid := self.valid(owners[rows], x)).all():
                rows, columns, x = rows[valid], columns[valid], only(x, valid)
            if len(rows):
                fooled[rows, columns], values = self._ask_repeatedly(owners[rows], columns, x)
                places.append(rows * count + columns)
                measured += [] if values is None else [values]
            self._oracle.system.context.progress(0)
        shape = fooled.shape if query.count else fooled.shape[:1]
        answers = Answers(to_device(fooled.reshape(shape), self._device), None, None, None)
        if self._attack.reads_scores:
            partial = self._oracle.access == "top-k"
            whole = torch.full((1 + partial, fooled.size), torch.inf, dtype=torch.float64, device=self._device)
            if places:
                whole.index_copy_(1, to_device(np.concatenate(places), self._device), torch.cat(measured, 1))
            answers.loss, answers.shown = whole[0].view(shape), whole[1].view(shape) == 0 if partial else None
        return answers

    def ask_again(self, owners: Array) -> None:
        """Send these samples' latest hits once more."""
        assert self.hits is not None
        x = self.hits.index_select(0, to_device(owners, self._device))
        self.report.fooled[owners] = self._ask_once(owners, x, self._numbers[owners])[0]

    def _parts(self, query: Candidates, counts: Array, size: int) -> Iterator[tuple[Array, Array, Tensor]]:
        """The row, the column and the image of each query, about `size` at a time."""
        asking, most = np.flatnonzero(counts), query.count or 1
        width = -(-most // -(-most // size))
        for start in range(0, len(asking), size // width):
            rows = asking[start : start + size // width]
            adjacent = rows[-1] - rows[0] == len(rows) - 1
            index = slice(int(rows[0]), int(rows[-1]) + 1) if adjacent else to_device(rows, self._device)
            for first in range(0, counts[rows].max(), width):
                x = query.make(index, slice(first, min(first + width, most))).float()
                allowed = np.arange(first, min(first + width, most)) < counts[rows, None]
                if x.shape[-3:] != self._oracle.shape or x.shape[:-3].numel() != allowed.size:
                    raise ValueError(f"a search must yield {allowed.size} images here, not {tuple(x.shape)}")
                row, column = allowed.nonzero()
                yield rows[row], first + column, only(x.flatten(0, -4), allowed.ravel())

    def _ask_repeatedly(self, owners: Array, columns: Array, x: Tensor) -> tuple[Array, Tensor | None]:
        """Whether most of `repeats` answers to each row fooled the model, and the mean of what is `_measured`."""
        numbers = self._numbers[owners] + columns * self.repeats
        fooled, hits, values = self._ask_once(owners, x, numbers)
        for turn in range(1, self.repeats):
            more = self._ask_once(owners, x, numbers + turn)
            fooled, hits = np.add(fooled, more[0], dtype=int), np.add(hits, more[1], dtype=int)
            values = None if values is None else torch.lerp(values, more[2], 1 / (turn + 1))  # type: ignore[arg-type]
        if hits.any():
            self._hold(owners, x, hits.astype(int))
        return fooled > self.repeats // 2, values

    def _ask_once(self, owners: Array, x: Tensor, numbers: Array) -> tuple[Array, Array, Tensor | None]:
        oracle, report = self._oracle, self.report
        response = oracle.answer(owners, x, seeds.mix(self._seeds[owners], numbers.astype(np.uint64)))
        np.add.at(report.queries, owners, 1)
        np.minimum.at(report.nearest, owners, response.distances)
        if response.errors:
            report.errors = response.errors | report.errors
        measured = self._measured(owners, response.scores) if self._attack.reads_scores else None
        return response.fooled, response.distances <= oracle.threat.radius, measured

    def _measured(self, owners: Array, scores: Tensor | None) -> Tensor:
        """The loss of each row and, under `top-k` access, below it 1 where the goal's class is hidden."""
        assert scores is not None
        goals = to_device(self._oracle.goals[owners], self._device)
        loss = self._attack.measure(scores, goals, self._oracle.threat.target is not None).double()
        if self._oracle.access != "top-k":
            return loss[None]
        return torch.stack([loss, (scores.gather(1, goals[:, None])[:, 0] <= FLOOR).double()])

    def _hold(self, owners: Array, x: Tensor, votes: Array) -> None:
        """Keep each sample's hit with the most votes, unless this step has already found it a success."""
        order = np.argsort(-votes, kind="stable")
        order = order[(votes[order] > 0) & ~self.report.fooled[owners[order]]]
        rows = order[np.unique(owners[order], return_index=True)[1]]
        if self.hits is None:
            self.hits = torch.empty_like(self._oracle.images)
        sources, targets = to_device(np.stack([rows, owners[rows]]), self._device)
        self.hits.index_copy_(0, targets, x.index_select(0, sources))
        self.seen[owners[rows]] = True
        self.report.fooled[owners[rows]] = votes[rows] > self.repeats // 2


def only(x: Tensor, chosen: Array) -> Tensor:
    """The chosen rows, without a copy if they are all."""
    return x if chosen.all() else x.index_select(0, to_device(np.flatnonzero(chosen), x.device))
